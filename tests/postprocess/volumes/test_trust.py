"""Corrections, intervals, flags and agreement."""

import numpy as np
import pytest

from dotseg.postprocess.volumes.agreement import compute_volume_agreement
from dotseg.postprocess.volumes.components import remove_small_components
from dotseg.postprocess.volumes.correction import (
    LOGIT_OFFSETS,
    Correction,
    PointCounts,
    describe_failure,
    fit_correction,
)
from dotseg.postprocess.volumes.intervals import compute_interval_margin, compute_volume_range_ml
from dotseg.postprocess.volumes.out_of_distribution import (
    ReferenceStatistics,
    compute_organ_features,
    count_blank_slices,
)
from dotseg.postprocess.volumes.soft_mask import SoftMask, encode_uncertainty


def make_point_counts(hits, ratios, false_positive_count=0):
    """Each unit of logit offset predicts 10% more points."""
    predicted = (hits * ratios)[:, None] * (1 + 0.1 * np.array(LOGIT_OFFSETS))
    true_positives = 0.9 * np.minimum(predicted, hits[:, None])
    return PointCounts(
        hits, np.stack([predicted + false_positive_count, predicted], 1), np.stack([true_positives, true_positives], 1)
    )


def test_fit_correction_removes_significant_bias():
    hits = np.full(8, 2000)
    clear = fit_correction(make_point_counts(hits, np.linspace(0.89, 0.91, 8)))
    assert 0.9 * (1 + 0.1 * clear.offset) == pytest.approx(1, abs=0.005)
    assert fit_correction(make_point_counts(hits, np.linspace(0.8, 1.3, 8))).offset == 0
    disabled = fit_correction(make_point_counts(hits, np.full(8, 0.9)), allow_offset=False)
    assert disabled.offset == 0
    assert fit_correction(make_point_counts(np.full(3, 20), np.full(3, 0.9))).offset == 0  # within the grid's noise


def test_insignificant_negative_bias_is_removed_up_to_the_dice_optimal_threshold():
    hits = np.full(8, 2000)
    slight = fit_correction(make_point_counts(hits, np.linspace(0.73, 1.25, 8)))
    assert 0.99 * (1 + 0.1 * slight.offset) == pytest.approx(1)
    counts = make_point_counts(hits, np.linspace(0.6, 1.2, 8))
    dice = 2 * counts.true_positives[:, 1, 2].sum() / (1.9 * hits.sum())
    threshold = 1 / (1 + np.exp(fit_correction(counts).offset))
    assert threshold == pytest.approx(dice / 2)
    assert fit_correction(make_point_counts(hits[:5], np.linspace(0.6, 1.2, 5))).offset == 0


def test_offset_does_not_cancel_misses_with_false_positives_in_other_scans():
    hits = np.array([400, 400, 400, 400, 100, 100])
    ratios = np.array([[0.4, 0.45, 0.5, 0.55, 0.6]] * 4 + [[0.5, 0.6, 0.7, 1, 5]] * 2)  # (scans, offsets)
    predicted = np.stack([hits[:, None] * ratios] * 2, 1)
    offset = fit_correction(PointCounts(hits, predicted, np.minimum(predicted, hits[:, None, None]))).offset
    assert 0.9 < np.interp(offset, LOGIT_OFFSETS, ratios[-1]) < 1.2  # removing the total bias would give 4


def test_fit_correction_filters_components_unless_dice_falls():
    fits = [fit_correction(make_point_counts(np.full(2, 200), np.ones(2), count)) for count in (-9, 0, 9)]
    assert [fit.drops_strays for fit in fits] == [False, True, True]


@pytest.mark.parametrize("scan_count", [3, 5, 10])
@pytest.mark.parametrize(("hit_count", "bias", "sd"), [(144, 0, 0.2), (25, 0, 0.06), (2000, -0.03, 0.02)])
def test_intervals_cover_95_percent_of_new_scans(scan_count, hit_count, bias, sd):
    rng = np.random.default_rng(0)
    margins = []
    for ratios in np.exp(rng.normal(bias, sd, (200, scan_count))):
        overlap = 0.85 * np.minimum(ratios, 1)
        matched, missed, added = rng.poisson(hit_count * np.array([overlap, 1 - overlap, ratios - overlap]))
        margins.append(compute_interval_margin(matched + missed, matched + added, matched))
    assert np.mean(np.abs(rng.normal(bias, sd, (500, 1))) < margins) > 0.935
    assert np.median(margins) < (7 if scan_count == 3 else 5) * np.hypot(bias, sd)


