"""`make pancreas-stride-sweep`: one network trained at every stride, supervision and training-set size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.hardware import Hardware
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.splits import sample_subset, split_directory
from dotseg.datamodules.volumes.cases import Case, find_cases_with_labels, fingerprint_cases, match_label_volumes
from dotseg.datamodules.volumes.grid_file import get_grid_path
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.commands.volumes.evaluate import score_predictions
from dotseg.launch.commands.volumes.grids import GridSettings, write_grids
from dotseg.launch.commands.volumes.predict import predict_scans
from dotseg.launch.config.base import assign_tracking_group, merge_config
from dotseg.launch.config.volumes import SweepConfig, VolumeConfig
from dotseg.launch.distributed.job import Job
from dotseg.launch.distributed.jobs import run_jobs
from dotseg.launch.experiments.data_sources import DataSource
from dotseg.launch.experiments.dry_run import ModelCheck, PlannedRun, estimate_volume_hours
from dotseg.launch.experiments.preflight import PREFLIGHT_STEPS, build_preflight_config, run_preflight
from dotseg.launch.experiments.seeds import ExperimentSeeds
from dotseg.launch.experiments.variants import Variant
from dotseg.launch.experiments.volumes.conditions import SweepCondition, list_conditions, list_training_set_sizes
from dotseg.launch.experiments.volumes.data import get_expected_training_scan_count
from dotseg.launch.report.artifacts import save_figures, select_worst_cases
from dotseg.launch.report.payloads import Tag
from dotseg.launch.report.tracking import open_wandb_run, open_wandb_session
from dotseg.launch.report.volume_figures import draw_case_figure, select_worst_slice
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.run_directory import run_test_stage
from dotseg.launch.train.volumes.pipeline import train_volume_model

_PREFLIGHT_SCAN_COUNT = 2
_SHORT_SCHEDULE = {
    "validation_share": 0,
    "folds": None,
    "default": {"steps": PREFLIGHT_STEPS, "networks": 1},
    "paper": {"steps": PREFLIGHT_STEPS},
}


@dataclass(frozen=True)
class Sweep:
    """The data and settings of the sweep, for the seed `config.seed`.

    Attributes:
        train_cases: Scans with label volumes, as are `test_cases`.
        fingerprints: Those of the training cases and of the test cases.
        output_directory: The parent directory of this seed's runs.
    """

    train_cases: list[Case]
    test_cases: list[Case]
    fingerprints: tuple[str, str]
    output_directory: Path
    config: SweepConfig
    variants: Sequence[Variant]

    @property
    def training_set_sizes(self) -> list[int]:
        """The scan counts of the full training set and its subsets, in descending order."""
        return list_training_set_sizes(self.config, len(self.train_cases))

    @property
    def strides(self) -> list[int]:
        """The strides of the baseline and of the variants, in ascending order."""
        return sorted({condition.stride for condition in self.conditions if condition.stride})

    @property
    def conditions(self) -> list[SweepCondition]:
        """All runs of one seed."""
        return list_conditions(self.config, self.variants, len(self.train_cases))

    def get_grid_settings(self, stride: int) -> GridSettings:
        """Return the settings of the grids at `stride`, which is in units of `config.stride_factor` pixels."""
        return GridSettings(stride=stride * self.config.stride_factor, merge_labels=True, seed=self.config.seed)

    def get_grid_directory(self, stride: int) -> Path:
        """Return the directory of the training scans' grids at `stride`."""
        return self.output_directory / "grids" / f"stride{stride}"

    def create_seed_sweeps(self) -> tuple[ExperimentSeeds, list["Sweep"]]:
        """Return the experiment's seeds, and one sweep for each of them."""
        experiment_fingerprint = compute_fingerprint(self.fingerprints, self.config.get_seed_independent_settings())
        seeds = ExperimentSeeds(self.output_directory, experiment_fingerprint, self.config)
        sweeps = []
        for seed in seeds.seed_values:
            config = merge_config(self.config, {"seed": seed})
            sweeps.append(replace(self, output_directory=seeds.get_run_directory(seed), config=config))
        return seeds, sweeps


@dataclass(frozen=True)
class SweepResult:
    """The results of one seed.

    Attributes:
        scores: The test scores of each run.
        grid_counts: By stride and training scan, the counts of `points`, `hits` and `organ_voxels`.
    """

    sweep: Sweep
    scores: dict[SweepCondition, dict[str, Any]]
    grid_counts: dict[int, dict[str, Any]]


