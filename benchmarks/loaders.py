"""The throughput of one data loader process for each model, at the sizes that a GPU trains on."""

import time
from typing import Any

import cv2
import torch

from benchmarks.models import MODELS, intercept_training, write_data
from benchmarks.workspace import Workspace
from dotseg.launch.experiments.tables import ResultTable
from dotseg.lightning_modules.nuclei.settings import DenseSettings
from dotseg.lightning_modules.volumes.settings import DefaultNetworkSettings

_MIN_DURATION_S = 2


def time_loaders(workspace: Workspace) -> list[ResultTable]:
    """Start each model's real training pipeline, and time its datamodule instead of fitting."""
    data_directory = workspace.create_empty_directory("generated")
    write_data(data_directory)
    gpu_settings = {
        "dense": DenseSettings().resolve_for_device("cuda").model_dump(include={"crop_px", "batch_size"}),
        "default": {"patch_voxels": DefaultNetworkSettings().resolve_for_device("cuda").patch_voxels},
    }
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    model_names = [name for name in MODELS if "swin" not in name]  # the Swin configs share ResNet-50's loader
    rows = []
    for name in model_names:
        _, datamodule = intercept_training(name, data_directory, gpu_settings)
        rows.append([name, str(datamodule.batch_size), f"{_measure_batches_per_second(datamodule):.1f}"])
    return [ResultTable("loaders", "Data loaders", ["model", "batch size", "batches per second, per worker"], rows)]


def _measure_batches_per_second(datamodule: Any) -> float:
    samples = datamodule.samples
    batch_size = datamodule.batch_size
    samples[0]  # warm-up
    batch_count = 0
    start_time = time.perf_counter()
    while (seconds := time.perf_counter() - start_time) < _MIN_DURATION_S:
        first_index = batch_count * batch_size
        samples.collate_samples([samples[first_index + offset] for offset in range(batch_size)])
        batch_count += 1
    return batch_count / seconds
