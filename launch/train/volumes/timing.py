"""Estimating the fixed costs of a volume run, so that `--minutes` holds or is refused before training starts."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.datamodules.volumes.cases import Case
from dotseg.launch.train.budget import TimeBudget

if TYPE_CHECKING:
    from dotseg.datamodules.volumes.module import VolumeDataModule

_TIMED_SCAN_COUNT = 3
_PREPARATION_TO_DECODING_RATIO = 3
_PROBE_SECONDS = 0.5  # long enough to span the time slices of a busy machine
_MIN_STEP_COUNT = 50
_STEP_TO_FORWARD_RATIO = 4
_FINE_WINDOW_FRACTION = 0.4  # of all fine windows, which a trained network runs


@dataclass(frozen=True)
class TimeEstimates:
    """Wall-clock seconds on this machine, under its present load.

    Attributes:
        scan_s: To validate one network on a typical scan.
        max_scan_s: The same for a poor network, whose coarse pass excludes nothing.
    """

    scan_s: float = 0.0
    max_scan_s: float = 0.0


def estimate_preparation_seconds(cases: Sequence[Case]) -> float:
    """Extrapolate the time to preprocess `cases` from decoding a few. The fastest is free of import times."""
    durations_s = [_measure_seconds(case.read_cropped_scan) for case in cases[:_TIMED_SCAN_COUNT]]
    return _PREPARATION_TO_DECODING_RATIO * min(durations_s) * len(cases)


def check_training_time(
    budget: TimeBudget, data: "VolumeDataModule", hardware: Hardware, preparation_s: float, model_count: int
) -> TimeEstimates:
    """Time the planned network, and return the estimates.

    Args:
        model_count: The number of models to validate, which is 2 for fine-tuning.

    Raises:
        DotsegError: If `budget` cannot cover the preparation, a few steps and one validation scan per model.
    """
    from dotseg.lightning_modules.volumes.windows import count_window_cells

    plan = data.plan
    window_s = _measure_window_seconds(data, hardware)
    grid_shape = np.median([plan.compute_cell_shape(scan.ras_geometry) for scan in data.scan_statistics], 0)
    cell_counts = count_window_cells(plan, grid_shape.astype(int).tolist())
    coarse_s, fine_s = (window_s * cell_count / math.prod(plan.patch) for cell_count in cell_counts)
    postprocessing_s = 2 * preparation_s / len(data.scan_statistics)
    estimates = TimeEstimates(
        scan_s=coarse_s + (_FINE_WINDOW_FRACTION if coarse_s else 1) * fine_s + postprocessing_s,
        max_scan_s=coarse_s + fine_s + 2 * postprocessing_s,
    )
    training_s = plan.networks * _MIN_STEP_COUNT * _STEP_TO_FORWARD_RATIO * data.batch_size * window_s
    required_s = preparation_s + training_s + model_count * estimates.max_scan_s
    budget.check_remaining_time(required_s, f"the shortest training, of {_MIN_STEP_COUNT} steps,")
    return estimates


def _measure_window_seconds(data: "VolumeDataModule", hardware: Hardware) -> float:
    """Return the time of one forward pass of an untrained network on one patch."""
    import torch

    from dotseg.inference.devices import get_device_type
    from dotseg.lightning_modules.volumes.networks import Segmenter

    plan = data.plan
    device_type = get_device_type(hardware)
    network = Segmenter(plan).to(device_type).eval()
    patches = torch.zeros(data.batch_size, plan.sequences, *plan.to_voxel_shape(plan.patch), device=device_type)
    durations_s: list[float] = []
    with torch.inference_mode():
        network(patches)  # the first call selects the kernels
        while sum(durations_s) < _PROBE_SECONDS:
            durations_s.append(_measure_seconds(lambda: network(patches).sum().item()))
    return float(np.mean(durations_s)) / data.batch_size


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time