def open_sweep(
    source: DataSource,
    output_directory: Path,
    config: SweepConfig,
    variants: Sequence[Variant],
    decode_cache: DecodeCache,
) -> Sweep:
    """Prepare and split a sweep's scans. If they are public, W&B uploads are enabled by default."""
    data = source.prepare()
    if data.is_public:
        config = config.enable_public_data_sharing()
    train_cases, test_cases = split_directory(data.directory, find_cases_with_labels)
    fingerprints = fingerprint_cases(train_cases), fingerprint_cases(test_cases)
    input_fingerprint = compute_fingerprint(fingerprints, config.get_seed_independent_settings())
    config = assign_tracking_group(config, "stride-sweep", input_fingerprint)
    train_cases = [replace(case, decode_cache=decode_cache) for case in train_cases]
    return Sweep(train_cases, test_cases, fingerprints, output_directory, config, variants)


def run_sweep(sweep: Sweep, preflight: bool | None) -> tuple[ExperimentSeeds, list[SweepResult]]:
    """Run the unfinished jobs, and return the seeds with one result for each. `preflight` is for `run_preflight`."""
    run_preflight(_plan_runs(sweep), sweep.output_directory, sweep.config, preflight)
    for case in iterate_with_progress(sweep.test_cases, "Checking the test scans"):
        case.read_labels(merge_labels=True)
    seeds, seed_sweeps = sweep.create_seed_sweeps()
    seeds.record_start()
    strides = sweep.strides
    grid_counts = [{stride: _ensure_grids(seed_sweep, stride) for stride in strides} for seed_sweep in seed_sweeps]
    jobs = [_create_job(*arguments) for arguments in product(seed_sweeps, sweep.conditions)]
    job_results = run_jobs(jobs, sweep.config)
    seeds.record_completion()

    seed_results = []
    for seed_sweep, counts in zip(seed_sweeps, grid_counts, strict=True):
        directory = seed_sweep.output_directory
        scores = {condition: job_results[directory / condition.name] for condition in sweep.conditions}
        seed_results.append(SweepResult(seed_sweep, scores, counts))
    return seeds, seed_results


def plan_sweep(
    source: DataSource, output_directory: Path, config: SweepConfig, variants: Sequence[Variant]
) -> list[PlannedRun]:
    """List the runs of `run_sweep`, without writing anything. Until `source` is prepared, none counts as finished."""
    if source.is_prepared():
        return _plan_runs(open_sweep(source, output_directory, config, variants, DecodeCache()))
    seeds = ExperimentSeeds(output_directory, "", config)
    conditions = list_conditions(config, variants, get_expected_training_scan_count(source))
    return [
        PlannedRun(
            seeds.get_run_directory(seed) / condition.name, estimate_volume_hours(condition.build_config(config)), False
        )
        for seed, condition in product(seeds.seed_values, conditions)
    ]


def _plan_runs(sweep: Sweep) -> list[PlannedRun]:
    runs = []
    for seed_sweep, condition in product(sweep.create_seed_sweeps()[1], sweep.conditions):
        job = _create_job(seed_sweep, condition)
        gpu_hours = estimate_volume_hours(condition.build_config(sweep.config))
        name = condition.variant.format_title(condition.supervision) if condition.variant else condition.supervision
        check = ModelCheck(f"the network with {name}", partial(_train_and_predict_briefly, sweep, condition))
        runs.append(PlannedRun(job.run_directory, gpu_hours, job.read_result() is not None, check))
    return runs


def _train_and_predict_briefly(sweep: Sweep, condition: SweepCondition, directory: Path, hardware: Hardware) -> None:
    cases = sample_subset(sweep.train_cases, _PREFLIGHT_SCAN_COUNT)
    if condition.stride:
        cases = _write_grids(cases, directory / "grids", sweep.get_grid_settings(condition.stride))
    config = build_preflight_config(condition.build_config(sweep.config), hardware, _SHORT_SCHEDULE)
    train_volume_model(cases, condition.stride is None, directory / "run", config)
    predict_scans(directory / "run", {cases[0].name: cases[0].scan}, directory / "predictions", hardware=hardware)


def _ensure_grids(sweep: Sweep, stride: int) -> dict[str, Any]:
    expected_fingerprint = compute_fingerprint(sweep.fingerprints[0], sweep.get_grid_settings(stride))
    stage = Stage(sweep.get_grid_directory(stride))
    return stage.ensure_result(expected_fingerprint, partial(_fill_grids, sweep, stride))


