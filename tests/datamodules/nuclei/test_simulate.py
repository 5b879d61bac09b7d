import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.morphology import disk

from dotseg.core.nuclei.instances import extract_instances
from dotseg.datamodules.nuclei.simulate import ClickSimulation, draw_dots, simulate_clicks

RADIUS, CELL = 12, 41
FIELD = np.kron(np.arange(1, 901).reshape(30, 30), np.pad(disk(RADIUS), 8))


def simulate_points(labels, **settings):
    return simulate_clicks(
        extract_instances(labels), labels.shape, ClickSimulation(**settings), np.random.default_rng(0)
    ).points_xy


@given(st.integers(0, 1000), st.sampled_from(["uniform", "centred"]))
def test_simulate_clicks_gives_one_click_inside_each_nucleus(blobs, seed, style):
    labels = blobs(seed)
    x, y = simulate_points(labels, style=style).T
    assert labels[y, x].tolist() == np.unique(labels)[1:].tolist()


@pytest.mark.parametrize(("style", "radii"), [("uniform", 0.70), ("centred", 0.17)])
def test_simulate_clicks_median_distance_from_centre(style, radii):
    offsets = simulate_points(FIELD, style=style) % CELL - CELL // 2
    assert np.median(np.hypot(*offsets.T)) / RADIUS == pytest.approx(radii, abs=0.03)


def test_click_probability_selects_subset_and_jitter_is_bounded():
    every, half = simulate_points(FIELD), simulate_points(FIELD, share=0.5)
    assert set(map(tuple, half)) < set(map(tuple, every))
    assert len(half) == pytest.approx(450, abs=45)
    errors = np.hypot(*(simulate_points(FIELD, jitter_px=5) - every).T)
    assert errors.max() == 5
    assert errors.mean() == pytest.approx(2.7, abs=0.2)


@pytest.mark.parametrize(("radius", "pixels"), [(1, 1), (3, 25)])
def test_draw_dots_sets_pixels_within_radius(radius, pixels):
    dots = draw_dots(np.array([(12, 5)]), (11, 20), radius)
    assert (dots.sum(), dots[5, 12]) == (pixels, 1)
