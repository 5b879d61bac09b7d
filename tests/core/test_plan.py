"""Planning of spacing, patch size and schedule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.plan import ScanStatistics, build_default_plan, compute_schedule_fraction


def make_plan(shape, spacing_mm, voxels, ct=True, organ_ml=80, box_ml=0):
    statistics = ScanStatistics(
        Geometry(shape, np.diag([*spacing_mm, 1])), ct, np.linspace(20, 180, 100), 100, organ_ml, box_ml
    )
    return build_default_plan([statistics], [1], ct, voxels, 16)


def test_large_patch_budget_keeps_spacing_and_delays_pooling_of_thick_axis():
    plan = make_plan((512, 512, 95), (0.8, 0.8, 2.5), 128**3)
    assert plan.spacing_mm == pytest.approx((0.8, 0.8, 2.5))
    assert plan.poolings[:2] == ((2, 2, 1), (2, 2, 2))
    assert plan.window_hu == pytest.approx((-80, 280), abs=1)


def test_small_patch_budget_coarsens_spacing():
    plan = make_plan((512, 512, 95), (0.8, 0.8, 2.5), 64_000, ct=False)
    assert min(np.multiply(plan.patch, plan.spacing_mm)) > 80
    assert plan.voxels_per_cell == (2, 2, 1)
    assert plan.window_hu is None


@given(st.tuples(*[st.integers(1, 600)] * 3), st.tuples(*[st.floats(0.3, 8)] * 3))
def test_patch_is_divisible_by_poolings_and_within_budget(shape, spacing_mm):
    plan = make_plan(shape, spacing_mm, 110_000)
    assert not np.any(plan.patch % np.prod(plan.poolings, 0))
    assert min(plan.patch // np.prod(plan.poolings, 0)) >= 4
    assert min(plan.patch) == 4 or np.prod(plan.patch) <= 1.43 * 1.7 * 110_000  # a side is rounded by at most an eighth


def test_schedule_fraction_grows_with_hit_count():
    plan, geometry = make_plan((32, 32, 32), (1, 1, 1), 110_000), Geometry((32, 32, 32), np.eye(4))
    fractions = [
        compute_schedule_fraction([ScanStatistics(geometry, True, np.zeros(1), hits, 1)], plan)
        for hits in (10, 37_500, 10**6)
    ]
    assert fractions == [0.1, 0.25**0.8, 1]


def test_large_organ_enlarges_patch_without_coarsening_thick_axis():
    small, large = (make_plan((256, 256, 32), (1.6, 1.6, 8), 64_000, organ_ml=ml) for ml in (80, 1500))
    assert (small.voxels_per_cell, large.voxels_per_cell, large.spacing_mm[2]) == ((1, 1, 1), (2, 2, 1), 8)
    assert np.prod(np.multiply(large.patch, large.spacing_mm)) / 1000 > 1.5 * 1500


def test_elongated_organ_widens_field_of_view_and_scattered_organs_do_not():
    long, scattered = (make_plan((128, 128, 40), (1.4, 1.4, 3), 64_000, organ_ml=ml, box_ml=730) for ml in (80, 4))
    assert min(np.multiply(long.patch, long.spacing_mm)) > 80
    assert (long.voxels_per_cell, scattered.spacing_mm) == ((2, 2, 1), pytest.approx((1.4, 1.4, 3)))
