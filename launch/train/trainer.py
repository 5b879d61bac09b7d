"""Training any model with Lightning, on all the devices that the config allows."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import safetensors.torch
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy

from dotseg.core.allocator import retain_freed_memory
from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.files import write_bytes, write_json
from dotseg.core.hardware import Hardware
from dotseg.datamodules.stream import StreamDataModule, count_batch_shards
from dotseg.inference.devices import describe_devices, get_device_type, get_loader_worker_count
from dotseg.launch.config.base import RunConfig
from dotseg.launch.distributed.group import get_rank_count, is_group_initialised
from dotseg.launch.distributed.ranks import get_nccl_group, run_on_all_ranks
from dotseg.launch.report.artifacts import CURVES_FILE
from dotseg.launch.report.tracking import Tracker
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.schedule import CHECK_EVERY_STEPS, UNLIMITED_STEPS, ScheduleCallback
from dotseg.lightning_modules.custom_loss import CustomLoss
from dotseg.lightning_modules.global_batch import BatchSharding
from dotseg.lightning_modules.scheduled import ScheduledModule

log = logging.getLogger("dotseg")
_LOW_STEP_WARNING_THRESHOLD = 50


def fit_module(
    build_module: Callable[[], ScheduledModule],
    data: StreamDataModule,
    *,
    steps: int,
    deadline: float | None,
    stage: Stage,
    config: RunConfig,
    tracker: Tracker,
    extend_to_deadline: bool = True,
    title: str | None = None,
    loss: str | None = None,
) -> dict[str, Any]:
    """Train from the stage's checkpoint, if it has one, and write the weights and curves to its directory.

    Args:
        build_module: Called on each rank, after seeding.
        steps: The planned number of optimiser steps.
        deadline: The `time.time` by which training must end.
        extend_to_deadline: Whether training continues past `steps` until `deadline`.
        title: The start of the progress message.
        loss: The import path of a user's loss, which becomes the module's `custom_loss`.

    Returns:
        The step counts, device, throughput and GPU memory, for the stage's result.
    """
    hardware = _limit_devices(config.hardware, data.batch_size)
    rank_count = get_rank_count(hardware)
    device_description = describe_devices(hardware, rank_count)
    checkpoint_path = stage.scratch_directory / "last.ckpt"
    resume_path = checkpoint_path if checkpoint_path.exists() else None
    max_steps = None if deadline and extend_to_deadline else steps
    title = title or f"Training the {stage.directory.name}"
    schedule = ScheduleCallback(f"{title} on {device_description}", max_steps, deadline, config, checkpoint_path)
    data.setup()  # before the other ranks start, so that all read one cache
    data.steps_per_epoch = UNLIMITED_STEPS // (data.batch_size * rank_count)  # the schedule ends the single epoch

    def build_seeded_module() -> ScheduledModule:
        torch.manual_seed(config.seed)
        module = build_module()
        if loss:
            module.custom_loss = CustomLoss(loss)  # type: ignore[assignment]
            module.supports_cuda_graphs = False
        return module

    def run_trainer(module: ScheduledModule, logger: Logger | bool = False) -> int:
        with _silence_lightning():
            trainer = _create_trainer(module, data, schedule, logger, hardware, stage.scratch_directory)
            data.workers = _choose_worker_count(hardware, trainer.num_devices)
            if _can_use_cuda_graphs(hardware, module):
                module.enable_cuda_graphs()
            with retain_freed_memory() if get_device_type(hardware) == "cpu" else nullcontext():
                trainer.fit(module, datamodule=data, ckpt_path=resume_path, weights_only=True)
        return trainer.global_step

    module = build_seeded_module()  # before the other ranks start, so that weights are downloaded once
    with run_on_all_ranks(lambda: run_trainer(build_seeded_module()), hardware):
        step_count = run_trainer(module, tracker.create_logger())
    _write_weights(module, stage.directory / WEIGHTS_FILE)
    write_json(stage.directory / CURVES_FILE, schedule.curves, indent=None)
    is_intermediate_model = stage.directory.parent.name == stage.scratch_directory.name
    if not is_intermediate_model:
        tracker.log_file(stage.directory / WEIGHTS_FILE, "model")
    if deadline and step_count < min(steps, _LOW_STEP_WARNING_THRESHOLD):
        log.warning("The time budget left only %d steps, too few to learn; raise --minutes", step_count)
    result = {"steps": step_count, "planned_steps": steps, "device": device_description} | schedule.throughput
    if get_device_type(hardware) == "cuda":
        result["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result


def _limit_devices(hardware: Hardware, batch_size: int) -> Hardware:
    """Start only as many ranks as can have equal shards of the batch. A launcher's ranks are running already."""
    rank_count = get_rank_count(hardware)
    if batch_size % rank_count == 0:
        return hardware
    if is_group_initialised():
        shard_count = count_batch_shards(batch_size, rank_count)
    else:
        shard_count = max(count for count in range(1, rank_count) if batch_size % count == 0)
    message = "A batch of %d is divided among %d of the %d devices; to use all, set batch_size to a multiple of %d"
    log.info(message, batch_size, shard_count, rank_count, rank_count)
    return hardware if is_group_initialised() else hardware.model_copy(update={"devices": shard_count})


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppress Lightning's advice to the authors of modules."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield


