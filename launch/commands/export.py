"""`dotseg export`: a model file with what prediction and fine-tuning need, and nothing about the training data."""

import json
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import CONFIG_FILE, VOLUME_CALIBRATION_FILE
from dotseg.core.files import write_with_backup
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.launch.config.yaml_files import read_yaml
from dotseg.launch.runs.loading import open_volume_model
from dotseg.launch.runs.model_file import MEMBER_PATTERN, write_model_file
from dotseg.launch.runs.portable import build_portable_settings, check_portable_model
from dotseg.launch.runs.stored_model import ModelStage, detect_model_kind, open_model

# Allowlists, since the other keys of a stage's result or a config can hold file names.
_EXPORTED_RESULT_KEYS = (
    "um_per_px",
    "channel",
    "radius_px",
    "finds_its_scale",
    "usual",
    "calibration",
    "cross_validation",
)
_EXPORTED_VALIDATION_KEYS = ("calibration", "counts", "count_groups", "has_sparse_clicks")
_EXPORTED_CONFIG_KEYS = ("min_score", "um_per_px", "modality")
_VERBATIM_FILES = (
    *("weights.safetensors", "tracer.safetensors", "maps.onnx", "outlines.onnx"),
    *("history.json", "plan.json", "classifier.json"),
)


def export_model(model_path: Path, output_path: Path, overwrite: bool = False) -> None:
    """Export a model to a path that the user chose.

    Args:
        overwrite: Whether to replace an existing file, of which a copy is then kept.
    """
    if output_path.is_dir():
        raise DotsegError(f"{output_path}: is there already, as a directory; give --out a file name")
    if output_path.exists() and not overwrite:
        raise DotsegError(
            f"{output_path}: is there already; choose another --out, or pass --overwrite to move it to replaced/"
        )
    with write_with_backup(output_path) as temporary_path:
        write_exported_model(model_path, temporary_path)


def write_exported_model(model_path: Path, output_path: Path) -> None:
    """Export a model to a path that dotseg manages, replacing any file there."""
    kind = detect_model_kind(model_path)
    write_model_file(output_path, kind, collect_model_members(open_model(model_path, kind), kind, model_path))


def collect_model_members(stored_model: ModelStage, kind: str, source: Path) -> dict[str, bytes]:
    """Return the members of a model file by name. `source` is the path that `stored_model` was opened at."""
    directory = stored_model.stage.directory
    members = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if path.name in _VERBATIM_FILES and MEMBER_PATTERN.fullmatch(name):
            members[name] = path.read_bytes()
    config = read_yaml(stored_model.config_path) if stored_model.config_path else {}
    json_members = {
        "stage.json": {
            "fingerprint": compute_fingerprint(stored_model.stage.record),
            "result": _select_keys(stored_model.result, _EXPORTED_RESULT_KEYS),
        },
        "validation.json": _select_keys(stored_model.validation_result, _EXPORTED_VALIDATION_KEYS),
        CONFIG_FILE: _select_keys(config, _EXPORTED_CONFIG_KEYS),  # JSON is valid YAML
    }
    if kind == "nuclei":
        json_members |= build_portable_settings(directory, source)
    else:
        check_portable_model(directory, source)
        json_members[VOLUME_CALIBRATION_FILE] = open_volume_model(source).calibration.model_dump(mode="json")
    return members | {name: json.dumps(value).encode() for name, value in json_members.items()}


def _select_keys(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
