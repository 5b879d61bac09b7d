"""Running a stage without losing files that a user added to its directory or edited there.

A resumed stage writes its outputs again, and a finished one deletes its scratch directory. A killed process leaves
no record of what it wrote, so every output of a previous attempt is treated as possibly edited.
"""

import filecmp
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.files import SET_ASIDE_DIRECTORY, set_aside_file, write_atomically
from dotseg.core.fingerprints import compute_file_digest
from dotseg.launch.report.artifacts import CURVES_FILE
from dotseg.launch.runs.stage import Stage

log = logging.getLogger("dotseg")
_BACKUP_PREFIX = "before-resume-"
_NAMES_WITHOUT_BACKUP = {"stage.json", "scratch", "wandb", SET_ASIDE_DIRECTORY}
_GENERATED_SCRATCH_PATTERNS = ("*.input.npy", "*.target.npy", "last.ckpt", "stage.json", WEIGHTS_FILE, CURVES_FILE)


def run_stage(
    stage: Stage, expected_fingerprint: str, compute_result: Callable[[Stage], dict[str, Any] | None]
) -> dict[str, Any]:
    """Return the stage's result as `Stage.ensure_result` does, and keep in `replaced/` what that would destroy."""

    def compute_with_backups(_: Stage) -> dict[str, Any] | None:
        _back_up_outputs(stage.directory)
        try:
            result = compute_result(stage)
        finally:
            _prune_backups(stage.directory)
        _set_aside_user_scratch_files(stage)
        return result

    return stage.ensure_result(expected_fingerprint, compute_with_backups)


def _list_files(directory: Path) -> list[Path]:
    """Return the paths, relative to `directory`, of all files below it."""
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def _back_up_outputs(directory: Path) -> None:
    """Copy each file of a previous attempt to a directory named by its digest, so repeats make no duplicates."""
    for relative_path in _list_files(directory):
        if _NAMES_WITHOUT_BACKUP.isdisjoint(relative_path.parts):
            digest = compute_file_digest(directory / relative_path)
            backup_directory = directory / SET_ASIDE_DIRECTORY / f"{_BACKUP_PREFIX}{digest[:8]}"
            with write_atomically(backup_directory / relative_path) as temporary_path:
                shutil.copy2(directory / relative_path, temporary_path)


def _prune_backups(directory: Path) -> None:
    """Delete the backups that equal the current files, and log the others."""
    backup_root = directory / SET_ASIDE_DIRECTORY
    for backup_directory in sorted(backup_root.glob(f"{_BACKUP_PREFIX}*")):
        for relative_path in _list_files(backup_directory):
            path = directory / relative_path
            backup_path = backup_directory / relative_path
            if path.is_file() and filecmp.cmp(path, backup_path, shallow=False):
                backup_path.unlink()
            else:
                log.warning("%s is replaced; its previous version is kept as %s", path, backup_path)
        if not _list_files(backup_directory):
            shutil.rmtree(backup_directory)
    if backup_root.is_dir() and not any(backup_root.iterdir()):
        backup_root.rmdir()


def _set_aside_user_scratch_files(stage: Stage) -> None:
    for relative_path in _list_files(stage.scratch_directory):
        if not any(map(relative_path.match, _GENERATED_SCRATCH_PATTERNS)):
            set_aside_file(stage.directory, f"{stage.scratch_directory.name}/{relative_path}")
