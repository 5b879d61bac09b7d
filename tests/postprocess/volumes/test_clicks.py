from dataclasses import replace

import numpy as np
import pytest

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import Correction, Grid, generate_grid
from dotseg.postprocess.volumes.clicks import apply_corrections
from dotseg.postprocess.volumes.soft_mask import SoftMask, encode_uncertainty

SHAPE = (48, 32, 16)


@pytest.fixture
def truth():
    """A bar of class 2 along x, beside a structure of class 5."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[6:40, 10:20, 5:10] = 2
    labels[6:40, 20:26, 5:10] = 5
    return labels


def correct_mask(labels, truth, *corrections, grid=None, voxel_mm=1.0, probabilities=1.0):
    image = np.array([0, 0, 100, 0, 0, 200])[truth] + np.random.default_rng(0).normal(0, 5, SHAPE)
    grid = grid or Grid(Geometry(SHAPE, np.diag([voxel_mm, voxel_mm, 2 * voxel_mm, 1])), 2, (1, 1), 1, (2, 5))
    corrected = SoftMask(labels.copy(), encode_uncertainty(np.broadcast_to(probabilities, SHAPE)))
    apply_corrections(corrected, replace(grid, corrections=corrections), [image])
    return corrected.labels


@pytest.mark.parametrize("voxel_mm", [0.05, 1.0])
def test_click_inside_grows_within_the_missed_part_at_any_scale(truth, voxel_mm):
    labels = truth.copy()
    labels[30:, :20] = 0
    corrected = correct_mask(labels, truth, Correction(35, 15, 7, 2), voxel_mm=voxel_mm)
    is_changed = corrected != labels
    assert is_changed.sum() > 0.25 * (labels != truth).sum()
    assert np.array_equal(corrected[is_changed], truth[is_changed])


def test_click_outside_removes_a_leak_and_leaves_the_organs(truth):
    labels = truth.copy()
    labels[18:26, 3:10, 5:10] = 2
    corrected = correct_mask(labels, truth, Correction(22, 6, 7, 0))
    assert (corrected != truth).sum() < 0.4 * (labels != truth).sum()
    assert np.array_equal(corrected[truth > 0], truth[truth > 0])


def test_click_spreads_further_through_uncertain_voxels(truth):
    labels = truth.copy()
    labels[26:, :20] = 0
    is_missed = labels != truth
    click = Correction(33, 15, 7, 2)
    certain = correct_mask(labels, truth, click)
    probabilities = np.where(is_missed, 0.6, 1)
    probabilities[click[:3]] = 1  # so that both clicks add the same evidence
    uncertain = correct_mask(labels, truth, click, probabilities=probabilities)
    assert (certain != truth).sum() > 0.4 * is_missed.sum()
    assert (uncertain != truth).sum() < 0.1 * is_missed.sum()


def test_click_inside_adds_no_island(truth):
    labels = truth.copy()
    labels[22:, :20] = 0
    probabilities = np.ones(SHAPE)
    probabilities[32:34, 14:16, 6:8] = 0.51  # beyond the certain voxels that the click changes
    corrected = correct_mask(labels, truth, Correction(23, 15, 7, 2), probabilities=probabilities)
    assert corrected[23, 15, 7] == 2
    assert not corrected[32:34, :20].any()
    probabilities[22:34, 14:16, 6:8] = 0.51
    assert correct_mask(labels, truth, Correction(23, 15, 7, 2), probabilities=probabilities)[32, 15, 7] == 2


def test_click_starts_an_organ_that_the_mask_lacks(truth):
    corrected = correct_mask(np.zeros_like(truth), truth, Correction(20, 15, 7, 2))
    assert corrected[20, 15, 7] == 2
    assert set(truth[corrected > 0]) == {2}


@pytest.mark.parametrize("seed", range(3))
def test_random_clicks_change_no_grid_point_and_no_previous_click(truth, seed):
    rng = np.random.default_rng(seed)
    grid = generate_grid(Geometry(SHAPE, np.diag([1, 1, 2, 1])), 2, (6, 6), 2, rng).fill_from_labels(truth, (2, 5))
    voxels = rng.integers((10, 8, 2), (20, 24, 5), (8, 3)) * (1, 1, 2) + (0, 0, 1 - grid.sections[0].index)
    voxels = np.unique(voxels, axis=0)  # on the slices between sections
    click_labels = rng.choice([0, 2, 5], len(voxels))
    corrected = correct_mask(truth, truth, *map(Correction, *voxels.T, click_labels), grid=grid)
    assert np.array_equal(corrected[tuple(voxels.T)], click_labels)
    assert np.array_equal(corrected[tuple(grid.compute_point_indices().T)], grid.concatenate_values())
