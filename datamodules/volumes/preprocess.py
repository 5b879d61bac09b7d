"""Intensity normalisation and resampling of scans, shared by training and inference."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.plan import Plan, Triple

_BACKGROUND_RANGE_FRACTION = 0.08  # of an MRI's range, below which a voxel is air or padding


def preprocess_scan(sequences: Sequence[np.ndarray], ras_geometry: Geometry, plan: Plan) -> np.ndarray:
    """Clip, resample and normalise intensities in RAS order, and return (sequences, X, Y, Z) float16.

    A CT window applies to the first sequence only. The others are standardised as MRI.
    """
    first, *others = sequences
    mri_plan = plan.model_copy(update={"window_hu": None})
    images = [_preprocess_sequence(first, ras_geometry, plan)]
    images += [_preprocess_sequence(voxels, ras_geometry, mri_plan) for voxels in others]
    return np.stack(images)


def _preprocess_sequence(intensities: np.ndarray, ras_geometry: Geometry, plan: Plan) -> np.ndarray:
    sample = intensities.ravel("K")[:: 1 + intensities.size // 10**6] if not plan.window_hu else np.zeros(1)
    if plan.ignores_background and sample.any():
        sample = sample[sample != 0]
    low, high = plan.window_hu or np.percentile(sample, [0.1, 99.9])
    # Work in (z, y, x), the usual memory order of a file. Transposing a whole scan is slower than resampling it.
    image = torch.from_numpy(np.clip(intensities.T, np.float32(low), np.float32(high), order="C"))
    shape = plan.to_voxel_shape(plan.compute_cell_shape(ras_geometry))[::-1]
    if plan.network == "paper":
        image = (functional.adaptive_avg_pool3d(image[None], shape)[0] - low) / (high - low)
        return image.permute(2, 1, 0).half().contiguous().numpy()
    image = _resize_volume(image, shape)
    if plan.window_hu:
        centre = (low + high) / 2
        scale = (high - low) / 4
    elif plan.ignores_background:
        tissue = sample[sample >= low + _BACKGROUND_RANGE_FRACTION * (high - low)].clip(max=high)
        centre = float(tissue.mean())
        scale = float(tissue.std())
    else:
        centre = float(image.mean())
        scale = float(image.std())
    return ((image - centre) / (scale or 1)).permute(2, 1, 0).half().contiguous().numpy()


def _resize_volume(image: Tensor, shape: Triple) -> Tensor:
    """Resize linearly in two passes, since torch has antialiasing for two dimensions only."""

    def resize_planes(planes: Tensor, size: tuple[int, int]) -> Tensor:
        if planes.shape[1:] == size:
            return planes
        return functional.interpolate(planes[None], size, mode="bilinear", antialias=True)[0]

    image = resize_planes(image, shape[1:])
    return resize_planes(image.permute(2, 0, 1), shape[:2]).permute(1, 2, 0)


def max_pool_target(target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Max-pool target codes to `shape`, as the paper does. A hit outranks a miss, which outranks `UNKNOWN`."""
    pooled = functional.adaptive_max_pool3d(torch.from_numpy(target.astype(np.float32, order="C"))[None], shape)
    return pooled[0].byte().numpy()
