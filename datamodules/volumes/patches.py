"""Augmented training patches, with dense targets or with grid points at their exact positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.plan import Plan
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import RandomSampleDataset
from dotseg.datamodules.volumes.augment import (
    PatchGeometry,
    augment_intensities,
    compute_augmentation_strength,
    sample_default_transform,
    sample_paper_transform,
)
from dotseg.datamodules.volumes.cases import BACKGROUND, FIRST_CLASS, UNKNOWN
from dotseg.datamodules.volumes.padding import compute_max_padding, pad_slice, sample_padding
from dotseg.datamodules.volumes.placement import PatchTransform


@dataclass(frozen=True)
class SamplingMetadata:
    """What patch sampling needs for a stored scan besides its arrays.

    Attributes:
        spacing_mm: (3,) voxel size of the preprocessed image.
        box: The part of the scan that the arrays span.
        anchors: For each class, the (N, 3) coordinates of some hits, from 0 to 1 over the scan's extent.
        slice_axis: The RAS axis along which the grid's sections are stacked.
        stride_uv: The distance between grid points along the other two axes, in the target's voxels.
        click_positions: (N, 3) coordinates of the user's corrections, as for `anchors`. The stored target lacks them,
            since they must not enter a validation score.
        click_codes: (N,) their target codes.
    """

    spacing_mm: np.ndarray
    box: Box
    anchors: list[np.ndarray]
    slice_axis: int = 2
    stride_uv: tuple[float, ...] = (1, 1)
    click_positions: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    click_codes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))


class PatchDataset(RandomSampleDataset):
    """An endless stream of augmented patches. `VolumeDataModule` documents the keys and shapes of a batch.

    Args:
        store: The preprocessed image and the target codes of each scan.
        sampling_metadata: The scans to sample from, by their index in `store`.
        supervision: "points", "filled", "fixed-padding", "random-padding" or "masks".
        filled_store: For "filled", the result of `compute_filled_target` for each scan.
    """

    def __init__(
        self,
        store: ArrayStore,
        sampling_metadata: Mapping[int, SamplingMetadata],
        plan: Plan,
        supervision: str,
        seed: int,
        filled_store: ArrayStore | None = None,
    ) -> None:
        super().__init__(seed)
        self.store = store
        self.sampling_metadata = sampling_metadata
        self.plan = plan
        self.supervision = supervision
        self.filled_store = filled_store
        self.has_points = supervision in ("points", "filled")

    def draw_sample(self, rng: np.random.Generator) -> dict[str, Tensor]:
        """Sample a scan uniformly, and then an augmented patch of it."""
        index = int(rng.choice(list(self.sampling_metadata)))
        image, target = self.store[index]
        metadata = self.sampling_metadata[index]
        shape = image.shape[1:]
        patch_shape = self.plan.to_voxel_shape(self.plan.patch)
        patch_geometry = PatchGeometry(np.array(shape), np.array(patch_shape), metadata.spacing_mm)
        strength = compute_augmentation_strength(len(self.sampling_metadata))
        is_paper_network = self.plan.network == "paper"
        if is_paper_network:
            transform = sample_paper_transform(patch_geometry, rng)
        else:
            transform = sample_default_transform(patch_geometry, metadata.anchors, strength, rng)
        box = transform.compute_bounding_box(shape)
        voxels = transform.resample_patch(image[:, *box], box, shape, patch_shape, "bilinear")
        if self.has_points:
            sample = self._make_point_target(target, metadata, transform)
        else:
            sample = self._make_dense_target(target, metadata, transform, rng)
        sample["target"] = sample["target"].short().sub_(BACKGROUND)
        if self.filled_store:
            sample |= self._make_filled_target(*self.filled_store[index], transform)
        sample["image"] = voxels if is_paper_network else augment_intensities(voxels, strength, rng)
        return sample

    def _make_point_target(
        self, target: np.ndarray, metadata: SamplingMetadata, transform: PatchTransform
    ) -> dict[str, Tensor]:
        """Transform the points as coordinates, since resampling them as an image would lose or duplicate them."""
        box = transform.compute_bounding_box(target.shape)
        crop = np.asarray(target[box])
        labelled_indices = np.unravel_index(np.flatnonzero(crop != UNKNOWN), crop.shape)
        voxels = np.column_stack(labelled_indices) + [span.start for span in box]
        click_voxels = metadata.click_positions * target.shape - 0.5
        is_superseded = (voxels[:, None] == click_voxels.round()).all(2).any(1)
        points = transform.to_patch_coordinates(np.concatenate([voxels[~is_superseded], click_voxels]), target.shape)
        codes = np.concatenate([crop[labelled_indices][~is_superseded], metadata.click_codes])
        is_inside = (points.abs() <= 1).all(1)
        return {"points": points[is_inside], "target": torch.tensor(codes)[is_inside]}

    def _make_filled_target(
        self, codes: np.ndarray, weights: np.ndarray, transform: PatchTransform
    ) -> dict[str, Tensor]:
        box = transform.compute_bounding_box(codes.shape)
        crop = np.stack([codes[box], weights[box]], dtype=np.float32)
        patch_codes, patch_weights = transform.resample_patch(crop, box, codes.shape, self.plan.patch, "nearest")
        return {"filled_target": patch_codes.short() - BACKGROUND, "filled_weight": patch_weights}

    def _make_dense_target(
        self, target: np.ndarray, metadata: SamplingMetadata, transform: PatchTransform, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        box = transform.compute_bounding_box(target.shape, margin=int(max(metadata.stride_uv)))
        crop = np.array(target[box])
        if self.supervision != "masks":
            pad_points(crop, metadata, rng if self.supervision == "random-padding" else None)
        return {"target": transform.resample_patch(crop[None], box, target.shape, self.plan.patch, "nearest")[0]}

    def collate_samples(self, samples: list[dict[str, Tensor]]) -> dict[str, Any]:
        """Stack samples into a batch. Point lists are padded with -1 to one length."""
        if not self.has_points:
            return dict(super().collate_samples(samples))
        return {
            key: pad_sequence([sample[key] for sample in samples], batch_first=True, padding_value=-1)
            for key in samples[0]
        }


def pad_points(target: np.ndarray, metadata: SamplingMetadata, rng: np.random.Generator | None) -> None:
    """Dilate the hits of (X, Y, Z) target codes to squares, in place.

    The rest of a slice becomes background, except where it is more than one stride from any labelled point.

    Args:
        rng: Samples a random padding for each slice. With None, the padding is fixed.
    """
    max_padding_uv = compute_max_padding(np.array(metadata.stride_uv))
    for plane in np.moveaxis(target, metadata.slice_axis, 0):
        is_labelled = pad_slice(plane, np.ceil(metadata.stride_uv).astype(int)) != UNKNOWN
        padded = pad_slice(plane, max_padding_uv if rng is None else sample_padding(max_padding_uv, rng))
        plane[:] = np.where(padded >= FIRST_CLASS, padded, np.where(is_labelled, BACKGROUND, UNKNOWN))
