"""Class verdicts and count intervals."""

import numpy as np
import pytest

from dotseg.postprocess.nuclei.counts import NucleusCounter
from dotseg.postprocess.nuclei.verdicts import FIT, NOT_FIT, TOO_FEW, CountError, read_count_errors


def build_result(rows, groups=None):
    return {"counts": {"a": rows}, "count_groups": list(range(len(rows))) if groups is None else groups}


def build_summary_row(count, validation_result):
    counter = NucleusCounter(["tissue"], ["a"])
    counter.add_table({"class": np.full(count, "a", object)}, np.ones((1, count), bool))
    (row,) = counter.iterate_summary_rows([None], read_count_errors(validation_result, {}))
    return row


@pytest.mark.parametrize(
    ("rows", "expected_label"),
    [
        pytest.param([(100, 102, 90), (80, 78, 70), (120, 123, 110)], FIT, id="accurate"),
        pytest.param([(1, 11, 1)], NOT_FIT, id="ten false positives for one click"),
        pytest.param([(1, 2, 1)], TOO_FEW, id="one click"),
        pytest.param([(0, 0, 0)] * 5, TOO_FEW, id="absent"),
        pytest.param([(0, 46, 0)], NOT_FIT, id="only false positives"),
        pytest.param([(15, 0, 0), (11, 0, 0)], NOT_FIT, id="never predicted"),
        pytest.param([(300, 243, 230)], TOO_FEW, id="one slide"),
        pytest.param([(100, 130, 98)] * 6, NOT_FIT, id="biased with a high F1"),
        pytest.param([(100, 130, 98), (100, 70, 70)] * 4, NOT_FIT, id="opposite errors"),
        pytest.param([(100, 100, 50)] * 6, NOT_FIT, id="right counts of wrong nuclei"),
        pytest.param([(100, 118, 95), (100, 90, 85), (100, 112, 95)], TOO_FEW, id="uncertain bias"),
    ],
)
def test_verdict_follows_the_validation_counts(rows, expected_label):
    assert build_summary_row(10, build_result(rows))["verdict"] == expected_label


def test_tiles_of_one_slide_support_no_verdict_bias_or_interval():
    rows = [(100, 102, 95)] * 25
    assert build_summary_row(100, build_result(rows))["count_low"] == 98
    for result in (build_result(rows, [0] * 25), {"counts": {"a": rows}}):  # release 0.2 stored no groups
        row = build_summary_row(100, result)
        assert (row["verdict"], row["held_out_bias_percent"], row["count_low"]) == (TOO_FEW, None, None)
        assert "dotseg nuclei audit" in row["verdict_reason"]


def test_region_much_larger_than_the_validation_images_gets_no_interval():
    row = build_summary_row(5000, build_result([(100, 102, 95)] * 25))
    assert (row["verdict"], row["held_out_bias_percent"], row["count_high"]) == (FIT, 2, None)


def test_optimistic_counts_can_only_show_that_a_class_is_not_fit():
    accurate, failed = build_result([(100, 100, 99)] * 25), build_result([(13, 0, 0)] * 2)

    def get_label(validation_result, cross_validation):
        return read_count_errors(validation_result, {"cross_validation": cross_validation})["a"].verdict.label

    assert get_label({}, accurate) == get_label(accurate | {"has_sparse_clicks": True}, {}) == TOO_FEW
    assert get_label({}, failed) == get_label(build_result([(1, 1, 1)]), failed) == NOT_FIT
    assert get_label(accurate, failed) == FIT


@pytest.mark.parametrize(("slide_count", "slide_sd", "recall"), [(19, 0.1, 0.8), (19, 0.6, 0.25), (39, 0.3, 0.5)])
def test_interval_covers_95_percent_at_any_bias(slide_count, slide_sd, recall):
    rng = np.random.default_rng(0)
    clicked = rng.integers(20, 400, (1000, slide_count + 1))
    matched = rng.binomial(clicked, (recall * rng.lognormal(0, slide_sd, clicked.shape)).clip(max=1))
    predicted = matched + rng.poisson(0.1 * clicked)
    is_covered = []
    for counts in np.stack([clicked, predicted, matched], 1):
        low, high = CountError(*counts[:, 1:], np.arange(slide_count)).compute_interval(counts[1, 0])
        is_covered.append(low <= counts[0, 0] <= high)
    assert 0.935 <= np.mean(is_covered) <= 0.98
    assert CountError(*counts[:, :18], np.arange(18)).compute_interval(100) is None
