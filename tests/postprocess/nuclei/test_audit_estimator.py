"""The audit's estimator and intervals, on generated tiles whose true counts are known."""

import numpy as np
import pytest

from dotseg.postprocess.nuclei.audit import estimator, intervals
from dotseg.postprocess.nuclei.audit.counting_area import NO_ZONE, CountingArea
from dotseg.postprocess.nuclei.audit.frame import ImageFrame, compute_sampling_weights
from dotseg.postprocess.nuclei.audit.truth import snap_clicks_to_nuclei
from dotseg.postprocess.nuclei.tissue_map import ANALYSED, EXCLUSION_LABELS, TissueMap

CLASS_SETS = np.eye(2, dtype=bool)
ALL_DOMAINS = np.ones(2, bool)


class Population:
    """Tiles of two images. `confusions[image]` has the probabilities of each true class, and of none, by prediction."""

    def __init__(self, tile_count, confusions, missed_rate):
        rng = np.random.default_rng(0)
        self.domain_indices = np.arange(tile_count) % 2
        self.weights = rng.uniform(0.6, 1.5, tile_count)
        tiles = []
        for domain_index in self.domain_indices:
            predicted = (rng.random(rng.poisson(rng.gamma(4, 3))) < 0.2).astype(int)
            outcomes = rng.multinomial(1, np.array(confusions[domain_index], float)[predicted])[:, :2]
            features = np.column_stack([np.eye(2)[predicted], np.ones(len(predicted))])
            counts = outcomes.sum(0) + rng.poisson(missed_rate)
            tiles.append(estimator.compute_tile_statistics(features, 1, outcomes, counts))
        self.statistics = estimator.TileStatistics(*map(np.array, zip(*tiles, strict=True)))
        self.domain_features = np.array([self.statistics.features[index::2].sum(0) for index in range(2)])
        self.truth = np.array([self.statistics.counts[index::2].sum(0) for index in range(2)])

    def fit_ranks(self, ranks, tile_count):
        order = np.argsort(ranks)
        probabilities = estimator.compute_inclusion_probabilities(self.weights, ranks, order, tile_count)
        sample = estimator.TileStatistics(*(values[order[:tile_count]] for values in self.statistics))
        domain_indices = self.domain_indices[order[:tile_count]]
        return estimator.fit_sample(sample, domain_indices, probabilities, self.domain_features, np.eye(2))

    def simulate_audits(self, tile_count, audit_count):
        rng = np.random.default_rng(1)
        return [self.fit_ranks(estimator.draw_ranks(self.weights, rng), tile_count) for _ in range(audit_count)]


SWAPPED = [[0.1, 0.5, 0.4], [0.9, 0, 0.1]]
RARE_SECOND_CLASS = [[0.85, 0.005, 0.145], [0.8, 0.1, 0.1]]
PERFECT = [[1, 0, 0], [0, 1, 0]]


def test_each_image_is_estimated_without_bias_from_four_tiles_of_a_wrong_model():
    population = Population(12, [SWAPPED, PERFECT], missed_rate=[0.5, 3])
    totals = np.array([fit.totals for fit in population.simulate_audits(4, 2000)])
    standard_errors = totals.std(0) / np.sqrt(len(totals))
    assert (standard_errors < 0.025 * population.truth).all()
    assert (abs(totals.mean(0) - population.truth) < 3 * standard_errors).all()


@pytest.mark.parametrize("confusions", [[SWAPPED, PERFECT], [RARE_SECOND_CLASS] * 2], ids=["biased", "rare"])
def test_intervals_cover_counts_and_shares(confusions):
    population = Population(600, confusions, missed_rate=[1, 0.02])
    fits = population.simulate_audits(50, 400)
    counts = [intervals.estimate_counts(fit, ALL_DOMAINS, CLASS_SETS) for fit in fits]
    shares = [intervals.estimate_shares(fit, ALL_DOMAINS, CLASS_SETS, CLASS_SETS.any(0)) for fit in fits]
    truth = population.truth.sum(0)
    for estimates, expected in ((counts, truth), (shares, truth / truth.sum())):
        _, lows, highs = np.moveaxis(estimates, 1, 0)
        assert ((lows <= expected) & (expected <= highs)).mean(0) == pytest.approx(0.955, abs=0.03)


def test_sample_without_errors_keeps_the_prediction_and_an_open_interval():
    population = Population(600, [PERFECT] * 2, missed_rate=[0, 0])
    values, lows, highs = intervals.estimate_counts(population.simulate_audits(20, 1)[0], ALL_DOMAINS, CLASS_SETS)
    assert values == pytest.approx(population.truth.sum(0))
    assert (lows < values - 20).all()
    assert (highs > values + 20).all()


def test_extrapolated_tile_count_reaches_the_precision():
    population = Population(600, [RARE_SECOND_CLASS] * 2, missed_rate=[1, 0])

    def measure_margin(tile_count):
        fits = population.simulate_audits(tile_count, 30)
        values, lows, highs = np.mean([intervals.estimate_counts(fit, ALL_DOMAINS, CLASS_SETS) for fit in fits], 0)
        return (highs - lows)[0] / 2 / values[0]

    required_count = intervals.extrapolate_tile_count(measure_margin(30), 0.02, 30, 600)
    assert measure_margin(required_count) == pytest.approx(0.02, rel=0.15)


def test_frame_covers_tissue_and_predictions_but_no_glass_or_artefact():
    labels = np.zeros((25, 100), np.uint8)  # a quarter of the resolution
    labels[:, :50] = ANALYSED
    labels[:, 20:30] = EXCLUSION_LABELS["ink"]
    area = CountingArea.from_result((100, 400), TissueMap(labels), None)
    nuclei = {"x": np.array([390.2, 10]), "y": np.array([5, 5.0]), "class": np.array(["a", "b"]), "score": np.ones(2)}
    frame = ImageFrame.from_predictions(area, nuclei, ["a"], radius_px=2 / 3)
    boxes = [frame.get_box(index) for index in range(len(frame.tile_ids))]
    assert {left for left, *_ in boxes} == {0, 20, 40, 60, 120, 140, 160, 180, 380}
    assert frame.nuclei_xy[frame.get_nucleus_slice(boxes.index((380, 0, 400, 20)))].tolist() == [[390, 5]]
    assert frame.class_indices.tolist() == [-1, 0]
    assert area.find_zone_indices(np.array([[79, 0], [80, 0]])).tolist() == [0, NO_ZONE]
    assert area.clip_to_tile(0, (70, 0, 90, 20)).bounds == (70, 0, 80, 20)
    assert compute_sampling_weights([frame], 1)[0].min() > 0.3


def test_only_the_nearest_click_moves_onto_a_nucleus():
    clicks_xy = np.array([[12, 10], [14, 10], [60, 10]])
    snapped_xy = snap_clicks_to_nuclei(clicks_xy, np.array([[10, 10], [40, 10]]), radius_px=5)
    assert snapped_xy.tolist() == [[10, 10], [14, 10], [60, 10]]
