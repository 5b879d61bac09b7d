import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dotseg.postprocess.nuclei import hot_spots
from dotseg.postprocess.nuclei.hot_spots import find_hot_spot_of_count, find_hot_spot_of_radius


def generate_nuclei(seed, count):
    """Return centroids, and a target mask whose rate rises from 10% to 80% at a random centre."""
    rng = np.random.default_rng(seed)
    centroids_xy = rng.uniform(0, 1000, (count, 2))
    distances = np.linalg.norm(centroids_xy - rng.uniform(200, 800, 2), axis=1)
    return centroids_xy, rng.random(count) < 0.1 + 0.7 * np.exp(-((distances / 120) ** 2))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("max_exhaustive_pairs", "tolerance"), [(10**9, 0), (0, 1)])
def test_search_finds_the_best_field_of_all_nuclei(monkeypatch, seed, max_exhaustive_pairs, tolerance):
    monkeypatch.setattr(hot_spots, "_MAX_EXHAUSTIVE_PAIRS", max_exhaustive_pairs)
    centroids_xy, is_target = generate_nuclei(seed, 900)
    distances = cdist(centroids_xy, centroids_xy)
    by_count = find_hot_spot_of_count(centroids_xy, is_target, 50)
    by_radius = find_hot_spot_of_radius(centroids_xy, is_target, 130)
    assert by_count.target_count >= is_target[distances.argpartition(49)[:, :50]].sum(1).max() - tolerance
    assert by_radius.target_count >= ((distances <= 130) @ is_target.astype(int)).max() - tolerance
    assert (by_count.nucleus_count, by_radius.radius_px) == (50, 130)
    for field in (by_count, by_radius):
        is_inside = np.linalg.norm(centroids_xy - field.centre_xy, axis=1) <= field.radius_px + 1e-9
        assert (is_inside.sum(), is_target[is_inside].sum()) == (field.nucleus_count, field.target_count)


def test_equal_counts_select_the_denser_field():
    centroids_xy = np.array([(0, 0), (30, 0), (60, 0), (500, 0), (505, 0), (510, 0)], float)
    field = find_hot_spot_of_count(centroids_xy, np.ones(6, bool), 3)
    assert (field.centre_xy.tolist(), field.radius_px) == ([505, 0], 5)


def test_too_few_nuclei_give_no_field_and_no_targets_give_zero():
    centroids_xy = np.array([(0.0, 0.0), (3.0, 4.0)])
    assert find_hot_spot_of_count(centroids_xy, np.ones(2, bool), 3) is None
    assert find_hot_spot_of_radius(centroids_xy[:0], np.ones(0, bool), 9) is None
    assert find_hot_spot_of_radius(centroids_xy, np.zeros(2, bool), 9)[2:] == (2, 0)
