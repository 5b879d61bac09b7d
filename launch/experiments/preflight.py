"""The preflight: each model trains for a few steps and predicts on each device, before a long experiment starts."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.hardware import Hardware
from dotseg.launch.config.base import ExperimentConfig, R, merge_config
from dotseg.launch.distributed.job import Job
from dotseg.launch.distributed.jobs import count_local_slots, run_jobs
from dotseg.launch.experiments.dry_run import ModelCheck, PlannedRun

log = logging.getLogger("dotseg")
PREFLIGHT_STEPS = 4  # enough to allocate the optimiser's state, and to capture and replay a CUDA graph
_MIN_LONG_GPU_HOURS = 0.02


def run_preflight(
    runs: Sequence[PlannedRun], output_directory: Path, config: ExperimentConfig, is_enabled: bool | None
) -> None:
    """Check the models of the unfinished runs, on each local device or in one SLURM job.

    Args:
        is_enabled: None enables it unless the runs are hardly longer than their checks.

    Raises:
        DotsegError: If a check fails.
    """
    pending_runs = [run for run in runs if not run.is_finished]
    checks = list({run.check.name: run.check for run in pending_runs if run.check}.values())
    if is_enabled is None:
        hours = [run.gpu_hours for run in pending_runs]
        is_enabled = None in hours or sum(filter(None, hours)) > _MIN_LONG_GPU_HOURS
    if not (is_enabled and checks):
        return
    directory = output_directory / ".preflight"
    shutil.rmtree(directory, ignore_errors=True)
    slot_count = 1 if config.slurm else count_local_slots(config.hardware)
    job_directories = [directory / f"preflight-{number}" for number in range(1, slot_count + 1)]
    try:
        run_jobs([Job(path, "", partial(_run_checks, checks, path)) for path in job_directories], config)
    except DotsegError as error:
        raise DotsegError("the preflight failed with the error above, so no run was started") from error
    shutil.rmtree(directory)


def build_preflight_config(config: R, hardware: Hardware, step_overrides: dict[str, Any]) -> R:
    """Return `config` with a short schedule and no tracking. The sizes that determine memory use are kept."""
    overrides = {"minutes": None, "hardware": hardware.model_dump(), "tracking": {"mode": "disabled"}}
    return merge_config(config, overrides | step_overrides)


def _run_checks(checks: Sequence[ModelCheck], directory: Path, hardware: Hardware) -> dict[str, Any]:
    for number, check in enumerate(checks, 1):
        log.info("Preflight %d of %d: %s", number, len(checks), check.name)
        try:
            with _suppress_progress_messages(), wrap_library_errors("training or prediction"):
                check.train_and_predict(directory / str(number), hardware)
        except DotsegError as error:
            raise DotsegError(f"{check.name}: {error}") from error
        shutil.rmtree(directory / str(number), ignore_errors=True)
    return {}


@contextmanager
def _suppress_progress_messages() -> Iterator[None]:
    """Also hide the warnings, which a model that has trained for a few steps always causes."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
