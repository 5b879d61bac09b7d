from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import UNLABELLED, generate_grid
from dotseg.postprocess.volumes import class_logits
from dotseg.postprocess.volumes.cavalieri import estimate_volume
from dotseg.postprocess.volumes.fill import fill_grid
from dotseg.postprocess.volumes.soft_mask import SoftMask, decode_probabilities, encode_uncertainty

GEOMETRY = Geometry((56, 48, 24), np.diag([1.0, 1.0, 2.0, 1.0]))


def generate_scan(contrast=60):
    """Returns intensities and labels of two touching ellipsoids, with the classes 3 and 300."""
    x, y, z = np.indices(GEOMETRY.shape)
    labels = np.zeros(GEOMETRY.shape, np.int32)
    labels[((x - 20) / 14) ** 2 + ((y - 24) / 17) ** 2 + ((z - 12) / 8) ** 2 < 1] = 3
    labels[((x - 40) / 9) ** 2 + ((y - 20) / 11) ** 2 + ((z - 10) / 6) ** 2 < 1] = 300
    noise = np.random.default_rng(0).normal(0, 10, GEOMETRY.shape)
    return contrast * ((labels == 3) * 1.0 - (labels == 300)) + noise, labels


def label_grid(labels, stride=6, slice_step=1, slice_axis=2, seed=0):
    grid = generate_grid(GEOMETRY, slice_axis, (stride, stride), slice_step, np.random.default_rng(seed))
    return grid.fill_from_labels(labels, (3, 300))


def compute_dice(mask, expected):
    return 2 * (mask & expected).sum() / (mask.sum() + expected.sum())


def assert_points_are_obeyed(grid, mask):
    for section, sampled in zip(grid.sections, grid.fill_from_labels(mask, grid.classes).sections, strict=True):
        is_labelled = section.values != UNLABELLED
        assert np.array_equal(sampled.values[is_labelled], section.values[is_labelled])


@settings(max_examples=4)
@given(stride=st.integers(5, 12), slice_step=st.integers(1, 4), slice_axis=st.integers(0, 2), seed=st.integers(0, 99))
def test_mask_obeys_every_point_and_has_the_cavalieri_volume(stride, slice_step, slice_axis, seed):
    image, labels = generate_scan(contrast=20)
    grid = label_grid(labels, stride, slice_step, slice_axis, seed)
    mask = fill_grid(grid, [image]).labels
    assert_points_are_obeyed(grid, mask)
    for label in grid.classes:
        estimate = estimate_volume(grid, label)
        if estimate.ce:
            volume_ml = (mask == label).sum() * GEOMETRY.voxel_ml
            assert volume_ml == pytest.approx(estimate.volume_ml, rel=estimate.ce + 0.02)


def test_mask_follows_the_sequence_with_contrast():
    image, labels = generate_scan()
    blank = np.zeros(GEOMETRY.shape)
    grid = label_grid(labels, stride=8)
    without_contrast = compute_dice(fill_grid(grid, [blank]).labels == 3, labels == 3)
    with_contrast = compute_dice(fill_grid(grid, [blank, image]).labels == 3, labels == 3)
    assert with_contrast > 0.95
    assert with_contrast > without_contrast + 0.03


def test_slices_between_distant_sections_are_filled():
    image, labels = generate_scan()
    mask = fill_grid(label_grid(labels, stride=3, slice_step=4), [image]).labels
    assert compute_dice(mask == 3, labels == 3) > 0.92


def test_unlabelled_sections_do_not_shrink_the_mask():
    image, labels = generate_scan()
    grid = label_grid(labels, stride=5)
    sections = [
        replace(section, values=np.full_like(section.values, UNLABELLED)) if section.index % 2 else section
        for section in grid.sections
    ]
    grid = replace(grid, sections=tuple(sections))
    mask = fill_grid(grid, [image]).labels
    assert_points_are_obeyed(grid, mask)
    assert compute_dice(mask == 3, labels == 3) > 0.92


