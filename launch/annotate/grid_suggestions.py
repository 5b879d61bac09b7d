"""A model's masks, which give the suggested labels and the outline's prior, computed in a background process.

For each scan, the process writes <key>.npz with the arrays of its `SoftMask`, or <key>.error with the reason.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.files import write_atomically, write_text
from dotseg.datamodules.volumes.cases import Case
from dotseg.inference.volumes.fill import require_matching_classes, to_grid_mask
from dotseg.inference.volumes.model import VolumeModel
from dotseg.launch.annotate.background import MAX_RESTARTS, WorkerProcess
from dotseg.postprocess.volumes.soft_mask import SoftMask

_OPEN_SCAN_FILE = "open_scan.txt"


@dataclass(frozen=True)
class SuggestionJob:
    """What the background process does. `cases` are the scans to predict, by key."""

    model_path: Path
    cases: Mapping[str, Case]
    output_directory: Path

    def write_suggestions(self) -> None:
        """Predict each scan that has no result yet. The scan that is open in the page goes first."""
        from dotseg.launch.runs.loading import load_volume_model

        model = None
        while key := self._select_pending_key():
            try:
                model = model or load_volume_model(self.model_path)
                self._write_scan_suggestions(model, key)
            except Exception as error:  # the page must report any failure, and the next scan may succeed
                write_text(self.output_directory / f"{key}.error", str(error) or type(error).__name__)

    def _select_pending_key(self) -> str | None:
        pending_keys = [key for key in self.cases if not any(self.output_directory.glob(f"{key}.*"))]
        open_scan_path = self.output_directory / _OPEN_SCAN_FILE
        open_key = open_scan_path.read_text() if open_scan_path.exists() else None
        return open_key if open_key in pending_keys else next(iter(pending_keys), None)

    def _write_scan_suggestions(self, model: VolumeModel, key: str) -> None:
        case = self.cases[key]
        grid = case.read_grid()
        mapping = require_matching_classes(model, self.model_path, grid)
        mask = to_grid_mask(model.predict_source(case.scan), mapping, grid)
        with write_atomically(self.output_directory / f"{key}.npz") as temporary_path:
            np.savez_compressed(temporary_path, **mask._asdict())


class GridSuggestions:
    """Supervises the background process, and reads its results."""

    def __init__(self, job: SuggestionJob) -> None:
        self.worker = WorkerProcess(job.write_suggestions)
        self._job = job
        self._crash_count = 0
        self._failure_message = ""
        self.read_mask = lru_cache(maxsize=1)(self._read_mask)

    def run_background_step(self) -> None:
        """Start the process, or restart it if it has died. One thread calls this."""
        if exit_code := self.worker.get_exit_code():
            self.worker.stop()
            self._crash_count += 1
            if self._crash_count > MAX_RESTARTS:
                self._failure_message = f"its process ended {self._crash_count} times, with exit code {exit_code}"
        if self._job.cases and not self._failure_message:
            self.worker.start()

    def prioritise_scan(self, key: str) -> None:
        """Have a scan predicted next."""
        write_text(self._job.output_directory / _OPEN_SCAN_FILE, key)

    def get_status(self, key: str) -> dict[str, Any]:
        """Return a scan's `state`, which is none, pending, ready or failed, and the `reason` for a failure."""
        if key not in self._job.cases:
            return {"state": "none"}
        if (self._job.output_directory / f"{key}.npz").exists():
            return {"state": "ready"}
        error_path = self._job.output_directory / f"{key}.error"
        reason = error_path.read_text("utf-8") if error_path.exists() else self._failure_message
        return {"state": "failed", "reason": reason} if reason else {"state": "pending"}

    def _read_mask(self, key: str) -> SoftMask:
        """Return the predicted mask of a scan that is ready, in its grid's axis order and numbering."""
        with np.load(self._job.output_directory / f"{key}.npz") as arrays:
            return SoftMask(**arrays)
