"""`run.json`: a run directory's format version, kind, library versions and planned stages."""

import json
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import MANIFEST_FILE
from dotseg.launch.runs.stage import Stage

FORMAT_VERSION = 2


def read_run_manifest(directory: Path, kind: str | None = None) -> dict[str, Any]:
    """Read a run directory's manifest.

    Args:
        kind: The expected kind, "nuclei" or "volume". None accepts both.

    Raises:
        DotsegError: If there is no manifest, or it has another kind or a newer format.
    """
    path = directory / MANIFEST_FILE
    if not directory.exists():
        raise DotsegError(f"{directory}: no such directory")
    if not path.is_file():
        raise DotsegError(f"{directory}: is not a run directory: it has no {MANIFEST_FILE}")
    with wrap_read_errors(path, "a run's manifest"):
        manifest = dict(json.loads(path.read_bytes()))
        if manifest["format"] > FORMAT_VERSION:
            raise DotsegError(f"{directory}: was written by a newer dotseg; upgrade to open it")
        if kind not in (None, manifest["kind"]):
            raise DotsegError(f"{directory}: is a {manifest['kind']} run, not a {kind} run")
    return manifest


def is_stage_up_to_date(directory: Path, manifest: dict[str, Any], stage_name: str) -> bool:
    """Return whether a stage of the run in `directory` has finished with the fingerprint that the manifest lists."""
    stage = Stage(directory / stage_name)
    return stage.is_finished and stage.record["fingerprint"] == manifest["stages"].get(stage_name)


def require_finished_stage(directory: Path, kind: str, stage_name: str) -> Stage:
    """Return a stage of the run in `directory`.

    Raises:
        DotsegError: If the run is of another kind, has no such stage, or has not finished it.
    """
    manifest = read_run_manifest(directory, kind)
    if not manifest["stages"].get(stage_name):
        raise DotsegError(f"{directory}: this run has no {stage_name} stage")
    if not is_stage_up_to_date(directory, manifest, stage_name):
        raise DotsegError(
            f"{directory}: its {stage_name} stage has not finished; repeat the train command to resume it"
        )
    return Stage(directory / stage_name)
