"""A run's effective settings for its report: with resolved defaults, and without unused settings or local paths."""

import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from dotseg.core.file_names import DENSE_FILE, MMDET_FILE

SettingValues = dict[str, Any]
_GENERAL_HEADING = "Settings"
_MODEL_FILE_SUFFIXES = (".py", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def collect_effective_settings(
    run_directory: Path, config: SettingValues, results: Mapping[str, SettingValues]
) -> dict[str, Mapping[str, object]]:
    """Return the formatted settings by heading.

    Args:
        config: The content of the run's `config.yaml`.
        results: The results of the finished stages, by stage name.
    """
    collect_settings = _collect_volume_settings if "model" in results else _collect_nuclei_settings
    groups = collect_settings(run_directory, config, results)
    general = {key: value for key, value in config.items() if not isinstance(value, dict) and key != "labeller"}
    groups[_GENERAL_HEADING] = general | groups[_GENERAL_HEADING]
    return {
        heading if heading == _GENERAL_HEADING else f"Settings of {_redact_paths(heading)}": {
            key: _format_setting_value(value) for key, value in values.items() if value not in (None, {}, [])
        }
        for heading, values in groups.items()
    }


def _collect_nuclei_settings(
    run_directory: Path, config: SettingValues, results: Mapping[str, SettingValues]
) -> dict[str, SettingValues]:
    general: SettingValues = {}
    groups = {_GENERAL_HEADING: general}
    if labeller_result := results.get("labeller"):
        labeller = config["labeller"]
        general["labeller"] = labeller
        resolved = {key: labeller_result[key] for key in ("steps", "rounds", "learning_rate") if key in labeller_result}
        groups[labeller] = config.get(labeller, {}) | resolved
        if labeller == "entropy":
            groups["instancing"] = config["instancing"]
    detector_result = results.get("detector") or results.get("classifier")
    if not detector_result:
        return groups

    if "classifier" in results:
        groups["classifier"] = config["classifier"] | {"encoder": results["classifier"]["classifier"].get("encoder")}
    general |= {key: detector_result.get(key) for key in ("started_from", "um_per_px", "channel")}
    general["min_score"] = results.get("validation", {}).get("min_score", config["min_score"])
    if general["min_score"] is None:
        general["min_score"] = detector_result.get("calibration", {}).get("min_score")
    if not detector_result.get("steps"):  # only classes were fitted
        return groups
    steps = {"steps": detector_result["steps"]}
    dense_path = run_directory / "detector" / DENSE_FILE
    if detector_result.get("comparison", {}).get("delivered") == "starting":  # the stored plan is that model's
        groups["dense"] = config["dense"] | steps
    elif dense_path.exists():
        groups["dense"] = _read_json_object(dense_path)["plan"] | steps
    else:
        mmdet = _read_json_object(run_directory / "detector" / MMDET_FILE)
        sizes = {"batch_size": mmdet["train_dataloader"]["batch_size"]}
        sizes["crop_px"] = mmdet.get("dotseg", {}).get("crop_px")  # release 0.1 did not store it
        groups["mask_rcnn"] = config["mask_rcnn"] | sizes | steps
    return groups


def _collect_volume_settings(
    run_directory: Path, config: SettingValues, results: Mapping[str, SettingValues]
) -> dict[str, SettingValues]:
    plan = _read_json_object(run_directory / "model" / "plan.json")
    result = results["model"]
    network = config["network"]
    general = {
        "supervision": result.get("supervision"),
        "modality": "CT" if plan["window_hu"] else "MRI",
    }
    configured = {key: value for key, value in config[network].items() if key != "patch_voxels"}
    planned = {key: plan.get(key) for key in ("width", "patch", "spacing_mm", "window_hu", "networks")}
    return {_GENERAL_HEADING: general, network: configured | planned | {"steps": result["steps"]}}


def _format_setting_value(value: Any) -> object:
    if isinstance(value, list):
        return ", ".join(f"{part:.4g}" if isinstance(part, float) else str(_redact_paths(part)) for part in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    value = _redact_paths(value)
    return json.dumps(value) if isinstance(value, dict) else value


def _redact_paths(value: Any) -> Any:
    """Remove directory names at any depth, since they can identify a patient. A model file keeps its name."""
    if isinstance(value, dict):
        return {key: _redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item) for item in value]
    if not isinstance(value, str) or value.startswith(("hf-hub:", "hf_hub:")):
        return value
    path = PureWindowsPath(value)  # which splits at both kinds of separator
    if value.startswith("local-dir:"):
        return "a local directory"
    if path.suffix in _MODEL_FILE_SUFFIXES:
        return path.name
    return "a local path" if len(path.parts) > 1 else value


def _read_json_object(path: Path) -> SettingValues:
    return dict(json.loads(path.read_bytes()))
