"""Running jobs as one SLURM array, through submitit."""

import logging
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import SlurmInfoWatcher

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.progress import configure_logging
from dotseg.launch.config.base import SlurmSettings, merge_config
from dotseg.launch.distributed.job import Job, JobOutcomes

log = logging.getLogger("dotseg")
POLL_EVERY_S = 5
_MAX_TIMEOUT_COUNT = 20
_MAX_SACCT_INTERVAL_S = 600
# The states in squeue(1) from which a job continues, and which submitit treats as final.
_TRANSIENT_STATES = frozenset(
    ("SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING", "STAGE_OUT", "REQUEUE_FED", "REQUEUE_HOLD")
)
# These select and authenticate to the cluster. Other SLURM_ variables describe an enclosing job.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# An SBATCH_ variable takes precedence over a script's directive. These would override one that is always written.
_RESERVED_SBATCH_VARIABLES = frozenset(
    f"SBATCH_{name}"
    for name in ("ARRAY_INX", "ERROR", "OUTPUT", "SIGNAL", "TIMELIMIT", "MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
)


class _RequeueableRunner(submitit.helpers.Checkpointable):
    """Runs a job, which is requeued on pre-emption or timeout and then resumes from its checkpoint."""

    def __call__(self, job: Job, hardware: Hardware) -> None:
        configure_logging()
        signal.signal(signal.SIGTERM, _block_until_killed)
        job(hardware)


class _JobStateWatcher(SlurmInfoWatcher):
    """Keeps polling a job that is suspended, or in another transient state."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        """Return whether the job has ended for good."""
        return self.get_state(job_id, mode).upper() not in _TRANSIENT_STATES and super().is_done(job_id, "cache")


def run_jobs_on_slurm(jobs: list[Job], settings: SlurmSettings, hardware: Hardware) -> JobOutcomes:
    """Submit the jobs, and yield each as it ends. Those that remain are cancelled if the caller is interrupted.

    Raises:
        DotsegError: If sbatch is missing, or rejects the array.
    """
    if not shutil.which("sbatch"):
        raise DotsegError("sbatch is not on the PATH; run this on a SLURM login node, or leave out the slurm option")
    log_directory = jobs[0].run_directory.parent / "slurm"
    executor = _create_executor(log_directory, settings)
    job_hardware = merge_config(hardware, {"accelerator": "cuda" if settings.gpus else "cpu", "devices": None})
    try:
        with _use_submission_environment(settings):
            submissions = executor.map_array(_RequeueableRunner(), jobs, [job_hardware] * len(jobs))
    except FailedJobError as error:
        raise DotsegError(f"SLURM refused the jobs: {' '.join(str(error).split())}") from None
    array_id = submissions[0].job_id.partition("_")[0]
    log.info("Submitted %d jobs as %s; their logs are in %s", len(jobs), array_id, log_directory)
    watcher = _JobStateWatcher(_MAX_SACCT_INTERVAL_S)
    for submission in submissions:
        submission.watcher = watcher
    pending = dict(zip(submissions, jobs, strict=True))
    try:
        for submission in submitit.helpers.as_completed(submissions, poll_frequency=POLL_EVERY_S):
            job = pending.pop(submission)
            if exception := submission.exception():
                yield job, f"{_extract_error_message(exception)}; see {submission.paths.stdout}"
            else:
                # A network file system may cache the absence of the result file until its directory is listed.
                with suppress(OSError):
                    os.listdir(job.run_directory)  # noqa: PTH208
                yield job, None
    finally:
        for submission in pending:
            submission.cancel(check=False)


def _create_executor(log_directory: Path, settings: SlurmSettings) -> submitit.SlurmExecutor:
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=_MAX_TIMEOUT_COUNT)
    executor.update_parameters(
        job_name="dotseg",
        partition=settings.partition,
        account=settings.account,
        time=settings.minutes,
        gres=f"gpu:{settings.gpus}" if settings.gpus else None,
        cpus_per_task=settings.cpus,
        mem=f"{settings.memory_gb}G",
        array_parallelism=settings.at_once,
        stderr_to_stdout=True,
        srun_args=[f"--cpus-per-task={settings.cpus}"],  # srun does not inherit it in SLURM 22.05 to 23.02
        wckey=None,  # some sites reject submitit's default
        additional_parameters={"requeue": True, **settings.options},
    )
    return executor


@contextmanager
def _use_submission_environment(settings: SlurmSettings) -> Iterator[None]:
    """Hide the variables of an enclosing job, but keep the cluster's and the user's defaults for sbatch."""
    explicit_options = {"partition": settings.partition, "account": settings.account, "gres": True, **settings.options}
    overridden = _RESERVED_SBATCH_VARIABLES | {
        "SBATCH_" + option.upper().replace("-", "_") for option, value in explicit_options.items() if value is not None
    }
    preserved = {
        name: value
        for name, value in os.environ.items()
        if name in _CLUSTER_VARIABLES or (name.startswith("SBATCH_") and name not in overridden)
    }
    with submitit.helpers.clean_env():
        os.environ.update(preserved)
        yield


def _block_until_killed(*_: object) -> None:
    """SLURM also sent SIGTERM to the loader and W&B processes, so continuing would fail a job that is requeued."""
    while True:
        signal.pause()


def _extract_error_message(error: BaseException) -> str:
    """Return the last line of the job's traceback, which submitit encloses in lines of dashes."""
    sections = str(error).split("-" * 22)
    if isinstance(error, FailedJobError) and len(sections) > 1:
        return sections[1].strip().splitlines()[-1]
    return "it left no result"
