"""Adapting probabilities to a scan's intensities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from dotseg.postprocess.volumes.adaptation import adapt_probabilities


def make_sphere_distances(centre):
    return np.linalg.norm(np.indices((32, 32, 32)).T - centre[::-1], axis=-1).T.astype(np.float32)


def make_displaced_prediction():
    """Return a spherical organ, and uncertain probabilities of a sphere that is two cells off."""
    organ_probabilities = special.expit(8 - make_sphere_distances([18, 16, 16]))
    return make_sphere_distances([16, 16, 16]) < 8, np.stack([1 - organ_probabilities, organ_probabilities])


def count_errors(probabilities, organ_mask):
    return np.count_nonzero(probabilities.argmax(0) != organ_mask)


@pytest.mark.parametrize("contrast", [0.01, 1, -300])
def test_boundary_moves_towards_the_edge_in_any_intensity_unit(contrast):
    organ_mask, probabilities = make_displaced_prediction()
    image = contrast * np.random.default_rng(0).normal(organ_mask, 0.1).astype(np.float32)
    initial_error_count = count_errors(probabilities, organ_mask)
    adapt_probabilities(probabilities, image)
    assert count_errors(probabilities, organ_mask) < 0.3 * initial_error_count


@pytest.mark.parametrize("noise_sd", [0, 1])
def test_image_without_contrast_leaves_the_mask(noise_sd):
    organ_mask, probabilities = make_displaced_prediction()
    initial_mask = probabilities.argmax(0)
    adapt_probabilities(probabilities, np.random.default_rng(0).normal(0, noise_sd, organ_mask.shape))
    assert count_errors(probabilities, initial_mask) < 0.07 * initial_mask.sum()


def test_thin_organ_of_low_probability_is_kept():
    organ_probabilities = np.zeros((20, 20, 40), np.float32)
    organ_probabilities[9:11, 9:11, 5:35] = 0.7
    probabilities = np.stack([1 - organ_probabilities, organ_probabilities])
    image = np.indices(organ_probabilities.shape)[2].astype(np.float32)  # has no edge
    adapt_probabilities(probabilities, image)
    assert probabilities.argmax(0).sum() > 0.9 * np.count_nonzero(organ_probabilities)


@given(st.tuples(*[st.integers(1, 7)] * 3), st.integers(2, 4), st.integers(0, 99))
def test_result_is_a_probability_distribution(shape, channel_count, seed):
    rng = np.random.default_rng(seed)
    probabilities = special.softmax(rng.normal(0, 10, (channel_count, *shape)), 0).astype(np.float32)
    adapt_probabilities(probabilities, rng.integers(0, 3, shape).astype(np.float32))
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
