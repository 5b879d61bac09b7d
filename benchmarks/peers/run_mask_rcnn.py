"""Timing one Mask R-CNN implementation on given weights: MMDetection's stock COCO config, or dotseg's module.

stock|dotseg DETECTOR PATCHES RESULT. Both use torchvision's NMS and RoIAlign in place of a compiled mmcv,
a GPU if there is one, and bfloat16 where the device has it, unless DOTSEG_PRECISION is float32.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from mmengine import Config
from mmengine.optim import build_optim_wrapper

from benchmarks.batches import pack_batch
from dotseg.core.allocator import retain_freed_memory
from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance, build_label_image
from dotseg.datamodules.nuclei.directory import match_images_with_labels
from dotseg.datamodules.nuclei.modules.mmdet import load_fitted_config
from dotseg.inference.devices import get_device_type
from dotseg.inference.weights import load_weights
from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule
from dotseg.lightning_modules.precision import has_fast_bfloat16, use_mixed_precision
from dotseg.mmdet_configs.batched.loss import compute_batched_losses
from dotseg.mmdet_configs.build import build_model
from dotseg.mmdet_configs.inference import TileDetector
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco

_PATCH_COUNT = 8
_DEVICE_TYPE = get_device_type(Hardware())
_BATCH_SIZE = 8 if _DEVICE_TYPE == "cuda" else 2
_REPEAT_COUNT = 30 if _DEVICE_TYPE == "cuda" else 1
_DOTSEG_CONFIG = load_fitted_config("mask-rcnn-r50", [DEFAULT_CLASS])
_DOTSEG_CONFIG["dotseg"]["batched_loss"] = True


class Implementation(NamedTuple):
    """A model, with the operations that are compared."""

    model: Any
    train_step: Callable[[Any], object]
    predict: Callable[[np.ndarray], Any]
    compute_losses: Callable[..., Any]


def load_stock_implementation(model_directory: Path) -> Implementation:
    """Build the stock model with dotseg's anchors and box limits, and a learning rate of 0."""
    dotseg_model = _DOTSEG_CONFIG["model"]
    config = Config.fromfile(str(files("mmdet") / ".mim/configs/mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"))
    anchors = dotseg_model["rpn_head"]["anchor_generator"]
    heads = ("bbox", "mask")
    changes = {
        "rpn_head.anchor_generator": anchors,
        "neck.num_outs": len(anchors["strides"]),
        "train_cfg.rpn_proposal": dotseg_model["train_cfg"]["rpn_proposal"],
        "test_cfg.rpn": dotseg_model["test_cfg"]["rpn"],
        "test_cfg.rcnn.max_per_img": dotseg_model["test_cfg"]["rcnn"]["max_per_img"],
        "backbone.init_cfg": None,
        "data_preprocessor.bgr_to_rgb": False,
        **{f"roi_head.{head}_head.num_classes": 1 for head in heads},
        **{f"roi_head.{head}_roi_extractor.roi_layer.use_torchvision": True for head in heads},
    }
    config.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    model = build_model(config.to_dict()).to(_DEVICE_TYPE)
    weights = safetensors.torch.load_file(model_directory / WEIGHTS_FILE)
    model.load_state_dict({key.removeprefix("model.").replace("encoder.", ""): value for key, value in weights.items()})
    optimiser = build_optim_wrapper(
        model, config.optim_wrapper | {"optimizer": config.optim_wrapper.optimizer | {"lr": 0}}
    )
    build_batch = TileDetector(model, _DOTSEG_CONFIG).build_batch
    predict = torch.no_grad()(lambda image: model.test_step(build_batch(image))[0].pred_instances)
    # MMDetection's mixed precision supports no CPU, so it gets dotseg's, with the channels-last layout.
    if has_fast_bfloat16(_DEVICE_TYPE):
        model.to(memory_format=torch.channels_last)
        use_mixed_precision(
            model.backbone, model.neck, model.rpn_head, model.roi_head.bbox_head, model.roi_head.mask_head
        )
    return Implementation(model, lambda batch: model.train_step(batch, optimiser), predict, partial(model, mode="loss"))


def load_dotseg_implementation(model_directory: Path) -> Implementation:
    """Load dotseg's module with a learning rate of 0, and a fused copy for prediction."""

    def load_module() -> Any:
        return load_weights(MMDetModule(_DOTSEG_CONFIG), model_directory, Hardware())

    module = load_module()
    optimiser = module.create_optimizer()
    for group in optimiser.param_groups:
        group["lr"] = 0.0  # so that both implementations keep the same weights, and so the same proposals

    def train_step(batch: Any) -> None:
        optimiser.zero_grad()
        module.training_step(module.transfer_batch_to_device(batch, module.device, 0)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), module.max_gradient_norm)
        optimiser.step()

    return Implementation(
        module.model, train_step, load_module().fuse_batch_norm().detect, partial(compute_batched_losses, module.model)
    )


def time_calls(function: Callable[[Any], Any], items: list[Any]) -> tuple[float, list[Any]]:
    """Return the mean seconds per item, after one warm-up call, and the results."""
    synchronize = torch.get_device_module(_DEVICE_TYPE).synchronize
    function(items[0])
    synchronize()
    start_time = time.perf_counter()
    results = list(map(function, items))
    synchronize()
    return (time.perf_counter() - start_time) / len(items), results


def convert_to_instances(prediction: Any) -> list[Instance]:
    """Convert MMDetection's `InstanceData`, without its empty masks."""
    pairs = zip(prediction.masks, prediction.scores, strict=True)
    instances = (Instance.from_mask(mask.cpu().numpy(), score=float(score)) for mask, score in pairs)
    return [instance for instance in instances if instance]


def main(name: str, model_directory: Path, patch_directory: Path, output_directory: Path) -> None:
    """Write the detections of one implementation to coco.json, and its timings and loss to result.json."""
    load_implementation = load_stock_implementation if name == "stock" else load_dotseg_implementation
    model, train_step, predict, compute_losses = load_implementation(model_directory)
    patches = match_images_with_labels(patch_directory / "images", patch_directory / "labels")
    selected_patches = patches[:: len(patches) // _PATCH_COUNT][:_PATCH_COUNT]
    examples = []
    for patch in selected_patches:
        image, nuclei = patch.read_with_nuclei()
        examples.append((image.copy(), build_label_image(nuclei, image.shape[:2]), np.zeros(len(nuclei), np.int64)))
    batches = [pack_batch(examples[start : start + _BATCH_SIZE]) for start in range(0, _PATCH_COUNT, _BATCH_SIZE)]

    model.eval()
    predict_seconds, detections = time_calls(predict, [image for image, _, _ in examples])
    if name == "stock":
        detections = list(map(convert_to_instances, detections))
    coco_images = (CocoImage(f"{index}.png", (256, 256), instances) for index, instances in enumerate(detections))
    write_coco(output_directory / "coco.json", coco_images)

    model.train()
    torch.manual_seed(0)
    with retain_freed_memory():  # as in dotseg's training; both implementations benefit
        step_seconds, _ = time_calls(train_step, batches * _REPEAT_COUNT)
    # The implementations sample differently, so the loss is computed on every candidate.
    model.rpn_head.sampler.num = model.roi_head.bbox_sampler.num = 10**6
    with torch.no_grad():
        loss, _ = model.parse_losses(compute_losses(**model.data_preprocessor(batches[0], True)))
    result = {"predict": predict_seconds, "step": step_seconds, "loss": float(loss)}
    (output_directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
