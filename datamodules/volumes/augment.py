"""Random spatial and intensity augmentation of patches. None mirrors, which would exchange left and right organs."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from dotseg.datamodules.volumes.placement import KNOTS_PER_AXIS, PatchTransform, interpolate_knots

_FOREGROUND_PATCH_FRACTION = 0.8  # of the default network's patches, which are centred near a hit
_FULL_STRENGTH_MAX_SCANS = 30
_KNOT_GRID_SHAPE = (KNOTS_PER_AXIS,) * 3


@dataclass(frozen=True)
class PatchGeometry:
    """The (3,) shapes of a preprocessed image and of a patch, both in that image's voxels, and its (3,) spacing."""

    image_shape: np.ndarray
    patch_shape: np.ndarray
    voxel_mm: np.ndarray

    def make_transform(
        self, linear_mm: np.ndarray, centre: np.ndarray, displacement: np.ndarray | None = None
    ) -> PatchTransform:
        """Return the transform of a patch.

        Args:
            linear_mm: (3, 3) rotation, zoom and shear in physical space.
            centre: (3,) position of the patch's centre, in voxels.
            displacement: (K, K, K, 3) elastic deformation at the knots, in patch coordinates.
        """
        half_patch_mm = self.voxel_mm * self.patch_shape / 2
        extent_mm = self.voxel_mm * self.image_shape
        matrix = linear_mm * half_patch_mm / extent_mm[:, None]
        normalised_centre = centre / self.image_shape
        if displacement is None:
            return PatchTransform(matrix, normalised_centre)
        return PatchTransform(matrix, normalised_centre, displacement)


def compute_augmentation_strength(scan_count: int) -> float:
    """Return a strength from 0.5 to 1. A large set has enough variety, and strong augmentation only blurs it."""
    return float(np.clip(np.sqrt(_FULL_STRENGTH_MAX_SCANS / scan_count), 0.5, 1))


def sample_paper_transform(patch_geometry: PatchGeometry, rng: np.random.Generator) -> PatchTransform:
    """Sample a slab at a random offset, rotated by up to 30 degrees about the z axis."""
    max_start = patch_geometry.image_shape - patch_geometry.patch_shape
    start = np.where(max_start > 0, rng.integers(0, max_start.clip(0) + 1), max_start // 2)
    rotation = Rotation.from_euler("z", rng.uniform(-30, 30), degrees=True).as_matrix()
    return patch_geometry.make_transform(rotation, start + patch_geometry.patch_shape / 2)


def sample_default_transform(
    patch_geometry: PatchGeometry, anchors: list[np.ndarray], strength: float, rng: np.random.Generator
) -> PatchTransform:
    """Sample a patch position with a rotation, zoom, shear and elastic deformation.

    Args:
        anchors: For each class, the (N, 3) normalised coordinates of hits, near which patches are oversampled.
        strength: The result of `compute_augmentation_strength`.
    """
    image_shape = patch_geometry.image_shape
    patch_shape = patch_geometry.patch_shape
    centre = rng.uniform(0, image_shape)
    if anchors and rng.random() < _FOREGROUND_PATCH_FRACTION:
        anchor = rng.choice(anchors[rng.integers(len(anchors))])
        centre = anchor * image_shape + rng.uniform(-0.3, 0.3, 3) * patch_shape
    margin = np.minimum(patch_shape, image_shape) / 2
    centre = centre.clip(margin, image_shape - margin) + rng.uniform(-0.1, 0.1, 3) * patch_shape
    # Interpolation blurs, and inference sees sharp scans, so some patches are only shifted by whole voxels.
    if rng.random() > min(strength, 0.9):
        return patch_geometry.make_transform(np.eye(3), (centre - patch_shape / 2).round() + patch_shape / 2)
    rotation = Rotation.from_rotvec(rng.normal(0, 13 * strength, 3), degrees=True).as_matrix()
    zoom = np.diag(np.exp(rng.normal(0, 0.12 * strength) + rng.normal(0, 0.1 * strength, 3)))
    shear = rng.normal(0, 0.08 * strength, (3, 3)) * (1 - np.eye(3))
    displacement = rng.normal(0, 0.07 * strength, (*_KNOT_GRID_SHAPE, 3))
    return patch_geometry.make_transform(rotation @ (zoom + shear), centre, displacement)


def augment_intensities(patch: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Apply a sinusoidal tone curve, a bias field, gain, offset and noise to (sequences, X, Y, Z), in place."""
    for voxels in patch:
        tone_curve = (voxels * rng.uniform(0.8, 2.5)).add_(rng.uniform(0, 2 * np.pi)).sin_()
        bias_knots = rng.normal(0, 0.1 * strength, (*_KNOT_GRID_SHAPE, 1))
        bias_field = interpolate_knots(bias_knots, voxels.shape)[..., 0]
        noise = torch.randn(voxels.shape, generator=torch.Generator().manual_seed(int(rng.integers(2**32))))
        voxels.add_(tone_curve, alpha=rng.normal(0, 0.18 * strength)).add_(bias_field)
        voxels.mul_(rng.uniform(0.8, 1.2)).add_(rng.normal(0, 0.1)).add_(noise, alpha=rng.uniform(0, 0.14))
    return patch
