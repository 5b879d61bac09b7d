from pathlib import Path

import numpy as np
import pytest

from dotseg.core.errors import DotsegError
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import StudyConfig
from dotseg.launch.config.volumes import SweepConfig
from dotseg.launch.experiments.bootstrap import format_paired_difference, resample_mean
from dotseg.launch.experiments.nuclei.pipeline_runs import list_baseline_runs, list_variant_runs
from dotseg.launch.experiments.variants import read_variants
from dotseg.launch.experiments.volumes.conditions import find_baseline, list_conditions

STUDY = load_config(StudyConfig, compared_detectors=["dense", "mask-rcnn-r50"])


@pytest.fixture
def read_variant(tmp_path):
    def write_and_read(text, baseline=STUDY):
        (tmp_path / "variant.yaml").write_text(text)
        return read_variants([f"x={tmp_path / 'variant.yaml'}"], baseline)[0]

    return write_and_read


def list_rows(variant):
    baselines = [run for run in list_baseline_runs(STUDY, True) if run.labels.name != "entropy-plain"]
    return [(run.name, run.labels.name, run.baseline.name) for run in list_variant_runs(variant, baselines, True)]


@pytest.mark.parametrize(
    ("text", "expected_rows"),
    [
        ("loss: math:sqrt", [(f"{name}-dense+x", name, f"{name}-dense") for name in ("masks", "entropy", "tracer")]),
        ("{tracer.steps: 7, detector: dense}", [("tracer-dense+x", "tracer+x", "tracer-dense")]),
        ("{labeller: math:sqrt, detector: dense}", [("custom-dense+x", "custom+x", "tracer-dense")]),
        ("{labels: ., detector: dense}", [("outside-dense+x", "outside+x", "tracer-dense")]),
        ("{labeller: entropy, mask_rcnn.steps: 7}", [("entropy-mask-rcnn-r50+x", "entropy", "entropy-mask-rcnn-r50")]),
        ("{labeller: tracer, detector: my.py}", [("tracer-my+x", "tracer", "tracer-dense")]),
    ],
)
def test_variant_adds_only_the_runs_that_it_changes(read_variant, text, expected_rows):
    assert list_rows(read_variant(text)) == expected_rows


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seed: 1", "seed cannot differ between rows"),
        ("starter: true", "starter is True"),
        ("dense.stepz: 1", "dense.stepz is not a setting"),
        ("loss: focal", "expected an import path"),
        ("loss: absent_module:focal", "No module named 'absent_module'"),
        ("labeller: math:pi", "names a float"),
        ("labels: absent", "does not exist"),
        ("tracer.steps: 600", "changes no run"),
    ],
)
def test_invalid_variant_is_rejected(read_variant, text, expected_message):
    with pytest.raises(DotsegError, match=expected_message):
        list_rows(read_variant(text))


@pytest.mark.parametrize("names", [["a"], ["../a={}"], ["a={}", "A={}"]])
def test_invalid_variant_option_is_rejected(tmp_path, names):
    (path := Path(tmp_path, "variant.yaml")).touch()
    with pytest.raises(DotsegError, match="--variant"):
        read_variants([name.format(path) for name in names], STUDY)


@pytest.mark.parametrize(
    ("text", "expected_runs"),
    [
        ("default.width: 8", {f"9-scans-points-stride{n}+x": f"9-scans-points-stride{n}" for n in (3, 5)}),
        ("{strides: [5, 7]}", {"9-scans-points-stride7+x": "9-scans-masks"}),
        ("labels: .", {"9-scans-masks+x": "9-scans-masks"}),
    ],
)
def test_sweep_variant_is_compared_with_the_same_cell(read_variant, text, expected_runs):
    config = load_config(SweepConfig, strides=[3, 5], subsets=[4])
    conditions = list_conditions(config, [read_variant(text, config)], scan_count=9)
    assert {run.name: find_baseline(run, conditions).name for run in conditions if run.variant} == expected_runs


def compute_interval(scores, baseline_scores):
    resampled = (np.array([resample_mean(values) for values in seeds]) for seeds in (scores, baseline_scores))
    text = format_paired_difference(*resampled, len(scores[0]))
    return [float(part.strip("[],")) for part in text.split()]


def test_interval_is_paired_and_includes_the_seeds():
    baseline = np.random.default_rng(0).uniform(0, 0.8, (2, 12))
    assert compute_interval(baseline + 0.1, baseline) == [0.1, 0.1, 0.1]
    assert compute_interval(baseline + np.array([[0.1], [-0.1]]), baseline) == [0, -0.1, 0.1]
    assert compute_interval(baseline[:1, :1] + 0.1, baseline[:1, :1]) == [0.1]


def test_interval_covers_the_true_difference_on_a_small_test_set():
    differences = np.random.default_rng(0).normal(0.05, 0.1, (200, 1, 10))
    intervals = np.array([compute_interval(sample, 0 * sample)[1:] for sample in differences])
    assert 0.92 <= np.mean((intervals[:, 0] <= 0.05) & (intervals[:, 1] >= 0.05)) <= 0.98


def test_resampled_mean_averages_strata_and_skips_nan():
    assert resample_mean(np.array([0.2, 0.4, np.nan, 0.9]), np.array(list("aabb")))[0] == pytest.approx(0.6)
