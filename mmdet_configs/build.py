"""Building a config's model, pipeline, optimiser and learning-rate curve."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from mmengine import ConfigDict
from mmengine.dataset import Compose
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, PARAM_SCHEDULERS
from mmengine.runner import load_checkpoint

from dotseg.mmdet_configs.custom_imports import import_custom_modules
from dotseg.mmdet_configs.loading import DetectorConfig, disable_pretrained_weights

_OPTIMISER_KEYS = ("optimizer", "constructor", "paramwise_cfg")  # precision and clipping are done elsewhere


def build_model(config: DetectorConfig, load_pretrained: bool = True) -> Any:
    """Build the config's model. Without `load_pretrained`, nothing is downloaded and the weights are random."""
    import_custom_modules(config)
    config = deepcopy(config)
    if not load_pretrained:
        disable_pretrained_weights(config)
    MMLogger.get_current_instance().setLevel("ERROR")  # it would print two lines per weight
    model = MODELS.build(ConfigDict(config["model"], _scope_="mmdet"))
    model.init_weights()
    if config.get("load_from"):
        load_checkpoint(model, config["load_from"], map_location="cpu")  # heads of another size stay as they are
    has_sync_batch_norm = any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())
    return revert_sync_batchnorm(model) if has_sync_batch_norm else model  # each rank keeps its own statistics


def build_pipeline(steps: list[dict[str, Any]]) -> Callable[[dict[str, Any]], Any]:
    """Compose transform configs into one function of a sample."""
    return Compose(steps)


def build_optimizer(model: torch.nn.Module, config: DetectorConfig) -> torch.optim.Optimizer:
    """Build the optimiser, and merge mmengine's per-parameter groups so that one fused kernel updates each kind."""
    spec = {key: value for key, value in deepcopy(config["optim_wrapper"]).items() if key in _OPTIMISER_KEYS}
    if spec["optimizer"]["type"] in ("Adam", "AdamW", "SGD"):
        spec["optimizer"].setdefault("fused", True)
    optimizer = build_optim_wrapper(model, spec).optimizer
    merged_groups: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key != "params"}
        merged_groups.setdefault(repr(sorted(options.items())), options | {"params": []})["params"] += group["params"]
    optimizer.param_groups = list(merged_groups.values())
    return optimizer


def count_schedule_steps(config: DetectorConfig) -> int:
    """Return the number of optimiser steps in the config's training loop."""
    loop = config["train_cfg"]
    return int(loop.get("max_iters") or loop["max_epochs"] * _get_steps_per_epoch(config))


def _get_steps_per_epoch(config: DetectorConfig) -> int:
    return int(config["dotseg"].get("epoch_steps", 1))


def compute_lr_curve(config: DetectorConfig) -> np.ndarray:
    """Return the multiplier that the config's schedulers apply to the learning rate, for each step."""
    rate, epoch_steps = config["optim_wrapper"]["optimizer"]["lr"], _get_steps_per_epoch(config)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate)
    specs = config.get("param_scheduler") or []
    schedulers = []
    for spec in [specs] if isinstance(specs, dict) else specs:
        if "Momentum" not in spec["type"]:
            end = count_schedule_steps(config) // (epoch_steps if spec.get("by_epoch", True) else 1)
            default_arguments = {"optimizer": optimizer, "epoch_length": epoch_steps}
            schedulers.append(PARAM_SCHEDULERS.build({"end": end} | deepcopy(spec), default_args=default_arguments))
    factors = []
    optimizer.step()  # the schedulers warn when they step first
    for step in range(1, count_schedule_steps(config) + 1):
        factors.append(optimizer.param_groups[0]["lr"] / rate)
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % epoch_steps == 0:
                scheduler.step()
    return np.array(factors)
