import math

import numpy as np
import pytest

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.comparison import PairedScores, compare_detections, is_improvement, should_deliver

MASK = np.ones((60, 200), bool)


def build_squares(*corners_xy):
    return [Instance(x, y, np.ones((9, 9), bool)) for x, y in corners_xy]


def test_only_errors_of_one_model_add_variance_and_truncated_false_positives_do_not_count():
    clicks = Clicks(np.array([(14, 14), (34, 14), (54, 14), (74, 14)], float), ["a", "b", "a", "b"])
    starting = build_squares((10, 10), (30, 10), (10, 40), (50, 40), (0, 25))
    fine_tuned = build_squares((10, 10), (30, 10), (50, 10), (11, 41))
    scores = compare_detections([(clicks, starting, fine_tuned, MASK)])
    assert scores == pytest.approx(PairedScores(4, 4 / 8, 6 / 8, math.sqrt(2) / 8))
    assert compare_detections([(clicks, [], [], MASK)]) == PairedScores(4, 0, 0, 0)
    assert compare_detections([(Clicks(np.empty((0, 2)), []), starting, [], MASK)]) is None


@pytest.mark.parametrize(
    ("validation_gain", "training_gain", "has_true_outlines", "expected"),
    [
        (0.06, 0.02, False, True),
        (0.06, 0.0, False, False),
        (0.03, 0.03, False, False),
        (0.03, 0.1, False, True),
        (-0.01, 0.1, False, False),
        (None, 0.1, False, True),
        (None, 0.03, False, False),
        (-0.01, 0.0, True, True),
        (-0.06, 0.1, True, False),
    ],
)
def test_delivery_requires_evidence_of_a_gain(validation_gain, training_gain, has_true_outlines, expected):
    validation = None if validation_gain is None else PairedScores(50, 0.85, 0.85 + validation_gain, 0.03)
    training = PairedScores(250, 0.85, 0.85 + training_gain, 0.015)
    assert should_deliver(validation, training, has_true_outlines) == expected


def test_smaller_training_gain_suffices_if_the_starting_model_is_weak():
    training = PairedScores(250, 0.7, 0.73, 0.01)
    assert should_deliver(None, training, has_true_outlines=False)
    assert not is_improvement(None, training)
    assert not should_deliver(PairedScores(30, 0.7, 0.68, 0.04), training, has_true_outlines=False)


def test_prior_weight_shrinks_a_calibration_from_few_clicks():
    previous = Calibration(slope=2, intercept=0.3)
    scores = np.linspace(0.3, 0.9, 30)
    hits = np.ones(30, bool)
    loose, shrunk = (Calibration.fit_platt_scaling(scores, hits, 30, previous, weight) for weight in (1, 10))
    assert 0 < shrunk.intercept - previous.intercept < (loose.intercept - previous.intercept) / 3
