"""Locating a model's files, given a run directory, a stage, a model file, a checkpoint or the starter."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import (
    CLASSIFIER_STAGE,
    CONFIG_FILE,
    DENSE_FILE,
    MANIFEST_FILE,
    MMDET_FILE,
    PLAN_FILE,
    REPORT_FILE,
    VALIDATION_STAGE,
)
from dotseg.core.files import write_json, write_with_backup
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.runs.manifest import is_stage_up_to_date, read_run_manifest, require_finished_stage
from dotseg.launch.runs.migrations import find_v1_archived_metadata
from dotseg.launch.runs.model_file import get_extracted_directory
from dotseg.launch.runs.portable import check_onnx_graphs, check_portable_model
from dotseg.launch.runs.stage import Stage, list_archived_versions

log = logging.getLogger("dotseg")
STARTER_PATH = Path(__file__).with_name("starter.dotseg")
_MODEL_STAGES = {"nuclei": (CLASSIFIER_STAGE, "detector"), "volume": ("model",)}  # in order of precedence
_VALIDATION_FILE = f"{VALIDATION_STAGE}.json"


@dataclass(frozen=True)
class ModelStage:
    """The stage that contains a model's weights, with the config and validation result that belong to it.

    Attributes:
        config_path: None selects the default config.
        validation_result: Empty if the model was not validated.
    """

    stage: Stage
    config_path: Path | None
    validation_result: dict[str, Any]

    @property
    def result(self) -> dict[str, Any]:
        """A copy of the stage's result, as stored."""
        return dict(self.stage.record["result"])


def detect_model_kind(path: Path) -> str:
    """Return "nuclei" or "volume" for any path that `open_model` accepts."""
    if model_file := _resolve_model_file(path):
        return detect_model_kind(get_extracted_directory(model_file))
    if _is_stage_directory(path):
        return "volume" if (path / PLAN_FILE).exists() else "nuclei"
    return str(read_run_manifest(path)["kind"])


def open_model(path: Path, kind: str) -> ModelStage:
    """Locate the model that `path` refers to, and check that it is safe to load.

    Args:
        path: A run directory, one of its model stages, a model file, a Lightning checkpoint, or `starter`.
        kind: The expected kind: "nuclei" or "volume".

    Raises:
        DotsegError: If there is no finished model of this kind, or loading it could run code or read other files.
    """
    if model_file := _resolve_model_file(path):
        directory = get_extracted_directory(model_file)
        check_portable_model(directory, path)
        model = _open_stage_model(Stage(directory), kind, path)
    elif _is_stage_directory(path):
        model = _open_stage_model(Stage(path), kind, path)
    else:
        model = _open_run_model(path, kind)
    check_onnx_graphs(model.stage.directory, path)
    return model


def copy_run_metadata_to_model(run_directory: Path) -> None:
    """Copy the run's config, validation result and report into its model stage, so that it can be archived alone."""
    model = _find_current_model(run_directory, read_run_manifest(run_directory))
    if model is None:
        return
    with write_with_backup(model.stage.directory / _VALIDATION_FILE) as temporary_path:
        write_json(temporary_path, model.validation_result)
    for name in (REPORT_FILE, CONFIG_FILE):
        if (run_directory / name).exists():
            with write_with_backup(model.stage.directory / name) as temporary_path:
                temporary_path.write_bytes((run_directory / name).read_bytes())


def _resolve_model_file(path: Path) -> Path | None:
    if path == Path("starter") and not (path / MANIFEST_FILE).exists():
        return STARTER_PATH
    return path if path.is_file() else None


def _is_stage_directory(path: Path) -> bool:
    return not (path / MANIFEST_FILE).exists() and bool(Stage(path).record)


def _open_run_model(run_directory: Path, kind: str) -> ModelStage:
    """Open the run's current model or, while that is unfinished, its most recent finished one."""
    manifest = read_run_manifest(run_directory, kind)
    if model := _find_current_model(run_directory, manifest):
        return model
    candidates = []
    for stage_directory in (run_directory / name for name in _MODEL_STAGES[kind]):
        candidates += [stage_directory] if (stage_directory / CONFIG_FILE).exists() else []
        candidates += list_archived_versions(stage_directory).values()
    for stage in map(Stage, candidates):
        if stage.is_finished:
            log.warning("%s: its latest training has no finished model, so %s predicts", run_directory, stage.directory)
            return _open_stage_model(stage, kind, stage.directory)
    require_finished_stage(run_directory, kind, _get_model_stage_name(manifest))
    raise DotsegError(
        f"{run_directory}: its {VALIDATION_STAGE} stage has not finished; repeat the train command to resume it"
    )


def _get_model_stage_name(manifest: dict[str, Any]) -> str:
    names = _MODEL_STAGES[manifest["kind"]]
    return next(filter(manifest["stages"].get, names), names[-1])


def _find_current_model(run_directory: Path, manifest: dict[str, Any]) -> ModelStage | None:
    stage_name = _get_model_stage_name(manifest)
    if not is_stage_up_to_date(run_directory, manifest, stage_name):
        return None
    validation_result = {}
    if manifest["stages"].get(VALIDATION_STAGE):
        if not is_stage_up_to_date(run_directory, manifest, VALIDATION_STAGE):
            return None
        validation_result = Stage(run_directory / VALIDATION_STAGE).record["result"]
    return ModelStage(Stage(run_directory / stage_name), run_directory / CONFIG_FILE, validation_result)


def _open_stage_model(stage: Stage, kind: str, source: Path) -> ModelStage:
    """Open a model stage without its run. `source` identifies it in error messages."""
    directory = stage.directory
    has_architecture = any((directory / name).exists() for name in (PLAN_FILE, DENSE_FILE, MMDET_FILE))
    if not (stage.is_finished and has_architecture):
        raise DotsegError(
            f"{source}: holds no finished model; give a run directory, or its `detector` or `model` subdirectory"
        )
    actual_kind = detect_model_kind(directory)
    if actual_kind != kind:
        raise DotsegError(f"{source}: is a {actual_kind} model, not a {kind} model")
    if (directory / CONFIG_FILE).exists():
        return ModelStage(stage, directory / CONFIG_FILE, read_yaml(directory / _VALIDATION_FILE))
    return ModelStage(stage, *find_v1_archived_metadata(stage))
