"""One independent run of an experiment, with a cached result."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotseg.core.errors import wrap_read_errors
from dotseg.core.files import write_json
from dotseg.core.fingerprints import compute_fingerprint, fingerprint_files
from dotseg.core.hardware import Hardware

_RECORD_FILE = "job.json"


@dataclass(frozen=True)
class Job:
    """A unit of work that can run in this process, in a child process or under SLURM.

    Attributes:
        input_fingerprint: Covers its data and settings.
        compute_result: Runs it, and returns a JSON-serialisable result. It is serialised with cloudpickle.
    """

    run_directory: Path
    input_fingerprint: str
    compute_result: Callable[[Hardware], dict[str, Any]]

    @property
    def name(self) -> str:
        """The name of the run directory, prefixed by that of its seed directory if it has one."""
        parent_name = self.run_directory.parent.name
        if parent_name.startswith("seed-"):
            return f"{parent_name}/{self.run_directory.name}"
        return self.run_directory.name

    def __call__(self, hardware: Hardware) -> None:
        """Run the job, and store its result."""
        result = self.compute_result(hardware)
        record = {"fingerprint": self._compute_state_fingerprint(), "result": result}
        write_json(self.run_directory / _RECORD_FILE, record)

    def read_result(self) -> dict[str, Any] | None:
        """Return the stored result, or None if there is none or the inputs or stages have changed since."""
        path = self.run_directory / _RECORD_FILE
        if not path.exists():
            return None
        with wrap_read_errors(path, "JSON"):
            record = json.loads(path.read_bytes())
            return record["result"] if record["fingerprint"] == self._compute_state_fingerprint() else None

    def _compute_state_fingerprint(self) -> str:
        stage_records = sorted(self.run_directory.glob("*/stage.json"))
        return compute_fingerprint(self.input_fingerprint, fingerprint_files(stage_records))


# Each job as it ends, with an error message if it failed.
JobOutcomes = Iterator[tuple[Job, str | None]]
