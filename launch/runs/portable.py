"""Which networks a model file may contain. Loading an untrusted file must run no code and read no other file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import CLASSIFIER_FILE, DENSE_FILE, MMDET_FILE, PLAN_FILE
from dotseg.lightning_modules.nuclei.onnx_checks import check_no_external_data

_TIMM_NAME_PATTERN = re.compile(r"\w[\w.-]*")
_IDENTIFIER_OPTIONS = ("mlp_layer", "act_layer", "norm_layer", "global_pool", "pos_embed", "weight_init")


def build_portable_settings(directory: Path, source: object) -> dict[str, Any]:
    """Return a stored detector's settings by file name, without paths or anything that only training needs.

    Args:
        source: Identifies the model in error messages.

    Raises:
        DotsegError: If the network is not allowed in a model file.
    """
    if (directory / CLASSIFIER_FILE).exists():
        _check_classifier(json.loads((directory / CLASSIFIER_FILE).read_bytes()), source)
    if (directory / DENSE_FILE).exists():
        return {DENSE_FILE: make_dense_spec_portable(json.loads((directory / DENSE_FILE).read_bytes()), source)}
    from dotseg.mmdet_configs.loading import read_config

    return {MMDET_FILE: make_mmdet_config_portable(read_config(directory / MMDET_FILE), source)}


def make_dense_spec_portable(spec: dict[str, Any], source: object) -> dict[str, Any]:
    """Return a serialised `DenseSpec` without the paths and options of its pretrained encoder."""
    encoder_name = (spec.get("architecture") or {}).get("name", spec["plan"]["encoder"])
    plan = spec["plan"] | {"encoder": encoder_name, "encoder_weights": None, "encoder_options": {}}
    portable = spec | {"plan": plan}
    _check_dense_spec(portable, source)
    return portable


def make_mmdet_config_portable(config: dict[str, Any], source: object) -> dict[str, Any]:
    """Return the part of an MMDetection config that prediction needs, encoded for JSON. `config` is modified."""
    from dotseg.mmdet_configs.loading import disable_pretrained_weights, encode_tuples
    from dotseg.mmdet_configs.pipelines import get_prediction_transforms

    disable_pretrained_weights(config)
    prediction_config = {
        "model": config["model"],
        "test_dataloader": {"dataset": {"pipeline": get_prediction_transforms(config)}},
        "optim_wrapper": {},
        "dotseg": {key: config["dotseg"][key] for key in ("classes", "crop_px") if key in config["dotseg"]},
    }
    portable: dict[str, Any] = encode_tuples(prediction_config)
    _check_mmdet_config(portable, source)
    return portable


def check_portable_model(directory: Path, source: object) -> None:
    """Raise a DotsegError that names `source` if building the network in `directory` could run arbitrary code."""
    checks = {
        DENSE_FILE: _check_dense_spec,
        MMDET_FILE: _check_mmdet_config,
        PLAN_FILE: _check_volume_plan,
        CLASSIFIER_FILE: _check_classifier,
    }
    for name, check in checks.items():
        if (directory / name).exists():
            with wrap_read_errors(source, "a model"):
                check(json.loads((directory / name).read_bytes()), source)


def check_onnx_graphs(directory: Path, source: object) -> None:
    """Raise a DotsegError that names `source` if an ONNX graph in `directory` refers to external data."""
    for path in directory.glob("*.onnx"):
        check_no_external_data(path.read_bytes(), source)


def _check_classifier(classifier: dict[str, Any], source: object) -> None:
    """Allow a model of timm's registry, or a repository that Transformers loads without its code."""
    name = classifier.get("encoder")
    if name and not all(map(_TIMM_NAME_PATTERN.fullmatch, name.split("/", 1))):
        raise _make_disallowed_value_error(source, name)


def _check_volume_plan(plan: dict[str, Any], source: object) -> None:
    if import_path := plan.get("architecture"):
        raise _make_disallowed_value_error(source, import_path)


def _check_dense_spec(spec: dict[str, Any], source: object) -> None:
    """timm downloads or reads whatever a name with a colon, or an option such as `checkpoint_path`, points to."""
    architecture = spec.get("architecture") or {"name": spec["plan"]["encoder"]}
    if not _TIMM_NAME_PATTERN.fullmatch(architecture["name"]):
        raise _make_disallowed_value_error(source, architecture["name"])
    for key, value in architecture.get("options", {}).items():
        is_allowed_identifier = key in _IDENTIFIER_OPTIONS and isinstance(value, str) and value.isidentifier()
        if not is_allowed_identifier and any(_iterate_strings(value)):
            raise _make_disallowed_value_error(source, key)


def _check_mmdet_config(config: dict[str, Any], source: object) -> None:
    """MMDetection imports and calls what a config names, so only the strings of the shipped configs are allowed."""
    from dotseg.lightning_modules.nuclei.settings import DETECTORS
    from dotseg.mmdet_configs.loading import adapt_config_to_data, load_detector_config

    allowed = {"()", "dotseg", "classes", "crop_px", "optim_wrapper"}
    for detector in DETECTORS[1:]:
        shipped_config = load_detector_config(detector)
        adapt_config_to_data(shipped_config, [], None, None, pretrained=False)
        allowed.update(_iterate_strings({key: shipped_config[key] for key in ("model", "test_dataloader")}))
    checked_config = config | {"dotseg": dict.fromkeys(config["dotseg"])}  # class names are arbitrary
    if disallowed := sorted(set(_iterate_strings(checked_config)) - allowed):
        raise _make_disallowed_value_error(source, disallowed[0])


def _iterate_strings(node: Any) -> Iterator[str]:
    """Yield every string key and value, at any depth."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict):
        yield from _iterate_strings([*node, *node.values()])
    elif isinstance(node, list | tuple):
        for child in node:
            yield from _iterate_strings(child)


def _make_disallowed_value_error(source: object, value: str) -> DotsegError:
    return DotsegError(
        f"{source}: its network is built with '{value}', which a model file may not hold, since that could run code; "
        "distribute such a model as its run directory"
    )