def _fill_grids(sweep: Sweep, stride: int, stage: Stage) -> dict[str, Any]:
    """Label a grid for each training scan from its mask, and return the point counts by scan."""
    grid_cases = _write_grids(sweep.train_cases, stage.directory, sweep.get_grid_settings(stride))
    counts = {}
    for case, grid_case in zip(sweep.train_cases, grid_cases, strict=True):
        grid = grid_case.read_grid()
        voxel_count = int(np.count_nonzero(case.read_labels(merge_labels=True)))
        counts[case.name] = {"points": grid.labelled_point_count, "hits": grid.hit_count, "organ_voxels": voxel_count}
    return counts


def _write_grids(cases: Sequence[Case], directory: Path, settings: GridSettings) -> list[Case]:
    """Label a grid from each case's mask, and return the cases with those grids."""
    scans = {case.name: case.scan for case in cases}
    masks = {case.name: case.annotation for case in cases}
    write_grids(scans, masks, directory, settings)
    return _attach_grids(cases, directory)


def _attach_grids(cases: Sequence[Case], directory: Path) -> list[Case]:
    return [replace(case, annotation=get_grid_path(directory, case.name)) for case in cases]


def _create_job(sweep: Sweep, condition: SweepCondition) -> Job:
    run_directory = sweep.output_directory / condition.name
    run_config = condition.build_config(sweep.config)
    variant = condition.variant
    cases = sample_subset(sweep.train_cases, condition.scan_count)
    annotation_inputs: object = None
    if condition.stride:
        cases = _attach_grids(cases, sweep.get_grid_directory(condition.stride))
        annotation_inputs = sweep.get_grid_settings(condition.stride)
    elif variant and variant.labels:
        _, labels = match_label_volumes({case.name: case.scan for case in cases}, variant.labels, require_all=True)
        cases = [replace(case, annotation=labels[case.name]) for case in cases]
        annotation_inputs = fingerprint_cases(cases)
    tags: dict[str, Tag] = {
        "experiment": "sweep",
        "network": run_config.network,
        "labels": condition.supervision,
        "stride": condition.stride,
        "scans": condition.scan_count,
        "variant": variant.name if variant else None,
    }

    def train_and_test(hardware: Hardware) -> dict[str, Any]:
        config = run_config.model_copy(update={"hardware": hardware})
        with open_wandb_session(**tags):
            train_volume_model(cases, condition.stride is None, run_directory, config)
            expected_fingerprint = compute_fingerprint(Stage(run_directory / "model").record, sweep.fingerprints[1])
            compute_scores = partial(_evaluate_test_scans, sweep.test_cases, config)
            return run_test_stage(run_directory, expected_fingerprint, compute_scores)

    input_fingerprint = compute_fingerprint(
        sweep.fingerprints, annotation_inputs, run_config.get_fingerprint_settings()
    )
    return Job(run_directory, input_fingerprint, train_and_test)


def _evaluate_test_scans(test_cases: list[Case], config: VolumeConfig, stage: Stage) -> dict[str, Any]:
    """Predict and score the test scans, and save figures of those with the lowest Dice."""
    cases = {case.name: case for case in test_cases}
    scans = {case.name: case.scan for case in test_cases}
    masks = {case.name: case.annotation for case in test_cases}
    prediction_directory = stage.directory / "predictions"
    predict_scans(stage.directory.parent, scans, prediction_directory, hardware=config.hardware)
    scores = score_predictions(masks, prediction_directory, merge_labels=True)

    dice_by_name = {row["scan"]: row["dice"] for row in scores["per_case"]}
    with open_wandb_run(stage.directory, "test", config) as tracker:
        tracker.log_scores(scores)
        figures = []
        for name in select_worst_cases(dice_by_name):
            scan = open_scan(scans[name])
            prediction = open_scan(prediction_directory / f"{name}.nii.gz").read_labels()
            target = cases[name].read_labels(merge_labels=True)
            slice_axis = scan.geometry.get_ras_geometry().infer_slice_axis()
            worst_slice = select_worst_slice(scan.read_intensities(), target, prediction, slice_axis, scan.geometry)
            figures.append(draw_case_figure(f"{name}: test Dice {dice_by_name[name]:.3f}", worst_slice, [1], tracker))
        save_figures(stage.directory, figures)
    return scores
