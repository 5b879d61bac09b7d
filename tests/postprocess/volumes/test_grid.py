"""Grid layout and the Cavalieri estimate."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import Grid, generate_grid
from dotseg.postprocess.volumes.cavalieri import ErrorModel, compute_coefficient_of_error, estimate_volume

HITS = [3, 9, 15, 20, 22, 19, 13, 6]


def make_blank_grid(shape, stride_uv):
    return Grid(Geometry((*shape, 1), np.eye(4)), 2, stride_uv, 1, (1,))


def test_compute_points_uv_staggers_alternate_rows():
    u, v = make_blank_grid((12, 12), (5, 5)).compute_points_uv((4, 1))
    assert list(zip(u, v, strict=True)) == [(4, 1), (9, 1), (1, 6), (6, 6), (11, 6), (4, 11), (9, 11)]


@given(st.tuples(st.integers(1, 25), st.integers(1, 25)), st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_offsets_cover_each_pixel_exactly_once(shape, stride_uv):
    counts = np.zeros(shape, int)
    for offset in product(*map(range, stride_uv)):
        np.add.at(counts, make_blank_grid(shape, stride_uv).compute_points_uv(offset), 1)
    assert (counts == 1).all()


def test_estimate_volume_matches_worked_gundersen_jensen_example():
    geometry = Geometry((220, 10, 12), np.diag([1, 1, 3, 1]))
    labels = np.zeros(geometry.shape, int)
    for index, hits in enumerate(HITS, 2):
        labels[: 10 * hits, :, index] = 1
    grid = generate_grid(geometry, 2, (10, 10), 1, np.random.default_rng(0)).fill_from_labels(labels, (1,))
    result = estimate_volume(grid, 1, ErrorModel(profile="rough"))
    assert (result.volume_ml, result.hits, result.sections) == (pytest.approx(32.1), 107, 8)
    assert result.ce == pytest.approx(0.032523, abs=1e-6)
    assert compute_coefficient_of_error(np.array(HITS), ErrorModel(profile="smooth")) == pytest.approx(
        0.030524, abs=1e-6
    )


@pytest.mark.parametrize(("axis", "step"), [(2, 1), (0, 3)])
def test_estimate_volume_is_unbiased_with_nominal_coverage(axis, step):
    affine = np.array([[0.8, 0.1, 0, 0], [0, 0.9, 0, 0], [0, 0, 2.5, 0], [0, 0, 0, 1]])
    geometry, rng = Geometry((96, 70, 50), affine), np.random.default_rng(0)
    x, y, z = np.indices(geometry.shape)
    labels = (((x - 48) / 24) ** 2 + ((y - 35) / 14) ** 2 + ((z - 25) / 16) ** 2 < 1).astype(int)
    true_ml = labels.sum() * 0.8 * 0.9 * 2.5 / 1000
    results = [
        estimate_volume(generate_grid(geometry, axis, (7, 6), step, rng).fill_from_labels(labels, (1,)), 1)
        for _ in range(200)
    ]
    assert np.mean([r.volume_ml for r in results]) == pytest.approx(true_ml, rel=0.005)
    assert np.mean([abs(r.volume_ml - true_ml) < 1.96 * r.ce * r.volume_ml for r in results]) > 0.9
    assert not any(r.touches_edge for r in results)


def test_estimate_volume_flags_truncated_organ_and_omits_error_of_absent_one():
    geometry = Geometry((8, 8, 8), np.eye(4))
    labels = np.zeros(geometry.shape, int)
    labels[2:6, 2:6, :3], labels[:3, 2:6, 4:7] = 1, 2
    grid = generate_grid(geometry, 2, (1, 1), 1, np.random.default_rng(0)).fill_from_labels(labels, (1, 2, 3))
    assert [estimate_volume(grid, label).touches_edge for label in (1, 2, 3)] == [True, True, False]
    assert (estimate_volume(grid, 3).volume_ml, estimate_volume(grid, 3).ce) == (0, None)


@pytest.mark.parametrize(
    ("hits_per_section", "flag"),
    [
        ([1, 6, 8, 0, 26, 16], "section 6 has no hit, though its neighbours have: check it"),
        ([1, 6, 8, 12, 26, 16], ""),
        ([16, 26, 8, 2, 0, 1], ""),
    ],
)
def test_estimate_volume_flags_empty_section_inside_organ(hits_per_section, flag):
    labels = np.zeros((40, 5, 10), int)
    for index, hits in enumerate(hits_per_section, 2):
        labels[2 : 2 + hits, 2, index] = 1
    grid = generate_grid(Geometry(labels.shape, np.eye(4)), 2, (1, 1), 1, np.random.default_rng(0))
    assert estimate_volume(grid.fill_from_labels(labels, (1,)), 1).flags == flag
