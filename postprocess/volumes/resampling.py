"""Linear resampling of small volumes, as matrix products."""

from collections.abc import Sequence

import numpy as np


def resample_volume(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resample (X, Y, Z) values to `shape` over the same extent, with anti-aliasing. The result is float32."""
    values = values.astype(np.float32)
    if values.shape == tuple(shape):
        return values
    for size in shape:
        step = len(values) / size
        positions = (np.arange(size) + 0.5) * step - 0.5
        weights = (1 - abs(np.arange(len(values))[:, None] - positions) / max(step, 1)).clip(0)  # (old, new)
        values = np.tensordot(values, (weights / weights.sum(0)).astype(np.float32), (0, 0))  # the axis moves last
    return values


def resample_indices(indices: np.ndarray, old_shape: Sequence[int], new_shape: Sequence[int]) -> np.ndarray:
    """Return the (..., 3) voxels of the resampled volume that hold the centres of the voxels `indices`."""
    return ((indices + 0.5) * np.divide(new_shape, old_shape)).astype(int)