def test_interval_is_absent_where_validation_does_not_support_it():
    assert compute_interval_margin(*np.full((3, 2), 100)) is None
    correction = Correction(margin=np.log(1.25), volume_range_ml=compute_volume_range_ml([60, 120]))
    assert correction.compute_interval_ml(80) == pytest.approx((64, 100))
    assert [correction.compute_interval_ml(volume_ml) for volume_ml in (0, 15, 642)] == [None] * 3
    assert Correction(margin=12).compute_interval_ml(80) is None
    assert Correction(margin=0.1, failure=describe_failure(0.02)).compute_interval_ml(80) is None


def test_remove_small_components_filters_only_selected_classes():
    labels = np.zeros((30, 8, 8), np.uint8)
    labels[:6], labels[10:13], labels[20, 0, 0], labels[22:26], labels[29, 0, 0] = 1, 1, 1, 2, 2
    filtered = remove_small_components(SoftMask.from_labels(labels), {1: 4})
    assert np.argwhere(filtered.labels != labels).tolist() == [[20, 0, 0]]


@pytest.mark.parametrize(("exponent", "probability", "is_kept"), [(4, 0.7, False), (4, 0.95, True), (0, 0.7, True)])
def test_component_of_half_the_size_is_kept_only_if_it_is_probable(exponent, probability, is_kept):
    labels = np.zeros((30, 8, 8), np.uint8)
    labels[:6], labels[10:13] = 1, 1
    probabilities = np.ones(labels.shape)
    probabilities[10:13] = probability
    filtered = remove_small_components(SoftMask(labels, encode_uncertainty(probabilities)), {1: exponent})
    assert filtered.labels[:6].all()
    assert filtered.labels[10:13].any() == is_kept


def generate_organ_features(rng, radius=6, intensity=1.0, neighbour_side=1, uncertainty=0.1):
    distance = np.indices((32, 32, 32)) - 16
    labels = (np.linalg.norm(distance, axis=0) < radius * rng.uniform(0.95, 1.05)).view(np.uint8)
    image = (
        np.where(labels, intensity, np.tanh(neighbour_side * distance[2]))
        + rng.normal(0, 0.05)
        + rng.normal(0, 0.2, labels.shape)
    )
    return compute_organ_features(image[None], labels, 0.001, np.array([uncertainty * rng.uniform(0.8, 1.2)]))


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"radius": 9}, "volume"),
        ({"intensity": 0.2}, "intensity"),
        ({"neighbour_side": -1}, "surroundings"),
        ({"uncertainty": 0.3}, "sure"),
    ],
)
def test_reference_statistics_flag_only_outliers(changes, word):
    rng = np.random.default_rng(0)
    reference = ReferenceStatistics.from_scans([generate_organ_features(rng) for _ in range(20)], 1)
    assert word in " ".join(reference.get_flags(generate_organ_features(rng, **changes)[1]))
    assert not any(reference.get_flags(generate_organ_features(rng)[1]) for _ in range(20))


def test_count_blank_slices_ignores_padding():
    voxels = np.pad(np.random.default_rng(0).random((9, 9, 9)), 3, constant_values=-1000)
    assert count_blank_slices(voxels) == 0
    voxels[:, 6:8] = 0
    assert count_blank_slices(voxels) == 2


def test_volume_agreement_matches_hand_calculation():
    scores = compute_volume_agreement(np.array([10.0, 20, 30]), np.array([12.0, 24, 30]))
    assert [scores[key] for key in ("bias_ml", "bias_percent", "lower_limit_ml")] == pytest.approx([2, 10, 2 - 3.92])
    # The mean squares are 182 between scans, 6 between methods and 2 of error.
    assert scores["icc"] == pytest.approx((182 - 2) / (182 + 2 + 2 * (6 - 2) / 3))
