"""`make pannuke-pipeline`: each detector trained on full masks and on each labeller's pseudo-labels."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

from dotseg.core.file_names import COCO_FILE, CONFIG_FILE
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.masks import read_nuclei
from dotseg.datamodules.nuclei.simulate import ClickSimulation
from dotseg.launch.commands.nuclei.evaluate import score_predictions
from dotseg.launch.commands.nuclei.predict import predict_images
from dotseg.launch.config.nuclei import NucleiConfig, StudyConfig
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.distributed.job import Job
from dotseg.launch.distributed.jobs import run_jobs
from dotseg.launch.experiments.bootstrap import INTERVAL_METHOD
from dotseg.launch.experiments.dry_run import PlannedRun, estimate_detector_hours, estimate_labeller_hours
from dotseg.launch.experiments.nuclei.pipeline_runs import DetectorRun, LabelRun, list_baseline_runs, list_variant_runs
from dotseg.launch.experiments.nuclei.pipeline_tables import build_pipeline_tables
from dotseg.launch.experiments.nuclei.preflight import create_model_check
from dotseg.launch.experiments.nuclei.study import Scores, Study
from dotseg.launch.experiments.preflight import run_preflight
from dotseg.launch.experiments.seeds import ExperimentSeeds
from dotseg.launch.experiments.tables import publish_tables
from dotseg.launch.experiments.variants import Variant
from dotseg.launch.report.artifacts import save_figures, select_worst_cases
from dotseg.launch.report.nuclei_figures import draw_case_figure, log_overlay
from dotseg.launch.report.payloads import Tag
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.pipeline import train_detector_from_run, train_nuclei_model
from dotseg.launch.train.nuclei.stages.detector import build_detector_tags, collect_detector_settings

_EXPERIMENT_NAME = "pipeline"


def run_pipeline(study: Study, preflight: bool | None, variants: Sequence[Variant]) -> str:
    """Run the unfinished jobs, write the paper's Tables 1 and 2, and return the tables as Markdown.

    Args:
        preflight: As `run_preflight` takes it.
    """
    seeds, studies = study.create_seed_studies(_EXPERIMENT_NAME)
    rows = _list_rows(study.config, variants, study.output_directory, studies)
    for row in rows:
        if row.labels.outside_labels:
            _get_training_set(studies[0], row.labels)  # raises if they do not fit the training images
    seeds.record_start()
    studies[0].ensure_simulated_clicks(ClickSimulation())  # before the preflight's processes read them
    run_preflight(_plan_runs(rows, seeds, studies), study.output_directory, study.config, preflight)

    def run_phase(label_runs: Sequence[LabelRun], detector_runs: Sequence[DetectorRun]) -> None:
        jobs = [_create_label_job(seed_study, run) for seed_study in studies for run in label_runs]
        jobs += [_create_detector_job(seed_study, run) for seed_study in studies for run in detector_runs]
        run_jobs(jobs, study.config)

    # A variant copies its baseline's finished stages, so it runs one phase later.
    longest_first = sorted(_list_label_runs(rows), key=lambda run: not run.uses_clicks)
    run_phase([run for run in longest_first if not run.variant], [])
    run_phase([run for run in longest_first if run.variant], [row for row in rows if not row.variant])
    run_phase([], [row for row in rows if row.variant])
    seeds.record_completion()

    labellers = [run for run in _list_label_runs(rows) if run.uses_clicks]
    tables = build_pipeline_tables(studies, rows, labellers)
    preface = (
        f"Measured on {study.describe_datasets()}, with no cap of 100 detections in AP. {seeds.describe_seeds()} "
        f"{INTERVAL_METHOD} The paper's figures are for PanNuke."
    )
    method_names = [*(variant.name for variant in variants), *(row.detector_name for row in rows)]
    path = study.output_directory / "tables.md"
    return publish_tables(path, "Nuclei from clicks and from masks", preface, tables, study.config, (), method_names)


def plan_pipeline(
    config: StudyConfig, output_directory: Path, study: Study | None, variants: Sequence[Variant]
) -> list[PlannedRun]:
    """List the runs of `run_pipeline`, without writing anything.

    Args:
        study: None if the data is not prepared, in which case no run counts as finished.
    """
    seeds = ExperimentSeeds(output_directory, "", config)
    studies: list[Study] = []
    if study:
        seeds, studies = study.create_seed_studies(_EXPERIMENT_NAME)
    return _plan_runs(_list_rows(config, variants, output_directory, studies), seeds, studies)


def _plan_runs(rows: Sequence[DetectorRun], seeds: ExperimentSeeds, studies: Sequence[Study]) -> list[PlannedRun]:
    finished_directories = {path for study in studies for path in _list_finished_directories(study, rows)}
    runs = []

    def add_run(directory: Path, gpu_hours: float | None, model_name: str | None, config: NucleiConfig) -> None:
        check = create_model_check(model_name, studies[0], config) if studies and model_name else None
        runs.append(PlannedRun(directory, gpu_hours, directory in finished_directories, check))

    for seed, labels in product(seeds.seed_values, _list_label_runs(rows)):
        seed_directory = seeds.get_run_directory(seed)
        gpu_hours = estimate_labeller_hours(labels.config) if labels.uses_clicks else 0
        model_name = f"the labeller {labels.title}" if labels.uses_clicks else None
        add_run(seed_directory / labels.name, gpu_hours, model_name, labels.config)
        for row in (row for row in rows if row.labels == labels):
            name = row.variant.format_title(row.detector_name) if row.variant else row.detector_name
            add_run(seed_directory / row.name, estimate_detector_hours(row.config), f"the detector {name}", row.config)
    return runs


def _list_rows(
    config: StudyConfig, variants: Sequence[Variant], output_directory: Path, studies: Sequence[Study]
) -> list[DetectorRun]:
    """List the requested rows, and those of the other entropy objective if `studies` have all finished them."""
    validates_mmdet = not _has_unvalidated_mmdet_runs(output_directory)
    baseline_rows = list_baseline_runs(config, validates_mmdet)
    optional_rows = [
        row
        for row in baseline_rows
        if row.labels.baseline_name.startswith("entropy") and row.config.entropy.objective != config.entropy.objective
    ]
    requested_rows = [row for row in baseline_rows if row not in optional_rows]
    finished_counts = {len(_list_finished_directories(study, optional_rows)) for study in studies}
    rows = baseline_rows if finished_counts == {1 + len(optional_rows)} else requested_rows
    return rows + [row for variant in variants for row in list_variant_runs(variant, requested_rows, validates_mmdet)]


def _has_unvalidated_mmdet_runs(output_directory: Path) -> bool:
    """Version 0.2 held no image out from Mask R-CNN. Its directories keep that protocol, and so their finished runs."""
    config_paths = output_directory.glob(f"masks*/{CONFIG_FILE}")
    fractions = {path.parent.name: read_yaml(path).get("validation_share") for path in config_paths}
    return bool(fractions.get("masks")) and any(value == 0 for name, value in fractions.items() if "+" not in name)


def _list_label_runs(rows: Sequence[DetectorRun]) -> list[LabelRun]:
    return list({row.labels.name: row.labels for row in rows}.values())


def _list_finished_directories(study: Study, rows: Sequence[DetectorRun]) -> list[Path]:
    """Return the directories of the finished runs among `rows` and their label runs."""
    if not study.has_simulated_clicks(ClickSimulation()):
        return []
    jobs = []
    for labels in _list_label_runs(rows):
        label_job = _create_label_job(study, labels)
        if label_job.read_result() is not None:  # otherwise the detectors' labels will change
            jobs += [label_job, *(_create_detector_job(study, row) for row in rows if row.labels == labels)]
    return [job.run_directory for job in jobs if job.read_result() is not None]


def _get_training_set(study: Study, labels: LabelRun) -> ImageSet:
    if labels.uses_clicks:
        return study.get_simulated_dataset(ClickSimulation())
    return study.get_outside_dataset(labels.outside_labels) if labels.outside_labels else study.train_set


def _build_tags(source: str, variant: Variant | None) -> dict[str, Tag]:
    return {"experiment": _EXPERIMENT_NAME, "labels": source, "variant": variant.name if variant else None}


def _create_label_job(study: Study, run: LabelRun) -> Job:
    tags = _build_tags(run.source, run.variant)
    baseline_name = run.baseline_name if run.variant else None
    if run.uses_clicks:
        return study.create_labeller_job(run.name, ClickSimulation(), run.config, tags, baseline_name)
    data = _get_training_set(study, run)
    convert_masks = partial(train_nuclei_model, data, study.output_directory / run.name)
    return study.create_job(run.name, data.fingerprint if run.variant else None, run.config, convert_masks, tags)


def _create_detector_job(study: Study, run: DetectorRun) -> Job:
    run_directory = study.output_directory / run.name
    label_directory = study.output_directory / run.labels.name
    data = _get_training_set(study, run.labels)

    def train_and_test(config: NucleiConfig) -> Scores:
        train_detector_from_run(label_directory, data, run_directory, config)
        tags = build_detector_tags(data, config)
        return study.run_test_stage(run_directory, "detector", config, tags, partial(_evaluate_detector, study, config))

    # These settings include the content of the detector's config and weights files.
    inputs = Stage(label_directory / "instances").record, collect_detector_settings(data, run.config)
    baseline_name = run.baseline.name if run.variant and run.baseline else None
    tags = _build_tags(run.labels.source, run.variant)
    return study.create_job(run.name, inputs, run.config, train_and_test, tags, baseline_name)


def _evaluate_detector(study: Study, config: NucleiConfig, stage_directory: Path, tracker: Tracker) -> Scores:
    """Predict and score the test set, and save figures of the images with the lowest PQ."""
    test_images = {image.name: image for image in study.test_set.annotated_images}
    image_paths = {name: image.image_path for name, image in test_images.items()}
    label_paths = {name: image.annotation_path for name, image in test_images.items()}
    prediction_directory = stage_directory / "predictions"
    predict_images(stage_directory.parent, image_paths, prediction_directory, hardware=config.hardware)
    scores = score_predictions(label_paths, prediction_directory, study.tissues)

    pq_by_name = {name: row["pq"] for name, row in scores["per_image"].items() if row["true"]}
    figures = []
    for name in select_worst_cases(pq_by_name):
        pixels, truth = test_images[name].read_with_nuclei()
        predictions, _ = read_nuclei(prediction_directory / f"{name}.tif")
        title = f"{name}: test PQ {pq_by_name[name]:.3f}"
        figures.append(draw_case_figure(title, pixels, truth, predictions, study.train_set.classes))
        log_overlay(tracker, "predictions", pixels, {"truth": truth, "prediction": predictions})
    save_figures(stage_directory, figures)
    tracker.log_file(prediction_directory / COCO_FILE, "predictions")
    return scores