def test_accurate_prior_helps_and_wrong_prior_is_ignored():
    image, labels = generate_scan(contrast=0)
    grid = label_grid(labels, stride=9)
    priors = {
        "none": None,
        "accurate": SoftMask.from_labels(labels),
        "wrong": SoftMask.from_labels(np.where(labels == 0, 3, 0)),
    }
    dice = {
        name: compute_dice(fill_grid(grid, [image], prior).labels == 3, labels == 3) for name, prior in priors.items()
    }
    assert dice["accurate"] > dice["none"] + 0.03
    assert dice["wrong"] == pytest.approx(dice["none"], abs=0.005)


def test_prior_informs_by_its_probabilities_where_its_labels_are_wrong():
    image, labels = generate_scan(contrast=0)
    grid = label_grid(labels, stride=9)
    hard_prior = SoftMask.from_labels(np.where(np.indices(GEOMETRY.shape)[0] < 12, labels, 0))
    probabilities = np.where((labels == 3) & (hard_prior.labels == 0), 0.55, 1)
    soft_prior = hard_prior._replace(uncertainty=encode_uncertainty(probabilities))
    hard, soft = (fill_grid(grid, [image], prior).labels == 3 for prior in (hard_prior, soft_prior))
    assert compute_dice(soft, labels == 3) > compute_dice(hard, labels == 3) + 0.01


def test_prior_stands_where_no_point_is_labelled():
    image, labels = generate_scan()
    grid = label_grid(labels)
    blank_sections = [replace(section, values=np.full_like(section.values, UNLABELLED)) for section in grid.sections]
    assert np.array_equal(
        fill_grid(replace(grid, sections=tuple(blank_sections)), [image], SoftMask.from_labels(labels)).labels, labels
    )
    grid = replace(grid, sections=(*grid.sections[:8], *blank_sections[8:]))
    mask = fill_grid(grid, [image], SoftMask.from_labels(labels)).labels
    assert_points_are_obeyed(grid, mask)
    assert compute_dice(mask[..., 12:] > 0, labels[..., 12:] > 0) > 0.95


def test_prior_is_dropped_where_a_partly_labelled_grid_has_only_misses():
    image, labels = generate_scan()
    grid = label_grid(np.zeros_like(labels))
    grid.sections[-1].values[:] = UNLABELLED
    labels[..., 10:] = 0
    assert not fill_grid(grid, [image], SoftMask.from_labels(labels)).labels.any()


def test_confidence_is_lower_where_the_mask_is_wrong():
    image, labels = generate_scan(contrast=10)
    filled = fill_grid(label_grid(labels), [image])
    confidence = 2 * decode_probabilities(filled.uncertainty) - 1
    assert confidence[filled.labels != labels].mean() < 0.6
    assert confidence[(filled.labels == labels) & (labels > 0)].mean() > 0.8


def test_cache_follows_changed_points():
    image, labels = generate_scan()
    cache = {}
    fill_grid(label_grid(labels), [image], cache=cache)
    labels[:12] = 0
    grid = label_grid(labels)
    assert np.array_equal(fill_grid(grid, [image], cache=cache).labels, fill_grid(grid, [image]).labels)


def test_subsampled_dense_grid_is_obeyed_at_every_point(monkeypatch):
    monkeypatch.setattr(class_logits, "_MAX_POINT_COUNT", 500)
    image, labels = generate_scan()
    grid = label_grid(labels, stride=2)
    mask = fill_grid(grid, [image]).labels
    assert_points_are_obeyed(grid, mask)
    assert compute_dice(mask == 3, labels == 3) > 0.95


def test_grid_without_hits_gives_an_empty_mask():
    image, labels = generate_scan()
    assert not fill_grid(label_grid(np.zeros_like(labels)), [image]).labels.any()


def test_grid_with_few_hits_improves_a_good_prior():
    image, labels = generate_scan(contrast=0)
    organ_mask = labels == 300
    organ_probabilities = ndimage.gaussian_filter(np.roll(organ_mask, 1, 0).astype(float), (1.5, 1.5, 0.75))
    prior_labels = np.where(organ_probabilities > 0.5, 300, 0)
    prior = SoftMask(prior_labels, encode_uncertainty(np.maximum(organ_probabilities, 1 - organ_probabilities)))
    masks = [fill_grid(label_grid(labels, stride=10, seed=seed), [image], prior).labels == 300 for seed in range(4)]
    dice = np.mean([compute_dice(mask, organ_mask) for mask in masks])
    assert dice > compute_dice(prior_labels == 300, organ_mask) + 0.02