def _create_trainer(
    module: ScheduledModule,
    data: StreamDataModule,
    schedule: ScheduleCallback,
    logger: Logger | bool,
    hardware: Hardware,
    root_directory: Path,
) -> pl.Trainer:
    return pl.Trainer(
        **_build_device_options(hardware, module, data.batch_size),
        plugins=[_ExternalLaunchEnvironment(), _AtomicCheckpointIO()],
        max_epochs=-1,
        callbacks=[schedule],
        logger=logger,
        log_every_n_steps=CHECK_EVERY_STEPS,
        limit_val_batches=None if data.validation else 0,
        num_sanity_val_steps=0,
        enable_autolog_hparams=False,  # they contain class and file names
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        default_root_dir=root_directory,
    )


def _write_weights(module: ScheduledModule, path: Path) -> None:
    """Write copies of the tensors, since safetensors refuses the tied weights of some heads."""
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in module.state_dict().items()
    }
    write_bytes(path, safetensors.torch.save(weights))


def _build_device_options(hardware: Hardware, module: ScheduledModule, batch_size: int) -> dict[str, Any]:
    accelerator, ranks = get_device_type(hardware), get_rank_count(hardware)
    if ranks == 1:
        return {"accelerator": accelerator, "devices": 1}
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    sharding = BatchSharding(count_batch_shards(batch_size, ranks), get_nccl_group() if accelerator == "cuda" else None)
    strategy = _GlobalBatchStrategy(sharding, module.has_unused_parameters)
    return {"accelerator": accelerator, "devices": per_node, "num_nodes": ranks // per_node, "strategy": strategy}


def _can_use_cuda_graphs(hardware: Hardware, module: ScheduledModule) -> bool:
    """A graph computes its gradients outside DDP's hooks, so it serves one rank only."""
    has_one_gpu = get_device_type(hardware) == "cuda" and get_rank_count(hardware) == 1
    return has_one_gpu and hardware.cuda_graphs and module.supports_cuda_graphs


def _choose_worker_count(hardware: Hardware, local_device_count: int) -> int:
    if hardware.workers is not None:
        return hardware.workers
    # On a CPU, a loader process would take a core from the network.
    return get_loader_worker_count(local_device_count) if get_device_type(hardware) == "cuda" else 0


class _GlobalBatchStrategy(DDPStrategy):
    """DDP whose training steps have the gradient that one rank would compute on the whole batch."""

    def __init__(self, sharding: BatchSharding, find_unused_parameters: bool) -> None:
        super().__init__(
            process_group_backend="gloo", process_group=sharding.group, find_unused_parameters=find_unused_parameters
        )
        self.sharding = sharding

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.sharding.activate():
            return super().training_step(*args, **kwargs)


class _ExternalLaunchEnvironment(LightningEnvironment):
    """Prevents Lightning from launching the whole command again for each device."""

    @property
    def creates_processes_externally(self) -> bool:
        return True


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes atomically. Lightning copies from the temporary directory, so a kill can leave a partial file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        torch.save(checkpoint, buffer := io.BytesIO())
        write_bytes(Path(path), buffer.getbuffer())
