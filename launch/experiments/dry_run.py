"""`--dry-run`: an experiment's runs, their status, and the downloads, disk space and GPU time that remain."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dotseg.core.hardware import Hardware
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.experiments.data_sources import ArchiveData, DataSource
from dotseg.launch.report.page import ResultTable

# Measured with version 0.1 on one H100, at the default model sizes: see docs/performance.md.
_STEPS_PER_SECOND = {
    "tracer": 60.7,
    "entropy": 29.8,
    "dense": 20.6,
    "mask-rcnn-light": 10.7,
    "mask-rcnn-r50": 4.1,
    "mask-rcnn-swin-t": 3.9,
    "mask-rcnn-swin-s": 2.9,
    "default": 18.0,
    "paper": 25.5,
}


@dataclass(frozen=True)
class ModelCheck:
    """A model's part of the preflight.

    Attributes:
        name: Runs whose checks have the same name train the same model, which is checked once.
        train_and_predict: Takes a temporary directory and the hardware.
    """

    name: str
    train_and_predict: Callable[[Path, Hardware], None]


@dataclass(frozen=True)
class PlannedRun:
    """One run of an experiment.

    Attributes:
        gpu_hours: The estimated training time, or None for a model whose speed has not been measured.
        is_finished: Whether it has finished with the current data and settings.
    """

    directory: Path
    gpu_hours: float | None
    is_finished: bool
    check: ModelCheck | None = None


def estimate_labeller_hours(config: NucleiConfig) -> float | None:
    """Estimate the GPU hours to train `config.labeller`, or return None for a user's labeller."""
    if config.labeller not in _STEPS_PER_SECOND:
        return None
    step_count = config.tracer.steps * config.tracer.rounds if config.labeller == "tracer" else config.entropy.steps
    return _convert_steps_to_hours(config.labeller, step_count, config.minutes)


def estimate_detector_hours(config: NucleiConfig) -> float | None:
    """Estimate the GPU hours to train `config.detector`, or return None for a custom MMDetection config."""
    if config.detector not in _STEPS_PER_SECOND:
        return None
    if config.detector == "dense":
        step_count = config.dense.resolve_for_device("cuda").steps
    else:
        step_count = config.mask_rcnn.steps or _read_default_step_count(config.detector)
    return _convert_steps_to_hours(config.detector, step_count, config.minutes)


def estimate_volume_hours(config: VolumeConfig) -> float:
    """Estimate an upper bound on the GPU hours to train `config.network`."""
    step_count = config.paper.steps if config.network == "paper" else config.default.resolve_for_device("cuda").steps
    return _convert_steps_to_hours(config.network, step_count, config.minutes)


def describe_plan(runs: Sequence[PlannedRun], sources: Iterable[DataSource], output_directory: Path) -> str:
    """Return the text that `--dry-run` prints."""
    rows = [
        [
            run.directory.relative_to(output_directory).as_posix(),
            _describe_status(run),
            "not measured" if run.gpu_hours is None else f"{run.gpu_hours:.2f}",
        ]
        for run in runs
    ]
    table = ResultTable("runs", "Runs", ["run", "status", "GPU hours"], rows)
    pending_runs = [run for run in runs if not run.is_finished]
    pending_hours = sum(run.gpu_hours or 0 for run in pending_runs)
    lines = [
        table.to_markdown(),
        f"{len(runs) - len(pending_runs)} of {len(runs)} runs are finished. Training the others takes up to about "
        f"{pending_hours:.1f} GPU hours, at the speeds measured on one H100 with the default model sizes.",
        *_describe_data_preparation(sources),
        f"Disk: {output_directory} has {_get_free_gb(output_directory):,.1f} GB free, for the runs and a decoded copy "
        "of the training data.",
    ]
    return "\n".join(lines)


def _describe_status(run: PlannedRun) -> str:
    if run.is_finished:
        return "finished"
    return "unfinished, or not verified for these inputs" if run.directory.exists() else "not started"


def _describe_data_preparation(sources: Iterable[DataSource]) -> list[str]:
    archives = [source for source in sources if isinstance(source, ArchiveData) and not source.is_prepared()]
    downloads = [archive for archive in archives if archive.needs_download]
    lines = [f"Download: {archive.url} (about {archive.archive_gb:g} GB)" for archive in downloads]
    if not downloads:
        lines.append("No data set needs to be downloaded.")
    if archives:
        required_gb = sum(archive.archive_gb for archive in downloads)
        required_gb += sum(archive.converted_gb for archive in archives)
        cache_directory = archives[0].converted_path.parent
        free_gb = _get_free_gb(cache_directory)
        lines.append(f"Disk: {cache_directory} needs about {required_gb:.1f} GB, and has {free_gb:,.1f} GB free.")
    return lines


def _convert_steps_to_hours(model_name: str, step_count: int, budget_minutes: float | None) -> float:
    if budget_minutes:
        return budget_minutes / 60
    return step_count / _STEPS_PER_SECOND[model_name] / 3600


def _read_default_step_count(detector: str) -> int:
    from dotseg.mmdet_configs.loading import load_detector_config  # MMEngine is slow to import

    return int(load_detector_config(detector)["train_cfg"]["max_iters"])


def _get_free_gb(directory: Path) -> float:
    """Return the free space of the file system that holds, or will hold, `directory`."""
    existing_directory = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    return shutil.disk_usage(existing_directory).free / 1e9
