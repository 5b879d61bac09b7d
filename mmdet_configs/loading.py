"""Loading a built-in or user MMDetection config, and adapting it to a nuclei data set."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import write_json
from dotseg.mmdet_configs import adapter
from dotseg.mmdet_configs.custom_imports import import_custom_modules
from dotseg.mmdet_configs.pipelines import find_crop_transform, get_innermost_dataset

# The config as a plain dict. What dotseg adds is under the key "dotseg".
DetectorConfig = dict[str, Any]
_DEFAULT_CROP_PX = 256
_MMDET_MAX_DETECTIONS, _DOTSEG_MAX_DETECTIONS = 100, 1000  # of detections per image; a crop can hold 400 nuclei


def load_detector_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> DetectorConfig:
    """Load a config with its bases resolved.

    Args:
        source: A built-in name, such as `mask-rcnn-r50`, or the path of a .py file.
        overrides: Values by dotted key.
    """
    builtin_path = adapter.BUILTIN_CONFIG_DIRECTORY / f"{str(source).replace('-', '_')}.py"
    path = Path(source) if str(source).endswith(".py") else builtin_path
    if not path.is_file():
        raise DotsegError(f"{source}: no such MMDetection config")
    with wrap_read_errors(path, "an MMDetection config"):
        config = Config.fromfile(path, import_custom_modules=False).to_dict()
        if missing := [
            key for key in ("model", "optim_wrapper", "train_cfg", "train_dataloader") if not config.get(key)
        ]:
            raise ValueError(f"it has no {missing[0]}")
        config["dotseg"] = {
            "code_folders": [] if path == builtin_path else [str(path.resolve().parent), str(Path.cwd())]
        }
        _increase_max_detections(config["model"])
        apply_overrides(config, overrides or {})
        import_custom_modules(config)
    return config


def _increase_max_detections(model: dict[str, Any]) -> None:
    """Raise the caps that apply after NMS. A query-based model has no further detections to return."""
    for part in _iterate_nested_dicts(model.get("test_cfg")):
        if part.get("max_per_img") == _MMDET_MAX_DETECTIONS and part.keys() & {"nms", "nms_pre"}:
            part["max_per_img"] = _DOTSEG_MAX_DETECTIONS


def apply_overrides(config: DetectorConfig, overrides: Mapping[str, Any]) -> None:
    """Set dotted keys in place.

    Raises:
        DotsegError: If a new key resembles an existing one, since a misspelt key would be ignored silently.
    """
    for path, value in overrides.items():
        node: Any = config
        *parents, leaf = path.split(".")
        for key in parents:
            step = _resolve_key(node, key, path)
            if isinstance(node, dict) and node.get(step) is None:
                node[step] = {}
            elif isinstance(node[step], tuple):
                node[step] = list(node[step])
            node = node[step]
        step = _resolve_key(node, leaf, path)
        was_tuple = isinstance(node.get(step) if isinstance(node, dict) else node[step], tuple)
        node[step] = tuple(value) if was_tuple and isinstance(value, list) else value  # YAML has no tuples


def _resolve_key(node: Any, key: str, path: str) -> Any:
    if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
        return int(key)
    if not isinstance(node, dict):
        raise DotsegError(f"mask_rcnn.overrides: the config has no key {path}")
    if key not in node and (similar_keys := difflib.get_close_matches(key, map(str, node), cutoff=0.85)):
        raise DotsegError(
            f"mask_rcnn.overrides: the config has no key {path}; is '{key}' meant to be '{similar_keys[0]}'?"
        )
    return key


def adapt_config_to_data(
    config: DetectorConfig, classes: Sequence[str], crop_px: int | None, batch_size: int | None, pretrained: bool
) -> None:
    """Set the classes, crop size and batch size in place. A size of None keeps the config's value."""
    heads = {key: part for key, part in config["model"].items() if key != "backbone"}
    for part in _iterate_nested_dicts(heads):
        _set_class_count(part, len(classes))
    for part in _iterate_nested_dicts(config["model"]):
        if str(part.get("type")).endswith("RoIAlign"):
            part["use_torchvision"] = True  # which has gradients without a compiled mmcv
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if config.get(name):
            get_innermost_dataset(config[name])["metainfo"] = {"classes": tuple(classes)}
    if not pretrained:
        disable_pretrained_weights(config)
    config["train_dataloader"]["batch_size"] = batch_size or config["train_dataloader"].get("batch_size", 1)
    step = find_crop_transform(config) or {"crop_px": _DEFAULT_CROP_PX}
    step["crop_px"] = crop_px or step["crop_px"]
    config["dotseg"] |= {"classes": list(classes), "crop_px": step["crop_px"]}


def _set_class_count(head: dict[str, Any], class_count: int) -> None:
    counts = {"num_classes": class_count, "num_things_classes": class_count, "num_stuff_classes": 0}
    head.update({key: value for key, value in counts.items() if key in head})
    if isinstance(weights := head.get("class_weight"), list) and len(weights) != class_count + 1:
        head["class_weight"] = [weights[0]] * class_count + weights[-1:]  # the last is the background's


def disable_pretrained_weights(config: DetectorConfig) -> None:
    """Remove every reference to pretrained weights, in place."""
    config["load_from"] = None
    for part in _iterate_nested_dicts(config["model"]):
        if part.get("type") == "TimmBackbone" or part.get("pretrained"):
            part["pretrained"] = False if part.get("type") == "TimmBackbone" else None
        if "Pretrained" in str(part.get("init_cfg")):
            part["init_cfg"] = None


def _iterate_nested_dicts(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list | tuple):
        for inner in list(node.values() if isinstance(node, dict) else node):
            yield from _iterate_nested_dicts(inner)


def write_config(path: Path, config: DetectorConfig) -> None:
    """Store a config as JSON."""
    write_json(path, encode_tuples(config))


def read_config(path: Path) -> DetectorConfig:
    """Read a config that `write_config` stored. Its custom modules are in the directory `code` beside it."""
    with wrap_read_errors(path, "an MMDetection config"):
        config = json.loads(path.read_bytes(), object_hook=lambda part: tuple(part["()"]) if "()" in part else part)
        if "dotseg" not in config:  # the classes are then only in the data set's metadata
            config["dotseg"] = {"classes": config["train_dataloader"]["dataset"]["metainfo"]["classes"]}
        config["dotseg"]["code_folders"] = [str(path.resolve().with_name("code"))]
    return dict(config)


def encode_tuples(node: Any) -> Any:
    """Encode each tuple as `{"()": [...]}`, since MMDetection distinguishes tuples from lists and JSON does not."""
    if isinstance(node, dict):
        return {key: encode_tuples(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        items = [encode_tuples(item) for item in node]
        return {"()": items} if isinstance(node, tuple) else items
    return node
