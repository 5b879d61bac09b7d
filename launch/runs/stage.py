"""A stage: a directory of results, with a fingerprint of all their inputs."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dotseg.core.errors import wrap_read_errors
from dotseg.core.files import remove_temporary_files, write_json

log = logging.getLogger("dotseg")
ARCHIVE_DIRECTORY = "replaced"


def archive_path(path: Path) -> None:
    """Move a file or directory to `replaced/<stem>-<version><suffix>` beside it, instead of deleting it."""
    version = max(list_archived_versions(path), default=0) + 1
    destination = path.parent / ARCHIVE_DIRECTORY / f"{path.stem}-{version}{path.suffix}"
    destination.parent.mkdir(exist_ok=True)
    path.rename(destination)
    log.warning("%s is replaced, and is kept as %s", path, destination)


def list_archived_versions(path: Path) -> dict[int, Path]:
    """Return the versions of `path` that `archive_path` has kept, by version number, latest first."""
    versions = {}
    for archived_path in (path.parent / ARCHIVE_DIRECTORY).glob("*-*"):
        stem, _, version = archived_path.name.removesuffix(path.suffix).rpartition("-")
        if stem == path.stem and archived_path.name.endswith(path.suffix) and version.isdecimal():
            versions[int(version)] = archived_path
    return dict(sorted(versions.items(), reverse=True))


class Stage:
    """One cached step of a run. Its stage.json has the fingerprint and, once it has finished, the result.

    Attributes:
        scratch_directory: For checkpoints and caches. It is deleted when the stage finishes.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.scratch_directory = directory / "scratch"
        self._record_path = directory / "stage.json"

    @property
    def record(self) -> dict[str, Any]:
        """The current content of stage.json, or an empty dict if the stage has not started."""
        if not self._record_path.exists():
            return {}
        with wrap_read_errors(self._record_path, "JSON"):
            return dict(json.loads(self._record_path.read_bytes()))

    @property
    def is_finished(self) -> bool:
        """Whether a result is stored."""
        return "result" in self.record

    def find_version(self, expected_fingerprint: str | None) -> "Stage | None":
        """Return this stage or the latest archived version of it that has this fingerprint, if any."""
        if not expected_fingerprint:
            return None
        archived_stages = map(Stage, list_archived_versions(self.directory).values())
        for stage in (self, *archived_stages):
            if stage.record.get("fingerprint") == expected_fingerprint:
                return stage
        return None

    def is_pending(self, expected_fingerprint: str) -> bool:
        """Return whether `ensure_result` would have to compute the result."""
        stage = self.find_version(expected_fingerprint)
        return not (stage and stage.is_finished)

    def activate_fingerprint(self, expected_fingerprint: str | None) -> None:
        """Archive the directory if it has another fingerprint, and restore an archived version that has this one."""
        if self.record and self.record["fingerprint"] != expected_fingerprint:
            archive_path(self.directory)
        if not self.directory.exists() and (archived := self.find_version(expected_fingerprint)):
            archived.directory.rename(self.directory)
            log.info("%s is restored from %s", self.directory, archived.directory)

    def ensure_result(
        self, expected_fingerprint: str, compute_result: Callable[["Stage"], dict[str, Any] | None]
    ) -> dict[str, Any]:
        """Return the stored result for this fingerprint, computing it first if there is none.

        Args:
            compute_result: Writes the stage's files, and returns a JSON-serialisable result. After an interruption it
                is called again on the same directory, so it can resume from `scratch_directory`.
        """
        self.activate_fingerprint(expected_fingerprint)
        if self.is_finished:
            log.info("%s is finished already", self.directory)
        else:
            start_time = time.monotonic()
            remove_temporary_files(self.directory, glob_prefix="**/")
            write_json(self._record_path, {"fingerprint": expected_fingerprint})
            result = compute_result(self) or {}
            timing = {"seconds": round(time.monotonic() - start_time, 1), "date": time.strftime("%Y-%m-%d")}
            write_json(self._record_path, {"fingerprint": expected_fingerprint, **timing, "result": result})
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        return dict(self.record["result"])
