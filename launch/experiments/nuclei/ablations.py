"""`make pannuke-ablations`: the paper's Tables 3 to 5, and its Bayesian objective against cross-entropy."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.simulate import ClickSimulation
from dotseg.launch.config.base import extract_run_config
from dotseg.launch.config.nuclei import NucleiConfig, StudyConfig
from dotseg.launch.distributed.job import Job
from dotseg.launch.distributed.jobs import run_jobs
from dotseg.launch.experiments.dry_run import PlannedRun, estimate_labeller_hours
from dotseg.launch.experiments.nuclei.preflight import create_model_check
from dotseg.launch.experiments.nuclei.study import Study
from dotseg.launch.experiments.preflight import run_preflight
from dotseg.launch.experiments.seeds import ExperimentSeeds
from dotseg.launch.experiments.tables import format_mean_and_sd, format_score, publish_tables
from dotseg.launch.report.page import ResultTable

_EXPERIMENT_NAME = "ablations"


@dataclass(frozen=True)
class _Ablation:
    """One run of the entropy labeller."""

    run_name: str
    published_scores: tuple[float | None, float | None]  # the published peak Dice and AUROC
    click_simulation: ClickSimulation = ClickSimulation()  # noqa: RUF009  (it is frozen)
    entropy_overrides: dict[str, Any] = field(default_factory=dict)


_BASELINE = _Ablation("entropy", (0.71, 0.944))  # the same run as the pipeline's
# By table name, title and setting: the ablation for each value of the setting.
_ABLATION_TABLES = {
    ("table3", "Table 3: dot radius", "radius (px)"): {
        "1": _Ablation("entropy-radius1", (0.37, 0.691), entropy_overrides={"dot_radius_px": 1}),
        "3": _BASELINE,
        "6": _Ablation("entropy-radius6", (0.683, 0.942), entropy_overrides={"dot_radius_px": 6}),
        "10": _Ablation("entropy-radius10", (0.651, 0.932), entropy_overrides={"dot_radius_px": 10}),
    },
    ("table4", "Table 4: share of nuclei clicked", "clicked (%)"): {
        "100": _BASELINE,
        "70": _Ablation("entropy-share70", (0.64, 0.925), ClickSimulation(share=0.7)),
        "50": _Ablation("entropy-share50", (0.62, 0.904), ClickSimulation(share=0.5)),
    },
    ("table5", "Table 5: position error", "error (px)"): {
        "0": _BASELINE,
        "5": _Ablation("entropy-jitter5", (0.635, 0.926), ClickSimulation(jitter_px=5)),
    },
    ("objective", "Objective", "objective"): {
        "fvi": _BASELINE,
        "cross-entropy": _Ablation("entropy-plain", (None, None), entropy_overrides={"objective": "cross-entropy"}),
    },
}
_ABLATIONS = {ablation.run_name: ablation for table in _ABLATION_TABLES.values() for ablation in table.values()}


def run_ablations(study: Study, preflight: bool | None) -> str:
    """Run the unfinished jobs, write the tables, and return them as Markdown. `preflight` is for `run_preflight`."""
    seeds, studies = study.create_seed_studies(_EXPERIMENT_NAME)
    seeds.record_start()
    studies[0].ensure_simulated_clicks(ClickSimulation())  # before the preflight's processes read them
    planned_runs = plan_ablations(study.config, study.output_directory, study)
    run_preflight(planned_runs, study.output_directory, study.config, preflight)
    jobs = [_create_job(*arguments) for arguments in product(studies, _ABLATIONS.values())]
    results = run_jobs(jobs, study.config)
    seeds.record_completion()

    def build_row(value: str, ablation: _Ablation) -> list[str]:
        seed_scores = [results[seed_study.output_directory / ablation.run_name]["entropy"] for seed_study in studies]
        measured = [format_mean_and_sd([scores[name] for scores in seed_scores]) for name in ("peak_dice", "auroc")]
        return [value, *measured, *map(format_score, ablation.published_scores)]

    tables = []
    for (name, title, setting), ablations in _ABLATION_TABLES.items():
        header = [setting, "peak Dice", "AUROC", "paper peak Dice", "paper AUROC"]
        rows = [build_row(value, ablation) for value, ablation in ablations.items()]
        tables.append(ResultTable(name, title, header, rows))
    preface = f"Measured on {study.describe_datasets()}. {seeds.describe_seeds()} The paper's figures are for PanNuke."
    path = study.output_directory / "ablations.md"
    return publish_tables(path, "Ablations of the entropy labeller", preface, tables, study.config)


def plan_ablations(config: StudyConfig, output_directory: Path, study: Study | None) -> list[PlannedRun]:
    """List the runs of `run_ablations`, without writing anything.

    Args:
        study: None if the data is not prepared, in which case no run counts as finished.
    """
    _check_baseline_settings(config)
    seeds = ExperimentSeeds(output_directory, "", config)
    finished_directories: set[Path] = set()
    baseline_config = _build_config(config, _BASELINE)
    check = None
    if study:
        seeds, studies = study.create_seed_studies(_EXPERIMENT_NAME)
        check = create_model_check("the labeller entropy", studies[0], baseline_config)
        jobs = [
            _create_job(seed_study, ablation)
            for seed_study, ablation in product(studies, _ABLATIONS.values())
            if seed_study.has_simulated_clicks(ablation.click_simulation)
        ]
        finished_directories = {job.run_directory for job in jobs if job.read_result() is not None}
    gpu_hours = estimate_labeller_hours(baseline_config)
    directories = [
        seeds.get_run_directory(seed) / run_name for seed, run_name in product(seeds.seed_values, _ABLATIONS)
    ]
    return [PlannedRun(path, gpu_hours, path in finished_directories, check) for path in directories]


def _check_baseline_settings(config: StudyConfig) -> None:
    if config.entropy.dot_radius_px != 3 or config.entropy.objective != "fvi":
        raise DotsegError("the ablations set entropy.dot_radius_px and entropy.objective; take them out of the config")


def _build_config(config: StudyConfig, ablation: _Ablation) -> NucleiConfig:
    overrides = {"labeller": "entropy", "detector": "none", "entropy": ablation.entropy_overrides}
    return extract_run_config(NucleiConfig, config, overrides)


def _create_job(study: Study, ablation: _Ablation) -> Job:
    config = _build_config(study.config, ablation)
    tags = {"experiment": _EXPERIMENT_NAME, "labels": ablation.run_name}
    return study.create_labeller_job(ablation.run_name, ablation.click_simulation, config, tags)
