"""Fine-tuning in the background while the user labels.

The server and the training process communicate through two files in a temporary directory. The request holds a
fingerprint of the click files, and the result holds the fingerprint that the last round was requested for.
"""

import json
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_json, write_text
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.directories import list_files
from dotseg.launch.annotate.background import MAX_RESTARTS, POLL_INTERVAL_S, WorkerProcess
from dotseg.launch.annotate.file_cache import get_file_version
from dotseg.launch.config.nuclei import KIND, NucleiConfig
from dotseg.launch.runs.stage import ARCHIVE_DIRECTORY
from dotseg.launch.runs.stored_model import open_model

_REQUEST_FILE = "request.txt"
_RESULT_FILE = "result.json"


def has_model(run_directory: Path) -> bool:
    """Return whether a run directory holds a finished nuclei model."""
    try:
        open_model(run_directory, KIND)
    except DotsegError:
        return False
    return True


@dataclass(frozen=True)
class TrainingJob:
    """What the training process does.

    Attributes:
        pretrained_path: The model to fine-tune while the run has none. None means the starter.
        temporary_directory: Holds the request, the result and a copy of the latest model.
    """

    images: Path
    clicks: Path
    run_directory: Path
    pretrained_path: Path | None
    config: NucleiConfig
    temporary_directory: Path

    @property
    def latest_model_path(self) -> Path:
        """A model file that the server can load while the next round changes the run directory."""
        return self.temporary_directory / "model.dotseg"

    def get_start_model(self) -> Path | None:
        """Return the model that suggests nuclei at start-up, and that the next round fine-tunes."""
        return self.run_directory if has_model(self.run_directory) else self.pretrained_path

    def serve_requests(self) -> None:
        """Train one round whenever the request changes. It never returns."""
        answered_fingerprint = None
        while True:
            fingerprint = (self.temporary_directory / _REQUEST_FILE).read_text()
            if fingerprint == answered_fingerprint:
                time.sleep(POLL_INTERVAL_S)
                continue
            start_time = time.monotonic()
            error_message = ""
            try:
                self.train_round()
            except Exception as error:  # the page must report any failure, and the next round may succeed
                error_message = str(error) or type(error).__name__
            result = {"fingerprint": fingerprint, "error": error_message, "duration_s": time.monotonic() - start_time}
            write_json(self.temporary_directory / _RESULT_FILE, result)
            answered_fingerprint = fingerprint

    def train_round(self) -> None:
        """Fine-tune on the current clicks, and write `latest_model_path`.

        The stages that this archives are deleted if they are the previous round's and nobody has changed them.
        """
        from dotseg.launch.commands.export import write_exported_model
        from dotseg.launch.train.nuclei.pipeline import train_on_files

        is_disposable = self._is_run_unchanged_since_last_round()
        archived_before = self._list_archived_stages()
        start_model = self.get_start_model()
        train_on_files(self.images, self.run_directory, self.config, clicks=self.clicks, pretrained_path=start_model)
        write_exported_model(self.run_directory, self.latest_model_path)
        if is_disposable:
            for directory in self._list_archived_stages() - archived_before:
                shutil.rmtree(directory)

    def _list_archived_stages(self) -> set[Path]:
        return set(filter(Path.is_dir, self.run_directory.glob(f"{ARCHIVE_DIRECTORY}/*")))

    def _is_run_unchanged_since_last_round(self) -> bool:
        if not self.latest_model_path.exists():
            return False
        last_round_ns = self.latest_model_path.stat().st_mtime_ns
        files = filter(Path.is_file, self.run_directory.rglob("*"))
        return all(path.stat().st_ctime_ns <= last_round_ns for path in files)


@dataclass(frozen=True)
class TrainingStatus:
    """The state of background training.

    Attributes:
        state: `waiting` until there is a nucleus to train on, and `trained` once the model has seen every click.
        message: Why training failed, or why it was restarted.
        round_count: The number of models that were trained since start-up.
        duration_s: Of the last successful round.
    """

    state: Literal["waiting", "training", "trained", "failed"] = "waiting"
    message: str = ""
    round_count: int = 0
    duration_s: float | None = None


class BackgroundTrainer:
    """Requests a round of training when the clicks change, and restarts the training process if it dies."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.status = TrainingStatus()
        self.worker = WorkerProcess(job.serve_requests)
        self._requested_fingerprint = ""
        self._answered_fingerprint = ""
        self._crash_count = 0

    def update_status(self, has_training_clicks: bool) -> None:
        """Collect the process's result, and give it new work. One thread at a time may call this."""
        fingerprint = self._compute_clicks_fingerprint()
        self._collect_result()
        self._detect_crash()
        if not has_training_clicks:
            self._requested_fingerprint = ""
            self.status = replace(self.status, state="waiting", message="")
        elif fingerprint != self._requested_fingerprint:
            write_text(self.job.temporary_directory / _REQUEST_FILE, fingerprint)
            self._requested_fingerprint = fingerprint
            self._crash_count = 0
            self.status = replace(self.status, state="training", message="")
        if self.status.state == "training":
            self.worker.start()

    def _compute_clicks_fingerprint(self) -> str:
        versions = [(str(path), get_file_version(path)) for path in list_files(self.job.clicks)]
        return compute_fingerprint(ascii(versions))

    def _collect_result(self) -> None:
        path = self.job.temporary_directory / _RESULT_FILE
        if not path.exists():
            return
        result = json.loads(path.read_bytes())
        if result["fingerprint"] != self._answered_fingerprint and not result["error"]:
            self.status = replace(self.status, round_count=self.status.round_count + 1, duration_s=result["duration_s"])
        self._answered_fingerprint = result["fingerprint"]
        if result["fingerprint"] == self._requested_fingerprint:
            state: Literal["failed", "trained"] = "failed" if result["error"] else "trained"
            self.status = replace(self.status, state=state, message=result["error"])

    def _detect_crash(self) -> None:
        exit_code = self.worker.get_exit_code()
        if exit_code is None:
            return
        self.worker.stop()
        if self.status.state != "training":
            return  # it was idle, and starts again with the next request
        self._crash_count += 1
        if self._crash_count <= MAX_RESTARTS:
            message = f"The training process ended with exit code {exit_code}, and was restarted."
            self.status = replace(self.status, message=message)
        else:
            message = f"its process ended {self._crash_count} times, with exit code {exit_code}; is memory short?"
            self.status = replace(self.status, state="failed", message=message)
