"""The dense targets of Silvestri and Antiga: a square around each hit, within its slice."""

import numpy as np
from scipy import ndimage


def compute_max_padding(stride_uv: np.ndarray) -> np.ndarray:
    """Return the (2,) fixed padding p = (stride - 1) / 2, at which adjacent squares touch."""
    return ((np.asarray(stride_uv) - 1) // 2).clip(0).astype(int)


def pad_slice(points: np.ndarray, padding_uv: np.ndarray) -> np.ndarray:
    """Dilate each point of a (U, V) array to a square of side 2p + 1. An overlap takes the larger value."""
    return ndimage.maximum_filter(points, size=2 * padding_uv + 1, mode="constant")


def sample_padding(max_padding_uv: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the (2,) random padding uniformly from 0 to `max_padding_uv`, with one draw for both axes."""
    return (rng.random() * (max_padding_uv + 1)).astype(int)
