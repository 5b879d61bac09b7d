import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import expit, logit

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.postprocess.nuclei.calibration import Calibration, compute_calibration_error
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores
from dotseg.postprocess.nuclei.uncertainty import UncertaintyGrid

FULL_MASK = np.ones((40, 100), bool)


def make_square(x, score=1.0, category="a"):
    return Instance(x, 10, np.ones((9, 9), bool), score, category)


def score_detections(xs, detections, classes=None, annotated_mask=FULL_MASK, **options):
    scores = ClickScores(**options)
    scores.add_image(
        "image",
        Clicks(np.array([(x, 14) for x in xs]).reshape(-1, 2), list(classes or "a" * len(xs))),
        detections,
        annotated_mask,
    )
    return scores


def test_click_matching_is_one_to_one_with_two_pixel_tolerance():
    result = score_detections(
        [1, 7, 30, 51, 90], [make_square(0), make_square(20), make_square(40), make_square(60)]
    ).compute_metrics()
    assert (result["precision"], result["recall"], result["f1"]) == pytest.approx((2 / 4, 2 / 5, 4 / 9))
    assert (result["count_error"], result["count_bias"]) == pytest.approx((0.2, -0.2))


def test_click_matching_prefers_higher_score():
    assert score_detections([9], [make_square(0, 0.3), make_square(10, 0.9)]).hits == [False, True]


def test_class_metrics_require_matching_classes():
    result = score_detections(
        [4, 24, 44], [make_square(0), make_square(20, category="b"), make_square(40, category="B")], "aab"
    ).compute_metrics()
    assert result["f1"] == 1
    assert [(row["precision"], row["recall"]) for row in result["classes"].values()] == [(1, 0.5), (0.5, 1)]


def test_click_scores_ignore_unannotated_area():
    annotated_mask = FULL_MASK & (np.arange(100) < 43)
    result = score_detections(
        [4, 41, 90], [make_square(0), make_square(20), make_square(40), make_square(60)], annotated_mask=annotated_mask
    ).compute_metrics()
    assert (result["clicks"], result["predicted"], result["recall"]) == (2, 3, 1)


def test_f1_is_zero_without_detections():
    assert (
        score_detections([4], []).compute_metrics()["f1"]
        == score_detections([4], [], max_distance_px=6).compute_metrics()["f1"]
        == 0
    )


@given(*[st.lists(st.integers(0, 40), max_size=8, unique=True)] * 2)
def test_distance_matching_has_maximum_cardinality(clicks, centres):
    scores = score_detections(
        clicks, [Instance(x, 14, np.ones((1, 1), bool), x / 41) for x in centres], max_distance_px=6
    )
    near = cdist(np.reshape(clicks, (-1, 1)), np.reshape(centres, (-1, 1))) <= 6
    assert sum(scores.hits) == near[linear_sum_assignment(near, maximize=True)].sum()


def test_platt_scaling_recovers_probabilities_and_best_threshold():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.02, 0.98, 20_000)
    probabilities = expit(2.5 * logit(scores) - 1)
    hits = rng.random(len(scores)) < probabilities
    fitted = Calibration.fit_platt_scaling(scores, hits, hits.sum())
    assert fitted(scores) == pytest.approx(probabilities, abs=0.03)
    assert compute_calibration_error(fitted(scores), hits) < 0.01 < 0.1 < compute_calibration_error(scores, hits)

    def compute_f1(threshold):
        kept = fitted(scores) >= threshold
        return 2 * hits[kept].sum() / (kept.sum() + hits.sum())

    assert compute_f1(fitted.min_score) > max(map(compute_f1, np.linspace(0.1, 0.9, 17))) - 0.003


def test_platt_scaling_stays_near_prior_with_few_detections():
    assert Calibration.fit_platt_scaling(np.array([]), np.array([], bool), 5) == Calibration()
    assert 0.7 < Calibration.fit_platt_scaling(np.array([0.7]), np.array([True]), 1)(np.array([0.7]))[0] < 0.9


def test_uncertainty_depends_on_error_rate_not_on_nucleus_count():
    def compute_uncertainty(probabilities, min_score=0.5):
        grid = UncertaintyGrid((10, 10), 10)
        grid.add_detections(np.zeros((len(probabilities), 2)), np.array(probabilities), min_score)
        return grid.compute_image_uncertainty()

    assert compute_uncertainty([0.9, 0.6, 0.2])[0] == pytest.approx(0.1 + 0.4 + 0.2)
    assert (
        compute_uncertainty([0.6] * 50, 0.5)[1]
        > compute_uncertainty([0.9] * 5000, 0.5)[1]
        > compute_uncertainty([0.5])[1]
        > compute_uncertainty([])[1]
        == 0
    )
