"""Writing a run directory: the resolved config, the manifest, and one subdirectory per stage."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import yaml

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import CONFIG_FILE, MANIFEST_FILE, REPORT_FILE
from dotseg.core.files import write_json, write_text
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.launch.config.base import R, RunConfig, assign_tracking_group, load_config, merge_config
from dotseg.launch.report.page import remove_report
from dotseg.launch.report.provenance import get_versions
from dotseg.launch.report.run import write_run_report
from dotseg.launch.report.tracking import open_wandb_session
from dotseg.launch.runs.locks import lock_directory
from dotseg.launch.runs.manifest import FORMAT_VERSION, read_run_manifest
from dotseg.launch.runs.stage import Stage, archive_path
from dotseg.launch.runs.stored_model import copy_run_metadata_to_model
from dotseg.launch.train.user_files import run_stage

log = logging.getLogger("dotseg")
_TEST_STAGE = "test"
_baseline_directory: ContextVar[Path | None] = ContextVar("baseline_directory", default=None)


def check_run_directory(directory: Path, kind: str) -> None:
    """Check that `directory` is absent, empty, or a run of this `kind`.

    Raises:
        DotsegError: If it is a file, a run of another kind, or contains other non-hidden files.
    """
    if (directory / MANIFEST_FILE).exists():
        read_run_manifest(directory, kind)
    elif directory.is_file() or any(directory.glob("[!.]*")):
        raise DotsegError(f"{directory}: holds other files and is not a run directory; choose a new --out")


@contextmanager
def open_run_for_writing(
    directory: Path, kind: str, config: R, fingerprints: Mapping[str, str | None], editable_settings: Sequence[str] = ()
) -> Iterator[R]:
    """Lock a run directory to start or resume a run, and write its report when the block succeeds.

    Stages with other fingerprints move to `replaced/`, and archived stages with these fingerprints are restored.

    Args:
        fingerprints: By stage name; None for a stage that this run does not have.
        editable_settings: The settings that prediction reads from the run's config.yaml, where a user may edit them.

    Yields:
        `config` with a tracking group.
    """
    check_run_directory(directory, kind)
    manifest_path = directory / MANIFEST_FILE
    config_path = directory / CONFIG_FILE
    with lock_directory(directory):
        manifest = read_run_manifest(directory, kind) if manifest_path.exists() else {}
        user_edits = _read_user_edits(config_path, manifest, config, editable_settings)
        stored_config = merge_config(config, user_edits)
        stages_changed = manifest.get("stages") != fingerprints
        if stages_changed:
            manifest = _replace_planned_stages(directory, kind, manifest, fingerprints)
        for name, fingerprint in fingerprints.items():
            Stage(directory / name).activate_fingerprint(fingerprint)
            _copy_baseline_stage(directory / name, fingerprint)
        _write_config(config_path, stored_config, stages_changed, manifest.get("config_digest"))
        given_values = {key: getattr(config, key) for key in editable_settings}
        write_json(manifest_path, manifest | {"given": given_values, "config_digest": compute_file_digest(config_path)})
        with open_wandb_session():
            yield assign_tracking_group(config, kind, compute_fingerprint(fingerprints))
        write_run_report(directory)


@contextmanager
def reuse_stages_of(baseline_directory: Path | None) -> Iterator[None]:
    """Let a run that is opened in the block copy the baseline run's finished stages that have its fingerprints."""
    token = _baseline_directory.set(baseline_directory)
    try:
        yield
    finally:
        _baseline_directory.reset(token)


def _copy_baseline_stage(stage_directory: Path, expected_fingerprint: str | None) -> None:
    baseline_directory = _baseline_directory.get()
    if baseline_directory is None or stage_directory.exists():
        return
    source = Stage(baseline_directory / stage_directory.name)
    if source.is_finished and source.record["fingerprint"] == expected_fingerprint:
        partial_directory = stage_directory.with_name(f".{stage_directory.name}.partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        shutil.copytree(source.directory, partial_directory, ignore=shutil.ignore_patterns("wandb", "replaced"))
        partial_directory.rename(stage_directory)
        log.info("%s is copied from %s", stage_directory, source.directory)


def _replace_planned_stages(
    directory: Path, kind: str, previous_manifest: dict[str, Any], fingerprints: Mapping[str, str | None]
) -> dict[str, Any]:
    """Write and return a manifest with `fingerprints`, and retire the previous plan's report and test scores."""
    if previous_manifest:
        copy_run_metadata_to_model(directory)
    manifest = previous_manifest | {"format": FORMAT_VERSION, "kind": kind, "versions": get_versions()}
    manifest["stages"] = fingerprints
    write_json(directory / MANIFEST_FILE, manifest)
    remove_report(directory / REPORT_FILE)
    Stage(directory / _TEST_STAGE).activate_fingerprint(None)
    return manifest


def _read_user_edits(
    config_path: Path, manifest: dict[str, Any], config: RunConfig, editable_settings: Sequence[str]
) -> dict[str, Any]:
    """Return the editable settings that a user changed in `config_path`, except those that `config` changes too."""
    if not (editable_settings and config_path.exists()):
        return {}
    stored_config = load_config(type(config), config_path)
    default_config = type(config)()
    edits = {}
    for key in editable_settings:
        previously_given = manifest.get("given", {}).get(key, getattr(default_config, key))
        is_edited = getattr(stored_config, key) != previously_given
        if is_edited and getattr(config, key) == previously_given:
            edits[key] = getattr(stored_config, key)
            log.info("%s stays at %s, as you set it in %s", key, edits[key], config_path)
    return edits


def _write_config(path: Path, config: RunConfig, stages_changed: bool, recorded_digest: str | None) -> None:
    """Write config.yaml, after archiving one that a user edited or that describes the previous stages."""
    text = yaml.safe_dump(config.dump_reusable_settings(), sort_keys=False)
    if path.exists() and path.read_bytes() != text.encode():
        is_edited = compute_file_digest(path) != recorded_digest
        if stages_changed or is_edited:
            archive_path(path)
    write_text(path, text)


def run_test_stage(
    directory: Path, expected_fingerprint: str, compute_scores: Callable[[Stage], dict[str, Any]]
) -> dict[str, Any]:
    """Return a finished run's test scores, computing them unless they are stored, and update its report."""
    with lock_directory(directory):
        scores = run_stage(Stage(directory / _TEST_STAGE), expected_fingerprint, compute_scores)
        write_run_report(directory)
    return scores
