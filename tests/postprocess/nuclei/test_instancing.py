import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.draw import disk

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import build_label_image
from dotseg.postprocess.nuclei.instancing import (
    InstancingSettings,
    assign_masks_to_clicks,
    extract_instances_from_entropy,
)
from dotseg.postprocess.nuclei.voronoi import compute_voronoi_edges, find_nearest_clicks

SHAPE = (70, 130)


def draw_nuclei(*centres_xy):
    truth = np.zeros(SHAPE, int)
    for number, (x, y) in enumerate(centres_xy, 1):
        truth[disk((y, x), 10)] = number
    entropy = 0.1 + 0.2 * ndimage.gaussian_filter((truth > 0) * 1.0, 1.5)
    return truth, entropy, np.where(truth[..., None] > 0, (70, 40, 120), (230, 170, 200)).astype(np.uint8)


def run_instancing(entropy, image, clicks):
    labelled_clicks = Clicks(np.array(clicks, int).reshape(-1, 2), [f"at {x}" for x, _ in clicks])
    return extract_instances_from_entropy(entropy, image, labelled_clicks, InstancingSettings())


@pytest.mark.parametrize(
    ("clicks", "expected_labels"),
    [
        ([], []),
        ([(62, 37)], [2]),
        ([(20, 35), (60, 35), (100, 35)], [1, 2, 3]),
        ([(20, 35), (20, 35), (100, 30)], [1, 3]),
    ],
    ids=["none", "one", "collinear", "duplicate"],
)
def test_extract_instances_returns_masks_of_clicked_nuclei_only(clicks, expected_labels):
    truth, entropy, image = draw_nuclei((20, 35), (60, 35), (100, 35))
    instances = run_instancing(entropy, image, clicks)
    assert len(instances) == len(expected_labels)
    for instance, number in zip(instances, expected_labels, strict=True):
        mask = build_label_image([instance], SHAPE) > 0
        true_mask = truth == number
        assert (mask & true_mask).sum() / (mask | true_mask).sum() > 0.8


def test_extract_instances_assigns_click_classes():
    _, entropy, image = draw_nuclei((20, 35), (60, 35), (100, 35))
    instances = run_instancing(entropy, image, [(100, 35), (5, 5), (20, 35)])
    assert {(i.category, round(i.centroid_xy[0], -1)) for i in instances} == {("at 20", 20), ("at 100", 100)}


def test_extract_instances_separates_touching_nuclei():
    _, entropy, image = draw_nuclei((50, 35), (66, 35))
    centres = [instance.centroid_xy for instance in run_instancing(entropy, image, [(50, 35), (66, 35)])]
    assert np.allclose(sorted(centres), [(50, 35), (66, 35)], atol=2)


def test_extract_instances_is_invariant_to_map_offset_and_scale():
    _, entropy, image = draw_nuclei((20, 35), (60, 35))
    clicks = [(20, 35), (60, 35)]
    first = build_label_image(run_instancing(entropy, image, clicks), SHAPE)
    second = build_label_image(run_instancing(entropy / 16 + 0.25, image, clicks), SHAPE)
    assert first.max() == 2
    assert np.array_equal(first, second)


def test_extract_instances_returns_nothing_for_constant_map():
    assert run_instancing(np.full(SHAPE, 0.2), np.zeros((*SHAPE, 3), np.uint8), [(5, 5), (50, 50)]) == []


@given(st.lists(st.tuples(st.integers(0, 129), st.integers(0, 69)), max_size=12))
def test_extract_instances_returns_disjoint_masks_for_distinct_clicks(clicks):
    _, entropy, image = draw_nuclei((20, 35), (38, 35), (100, 20))
    instances = run_instancing(entropy, image, clicks)
    assert len(instances) <= len(set(clicks))
    assert sum(i.area for i in instances) == np.count_nonzero(build_label_image(instances, SHAPE))


def test_voronoi_edge_is_equidistant_from_clicks():
    assert set(np.nonzero(compute_voronoi_edges(np.array([(2, 4), (11, 4)]), (9, 14)))[1]) == {7}


def test_assign_masks_to_clicks_matches_one_to_one():
    masks = np.array([[1, 1, 1, 0, 2, 2, 0, 3]])
    assert assign_masks_to_clicks(masks, np.array([(0, 0), (2, 0)]), 6).tolist() == [[1, 1, 1, 0, 2, 2, 0, 0]]


@pytest.mark.parametrize("count", [1, 40, 900])
def test_find_nearest_clicks_matches_distance_transform_on_large_map(count):
    shape = (700, 1500)
    points_xy = np.random.default_rng(count).integers(shape[::-1], size=(count, 2))
    rows, columns = np.divmod(find_nearest_clicks(points_xy, shape), shape[1])
    background = np.ones(shape, bool)
    background[points_xy[:, 1], points_xy[:, 0]] = False
    assert not background[rows, columns].any()
    distances = np.hypot(*(np.indices(shape) - (rows, columns)))
    np.testing.assert_allclose(distances, ndimage.distance_transform_edt(background))
