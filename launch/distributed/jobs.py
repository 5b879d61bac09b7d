"""Running an experiment's independent jobs: sequentially, in parallel on the local devices, or as a SLURM array."""

import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.hardware import Hardware
from dotseg.core.subprocesses import describe_exit_status, spawn_subprocess
from dotseg.inference.devices import get_device_count, get_device_type, get_loader_worker_count, get_thread_count
from dotseg.launch.config.base import ExperimentConfig, merge_config
from dotseg.launch.distributed.group import is_group_desynchronised, is_group_initialised
from dotseg.launch.distributed.job import Job, JobOutcomes

log = logging.getLogger("dotseg")
_POLL_INTERVAL_S = 0.1


def run_jobs(jobs: Sequence[Job], config: ExperimentConfig) -> dict[Path, dict[str, Any]]:
    """Run the jobs that have no valid stored result, and return all results by run directory.

    Raises:
        DotsegError: If any job failed, after the other jobs have ended.
    """
    pending_jobs = [job for job in jobs if job.read_result() is None]
    outcomes = _dispatch_jobs(pending_jobs, config) if pending_jobs else iter(())
    failed_names = []
    for ended_count, (job, error_message) in enumerate(outcomes, len(jobs) - len(pending_jobs) + 1):
        if error_message is None:
            log.info("Finished %s (%d of %d)", job.name, ended_count, len(jobs))
        else:
            log.error("%s failed: %s", job.name, error_message)
            failed_names.append(job.name)
    if failed_names:
        names = format_truncated_list(failed_names)
        raise DotsegError(f"{len(failed_names)} of {len(jobs)} runs failed: {names}. The others are kept")
    results = {job.run_directory: job.read_result() for job in jobs}
    if stale_directories := [directory for directory, result in results.items() if result is None]:
        names = format_truncated_list(stale_directories)
        raise DotsegError(f"{names}: changed while the other runs were in progress; repeat the command")
    return {directory: result or {} for directory, result in results.items()}


def list_device_slots(hardware: Hardware) -> list[str]:
    """Return one CUDA_VISIBLE_DEVICES value per job that may run concurrently. On a CPU each is empty."""
    device_count = get_device_count(hardware)
    if get_device_type(hardware) == "cpu":
        devices = [""] * device_count
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[:device_count]
    else:
        devices = list(map(str, range(device_count)))
    return devices * hardware.runs_per_device  # in this order, every GPU gets a job before any gets a second


def count_local_slots(hardware: Hardware) -> int:
    """Return the number of jobs that run at once on this machine. Under torchrun, one job has all ranks."""
    return 1 if is_group_initialised() else len(list_device_slots(hardware))


def _dispatch_jobs(jobs: list[Job], config: ExperimentConfig) -> JobOutcomes:
    if config.slurm:
        from dotseg.launch.distributed.slurm import run_jobs_on_slurm

        return run_jobs_on_slurm(jobs, config.slurm, config.hardware)
    if count_local_slots(config.hardware) == 1:
        return _run_jobs_sequentially(jobs, config.hardware)
    return _run_jobs_in_parallel(jobs, config.hardware)


def _run_jobs_sequentially(jobs: list[Job], hardware: Hardware) -> JobOutcomes:
    for job in jobs:
        try:
            job(hardware)
        except Exception as error:
            if is_group_desynchronised():
                raise
            if not isinstance(error, DotsegError | OSError):
                log.exception("")
            yield job, str(error)
        else:
            yield job, None


def _run_jobs_in_parallel(jobs: list[Job], hardware: Hardware) -> JobOutcomes:
    """Run each job in a separate process, so that a crash affects no other job.

    Every job gets one device, even if others are idle, since more devices would change its batches.
    """
    free_slots = list_device_slots(hardware)
    thread_count = max(get_thread_count() // len(free_slots), 1)
    overrides = {"devices": 1}
    if hardware.workers is None and any(free_slots):
        overrides["workers"] = get_loader_worker_count(len(free_slots))
    job_hardware = merge_config(hardware, overrides)
    queue = deque(jobs)
    running: dict[subprocess.Popen[bytes], tuple[Job, str]] = {}
    with ExitStack() as stack:
        while queue or running:
            while queue and free_slots:
                job = queue.popleft()
                slot = free_slots.pop()
                environment = {"CUDA_VISIBLE_DEVICES": slot, "OMP_NUM_THREADS": str(thread_count)}
                process = stack.enter_context(spawn_subprocess(partial(job, job_hardware), environment))
                running[process] = job, slot
            time.sleep(_POLL_INTERVAL_S)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free_slots.append(slot)
                process_name = f"its process on GPU {slot}" if slot else "its process"
                yield job, f"{process_name} {describe_exit_status(process.returncode)}" if process.returncode else None
