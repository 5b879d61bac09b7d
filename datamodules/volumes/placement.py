"""The spatial transform from a patch to its scan: an affine map and an elastic deformation.

There are three coordinate systems. Patch coordinates run from -1 to 1. Normalised coordinates run from 0 to 1 over
the scan's extent, which its image and its target both cover at their different resolutions. Voxel coordinates are
indices into one of those two arrays.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dotseg.core.volumes.geometry import Box

KNOTS_PER_AXIS = 5  # K, the number of control points of the deformation along each side of a patch
_KNOT_POSITIONS = np.stack(np.meshgrid(*[np.linspace(-1, 1, KNOTS_PER_AXIS)] * 3, indexing="ij"), -1)  # (K, K, K, 3)
_INVERSION_ITERATIONS = 4


@dataclass(frozen=True)
class PatchTransform:
    """Maps patch coordinates x to the normalised coordinates `matrix @ (x + displacement(x)) + centre`.

    Attributes:
        matrix: (3, 3).
        centre: (3,).
        displacement: (K, K, K, 3) at the knots, and trilinear between them.
    """

    matrix: np.ndarray
    centre: np.ndarray
    displacement: np.ndarray = field(default_factory=lambda: np.zeros_like(_KNOT_POSITIONS))

    def _transform_knots(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the (K, K, K, 3) positions of the knots in an array of `shape`, whose voxel i spans [i, i + 1)."""
        return ((_KNOT_POSITIONS + self.displacement) @ self.matrix.T + self.centre) * shape

    def compute_bounding_box(self, shape: tuple[int, ...], margin: int = 1) -> Box:
        """Return the box of an array of `shape` that the patch samples, widened by `margin` voxels."""
        knots = self._transform_knots(shape).reshape(-1, 3)
        starts = (np.floor(knots.min(0)) - margin).clip(0, np.subtract(shape, 1)).astype(int)
        stops = (np.ceil(knots.max(0)) + margin).clip(starts + 1, shape).astype(int)
        return tuple(map(slice, starts, stops))

    def resample_patch(
        self, crop: np.ndarray, box: Box, shape: tuple[int, ...], patch_shape: tuple[int, ...], mode: str
    ) -> Tensor:
        """Return the (C, *patch_shape) float32 patch, which is 0 outside the scan.

        Args:
            crop: (C, X, Y, Z), the part `box` of an array whose spatial shape is `shape`.
            mode: "bilinear" or "nearest".
        """
        source = torch.from_numpy(np.array(crop)).float()
        knots = self._transform_knots(shape) - [span.start for span in box]
        start = knots[0, 0, 0].round().astype(int)
        is_integer_shift = np.allclose(knots, start + (_KNOT_POSITIONS + 1) / 2 * patch_shape, atol=1e-5)
        if is_integer_shift:
            margins = np.column_stack([-start, start + patch_shape - crop.shape[1:]])[::-1]
            return functional.pad(source, margins.ravel().tolist())  # a negative margin crops
        # grid_sample's coordinates run from -1 to 1 over the crop, in reverse axis order.
        grid = interpolate_knots((2 * knots / crop.shape[1:] - 1)[..., ::-1], patch_shape)
        return functional.grid_sample(source[None], grid[None], mode, align_corners=False)[0]

    def to_patch_coordinates(self, voxels: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        """Return the (N, 3) patch coordinates of the centres of (N, 3) voxels of an array of `shape`."""
        normalised = (voxels + 0.5) / shape
        deformed = torch.tensor((normalised - self.centre) @ np.linalg.inv(self.matrix).T, dtype=torch.float)
        displacement = torch.tensor(self.displacement, dtype=torch.float).permute(3, 0, 1, 2)[None]
        positions = deformed
        for _ in range(_INVERSION_ITERATIONS):  # fixed-point iteration of x + displacement(x) = deformed
            grid = positions.flip(-1)[None, None, None]
            offsets = functional.grid_sample(displacement, grid, padding_mode="border", align_corners=True)
            positions = deformed - offsets[0, :, 0, 0].T
        return positions


def interpolate_knots(values: np.ndarray, patch_shape: tuple[int, ...]) -> Tensor:
    """Interpolate (K, K, K, C) knot values to (*patch_shape, C). One axis at a time is faster than `interpolate`."""
    weights_x, weights_y, weights_z = map(_compute_knot_weights, patch_shape)
    interpolated = torch.tensor(values.copy(), dtype=torch.float)
    interpolated = torch.einsum("zk,ijkc->ijzc", weights_z, interpolated)
    interpolated = torch.einsum("yj,ijzc->iyzc", weights_y, interpolated)
    return (weights_x @ interpolated.flatten(1)).view(*patch_shape, -1)


def _compute_knot_weights(size: int) -> Tensor:
    """Return the (size, K) linear interpolation weights of each knot at each voxel."""
    positions = (torch.arange(size) + 0.5) / size * (KNOTS_PER_AXIS - 1)
    return (1 - (positions[:, None] - torch.arange(KNOTS_PER_AXIS)).abs()).clamp(min=0)
