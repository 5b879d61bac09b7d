"""Patch sampling, augmentation and preprocessing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import Correction, Grid
from dotseg.core.volumes.plan import build_paper_plan
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.volumes import patches
from dotseg.datamodules.volumes.augment import PatchGeometry, sample_default_transform, sample_paper_transform
from dotseg.datamodules.volumes.cases import BACKGROUND, FIRST_CLASS, UNKNOWN, list_correction_points
from dotseg.datamodules.volumes.module import VolumeDataModule
from dotseg.datamodules.volumes.patches import PatchDataset, SamplingMetadata, pad_points
from dotseg.datamodules.volumes.placement import KNOTS_PER_AXIS
from dotseg.datamodules.volumes.preprocess import preprocess_scan
from dotseg.lightning_modules.volumes.losses import sample_logits

PAPER = build_paper_plan([1, 2], (32, 32, 10), 4)
DEFAULT = PAPER.model_copy(update={"network": "default", "patch": (32, 32, 24), "spacing_mm": (1, 1, 2)})
METADATA = SamplingMetadata(np.array([1, 1, 2.0]), (), [], 2, (5, 5))


@pytest.fixture(autouse=True)
def _disable_intensity_augmentation(monkeypatch):
    monkeypatch.setattr(patches, "augment_intensities", lambda patch, *_: patch)


def make_patch_geometry(shape, plan):
    return PatchGeometry(np.array(shape), np.array(plan.patch), METADATA.spacing_mm)


def make_dataset(tmp_path, image, target, plan, supervision):
    return PatchDataset(ArrayStore(tmp_path, [(image[None], target)]), {0: METADATA}, plan, supervision, seed=0)


@pytest.mark.parametrize("axis", range(3))
def test_points_follow_image_transform_from_finer_target(tmp_path, axis):
    image = np.indices((16, 14, 8))[axis].astype(np.float16)  # each voxel holds its index
    target = np.full((32, 28, 8), UNKNOWN, np.uint8)
    voxels = np.array([(9, 12, 3), (20, 15, 4), (14, 9, 2)])
    target[tuple(voxels.T)] = FIRST_CLASS + np.arange(3)
    expected = ((voxels + 0.5) * (0.5, 0.5, 1) - 0.5)[:, axis]
    samples = make_dataset(tmp_path, image, target, DEFAULT, "points")
    for sample in (samples[index] for index in range(10)):
        assert sample["target"].tolist() == [1, 3, 2]
        sampled = sample_logits(sample["image"][None], sample["points"][None])[0, 0]
        assert sampled.tolist() == pytest.approx(expected[[0, 2, 1]], abs=0.1)


@pytest.mark.parametrize("plan", [DEFAULT, PAPER], ids=["default", "paper"])
def test_masks_follow_image_transform_without_mirroring(tmp_path, plan):
    target = np.full((40, 36, 12), BACKGROUND, np.uint8)
    target[8:16, 12:24], target[24:32, 12:24] = FIRST_CLASS, FIRST_CLASS + 1
    samples = make_dataset(tmp_path, (target >= FIRST_CLASS).astype(np.float16), target, plan, "masks")
    for sample in (samples[index] for index in range(30)):
        left, right = (torch.nonzero(sample["target"] == label)[:, 0].float().mean() for label in (1, 2))
        assert left < right
        assert ((sample["image"][0] > 0.5) == (sample["target"] > 0)).float().mean() > 0.98


def test_corrections_are_training_points_that_supersede_grid_points(tmp_path):
    geometry = Geometry((16, 14, 8), np.diag([-1.0, 1, 2, 1]))  # stored with x reversed
    clicks = Correction(6, 7, 3, 0), Correction(8, 6, 4, 0), Correction(8, 6, 4, 5)
    voxels, codes = list_correction_points(Grid(geometry, 2, (4, 4), 1, (5,), corrections=clicks), [5], False)
    assert voxels.tolist() == [[9, 7, 3], [7, 6, 4]]
    target = np.full(geometry.shape, UNKNOWN, np.uint8)
    target[9, 7, 3] = FIRST_CLASS
    samples = make_dataset(tmp_path, np.indices(target.shape)[0].astype(np.float16), target, DEFAULT, "points")
    samples.sampling_metadata = {0: replace(METADATA, click_positions=(voxels + 0.5) / target.shape, click_codes=codes)}
    sample = samples[0]
    assert sample["target"].tolist() == [0, 1]
    assert sample_logits(sample["image"][None], sample["points"][None])[0, 0].tolist() == pytest.approx([9, 7], abs=0.1)


def test_filled_targets_follow_image_transform_and_have_low_weight_at_the_boundary(scans):
    data = VolumeDataModule(scans / "images/scan_0_0.nii.gz", scans / "grids/scan_0_0.grid.json", supervision="filled")
    data.setup()
    sample = data.samples[0]
    dense = (sample["filled_target"] > 0).float()
    at_points = sample_logits(torch.stack([dense, sample["filled_weight"]])[None], sample["points"][None])[0]
    is_hit = sample["target"] > 0
    assert at_points[0, is_hit].mean() > 0.8
    assert at_points[0, ~is_hit].mean() < 0.02
    assert at_points[1, (at_points[0] - 0.5).abs() < 0.4].mean() < at_points[1, at_points[0] == 0].mean() - 0.02


def test_paper_transform_rotates_up_to_30_degrees_about_z():
    rng = np.random.default_rng(0)
    matrices = [sample_paper_transform(make_patch_geometry((32, 32, 40), PAPER), rng).matrix for _ in range(200)]
    angles = np.degrees([np.arctan2(matrix[1, 0], matrix[0, 0]) for matrix in matrices])
    assert 28 < angles.max() <= 30
    assert -30 <= angles.min() < -28
    assert not np.any([matrix[2, :2] for matrix in matrices])


def test_pad_points_dilates_within_slice_and_skips_unlabelled_slices():
    points = np.full((15, 15, 60), UNKNOWN, np.uint8)
    points[2::5, 2::5, 1:] = BACKGROUND
    points[7, 7, 2:] = FIRST_CLASS
    fixed, random = points.copy(), points.copy()
    pad_points(fixed, METADATA, None)
    pad_points(random, METADATA, np.random.default_rng(0))

    assert (fixed[..., 0] == UNKNOWN).all()
    assert (fixed[..., 1] == BACKGROUND).all()
    assert np.array_equal(fixed[..., 2], np.pad(np.full((5, 5), FIRST_CLASS), 5, constant_values=BACKGROUND))
    assert set((random[..., 2:] == FIRST_CLASS).sum((0, 1))) == {1, 9, 25}


def test_paper_preprocessing_clips_then_downsamples_then_scales():
    hu = np.array([[-1000, 500], [3000, -150]], np.float32).reshape(2, 2, 1).repeat(3, 2)
    assert preprocess_scan([hu], Geometry(hu.shape, np.eye(4)), PAPER)[0].tolist() == [[[0.5] * 3]]


def test_mri_preprocessing_is_invariant_to_gain():
    scan = np.random.default_rng(0).gamma(2, size=(12, 12, 12)).astype(np.float32)
    plan, geometry = DEFAULT.model_copy(update={"window_hu": None}), Geometry(scan.shape, np.eye(4))
    dim, bright = (preprocess_scan([scan * gain], geometry, plan)[0] for gain in (1, 10_000))
    assert dim.shape == (12, 12, 6)
    assert np.allclose(dim, bright, atol=5e-3)


@pytest.mark.parametrize("seed", range(12))
def test_resample_patch_matches_scipy_for_deformed_and_shifted_patches(seed):
    rng = np.random.default_rng(seed)
    image = rng.random((30, 40, 20), np.float32)
    transform = sample_default_transform(make_patch_geometry(image.shape, DEFAULT), [], 0.7, rng)
    box = transform.compute_bounding_box(image.shape)
    centres = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n * 2 - 1 for n in DEFAULT.patch), indexing="ij"), -1)
    knots = np.moveaxis((centres + 1) / 2 * (KNOTS_PER_AXIS - 1), -1, 0)
    centres += np.stack(
        [ndimage.map_coordinates(transform.displacement[..., axis], knots, order=1) for axis in range(3)], -1
    )
    voxels = (centres @ transform.matrix.T + transform.centre) * image.shape - 0.5
    expected = ndimage.map_coordinates(image, np.moveaxis(voxels, -1, 0), order=1, mode="grid-constant")
    (patch,) = transform.resample_patch(image[box][None], box, image.shape, DEFAULT.patch, "bilinear")
    np.testing.assert_allclose(patch.numpy(), expected, atol=1e-4)


def test_mri_normalisation_ignores_zero_background():
    scan = np.random.default_rng(0).gamma(9, size=(24, 24, 24)).astype(np.float32)
    plan = DEFAULT.model_copy(update={"window_hu": None, "spacing_mm": (1, 1, 1), "ignores_background": True})
    inside = np.linalg.norm(np.indices(scan.shape) - 12, axis=0) < 10
    unmasked, masked = (
        preprocess_scan([voxels], Geometry(scan.shape, np.eye(4)), plan)[0] for voxels in (scan, scan * inside)
    )
    assert np.abs(unmasked - masked)[inside].mean() < 0.05
