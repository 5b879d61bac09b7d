"""Volumes and segmentation metrics."""

import numpy as np
import pytest

from dotseg.core.volumes.geometry import Geometry
from dotseg.postprocess.volumes.metrics import measure_volumes, score_case, summarise_case_scores

GEOMETRY = Geometry((20, 20, 20), np.diag([1, 1, 3, 1]))


def make_slab(z, label=1):
    labels = np.zeros(GEOMETRY.shape, np.uint8)
    labels[5:15, 5:15, z] = label
    return labels


def test_score_case_uses_physical_units():
    (row,) = score_case(make_slab(slice(5, 6)), make_slab(slice(5, 7)), GEOMETRY, tolerance_mm=1)
    assert row == pytest.approx(
        {
            "class": 1,
            "dice": 2 / 3,
            "surface_dice": 2 / 3,
            "hd95_mm": 3,
            "true_ml": 0.3,
            "predicted_ml": 0.6,
            "volume_error_ml": 0.3,
            "absolute_volume_error_percent": 100,
        }
    )
    assert score_case(make_slab(slice(5, 6)), make_slab(slice(5, 7)), GEOMETRY, tolerance_mm=3)[0]["surface_dice"] == 1


def test_missed_organ_worsens_mean_scores():
    detected, missed = (
        score_case(make_slab(5), prediction, GEOMETRY, 1) for prediction in (make_slab(5), make_slab(5, 0))
    )
    assert summarise_case_scores(detected)["hd95_mm"] == 0
    assert summarise_case_scores(detected + missed)["hd95_mm"] == pytest.approx(np.sqrt(20**2 + 20**2 + 60**2) / 2)
    assert summarise_case_scores(detected + missed)["dice"] == 0.5


def test_false_positive_class_lowers_mean_dice():
    summary = summarise_case_scores(score_case(make_slab(5), make_slab(5) + make_slab(9, 7), GEOMETRY, 1))
    assert ({label: scores["dice"] for label, scores in summary["classes"].items()}, summary["dice"]) == (
        {"1": 1, "7": 0},
        0.5,
    )


def test_measure_volumes_flags_organ_at_edge():
    rows = measure_volumes(make_slab(5) + make_slab(19, 2), np.ones(GEOMETRY.shape), GEOMETRY, [1, 2, 3])
    assert rows == [(1, pytest.approx(0.3), False), (2, pytest.approx(0.3), True), (3, 0, False)]
