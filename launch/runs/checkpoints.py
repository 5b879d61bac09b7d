"""Converting a Lightning checkpoint from the user's Trainer into the members of a model file."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.file_names import CONFIG_FILE, DENSE_FILE, MMDET_FILE, PLAN_FILE, WEIGHTS_FILE
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.launch.runs.portable import make_dense_spec_portable, make_mmdet_config_portable


def is_torch_archive(archive: zipfile.ZipFile) -> bool:
    """Return whether `torch.save` wrote this zip file."""
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def convert_checkpoint(path: Path) -> dict[str, bytes]:
    """Return the members of an equivalent model file, by name. Only tensors and plain values are unpickled.

    A checkpoint has no calibration, validation result or int8 graphs, so the model has none either.

    Raises:
        DotsegError: If it is not a checkpoint of a dotseg detector or segmenter.
    """
    import safetensors.torch
    import torch

    with wrap_read_errors(path, "a Lightning checkpoint"):
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise DotsegError(
                f"{path}: contains Python objects, and loading those could run code; "
                "save it with `trainer.save_checkpoint(path, weights_only=True)`"
            ) from None
        documents = _build_json_members(checkpoint, path)
        # safetensors rejects tensors that share memory or are not contiguous.
        weights = {
            name: values.clone(memory_format=torch.contiguous_format)
            for name, values in checkpoint["state_dict"].items()
        }
    members = {name: json.dumps(document).encode() for name, document in documents.items()}
    return members | {WEIGHTS_FILE: safetensors.torch.save(weights)}


def _build_json_members(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Build the model's metadata from the constructor arguments, which identify the LightningModule."""
    arguments = checkpoint.get("hyper_parameters", {})
    result = dict(checkpoint.get("training_images", {}))
    if "plan" in arguments:
        architecture_file = PLAN_FILE
        architecture = arguments["plan"] | {"networks": 1}
    elif "scale" in arguments:
        spec = {key: arguments[key] for key in ("classes", "scale", "architecture", "context")}
        architecture_file = DENSE_FILE
        architecture = make_dense_spec_portable(spec | {"plan": arguments["settings"]}, path)
        result["radius_px"] = RADIUS_PX / arguments["scale"]
    elif "config" in arguments:
        architecture_file = MMDET_FILE
        architecture = make_mmdet_config_portable(arguments["config"], path)
        result["radius_px"] = None
    else:
        raise DotsegError(
            f"{path}: is not a checkpoint of DenseModule, MMDetModule, DefaultSegmenter or PaperSegmenter, "
            "the modules that predict without clicks"
        )
    return {
        architecture_file: architecture,
        "stage.json": {"fingerprint": compute_fingerprint(compute_file_digest(path)), "result": result},
        "validation.json": {},
        CONFIG_FILE: {},
    }
