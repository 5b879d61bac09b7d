from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import mannwhitneyu

from dotseg.core.nuclei.instances import Instance, extract_instances
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco
from dotseg.postprocess.nuclei.metrics.maps import THRESHOLDS_NATS, score_entropy_map
from dotseg.postprocess.nuclei.metrics.matching import DETECTION_IOUS, compute_detection_rates
from dotseg.postprocess.nuclei.metrics.summary import InstanceScores


def score_labels(*pairs):
    scores = InstanceScores()
    for number, (truth, prediction) in enumerate(pairs):
        scores.add_image(
            str(number),
            extract_instances(truth),
            truth.shape,
            extract_instances(prediction),
            extract_instances(prediction),
        )
    return scores.compute_metrics()


def test_instance_metrics_match_hand_computed_values():
    truth = np.array([[1, 1, 1, 1, 0, 2, 2, 2, 0, 3, 0, 0]])
    prediction = np.array([[5, 5, 5, 0, 0, 0, 0, 6, 6, 0, 0, 7]])
    result = score_labels((truth, prediction))
    assert result["dice"] == pytest.approx(2 * 4 / (8 + 6))
    assert result["aji"] == pytest.approx((3 + 1) / (4 + 4 + 1 + 1))
    assert result["pq"] == pytest.approx(0.75 / 3)
    assert result["f1"] == result["detection_rate"] == pytest.approx(1 / 3)


@given(st.integers(0, 1000))
def test_pq_and_aji_match_their_definitions(blobs, seed):
    truth, prediction = blobs(seed, 8, (40, 50)), blobs(seed, 8, (40, 50), shake=1.5)
    true, predicted = ([labels == i for i in np.unique(labels[labels > 0])] for labels in (truth, prediction))
    matched, overlap, union, used = 0, 0, 0, set()
    for nucleus in true:
        iou, common, _, j = max(
            ((nucleus & p).sum() / (nucleus | p).sum(), (nucleus & p).sum(), -j, j) for j, p in enumerate(predicted)
        )
        matched += iou * (iou > 0.5)
        overlap += common
        union += (nucleus | predicted[j]).sum() if common else nucleus.sum()
        used |= {j} if common else set()
    union += sum(p.sum() for j, p in enumerate(predicted) if j not in used)
    result = score_labels((truth, prediction))
    assert result["pq"] == pytest.approx(2 * matched / (len(true) + len(predicted)))
    assert result["aji"] == pytest.approx(overlap / union)


def test_identical_labels_with_sparse_ids_score_one():
    labels = np.kron(np.arange(1, 401).reshape(20, 20) * 10**7, np.pad(np.ones((8, 8), int), 2))
    result = score_labels((labels, labels))
    assert [result[name] for name in ("pq", "aji", "detection_rate", "box_ap", "mask_ap")] == [1] * 5


def test_empty_images_are_excluded_from_means_but_count_in_ap():
    one, none = np.pad(np.ones((3, 3), int), 2), np.zeros((7, 7), int)
    result = score_labels((none, one), (one, one), (none, none))
    assert (result["images"], result["pq"], result["box_ap50"]) == (1, 1, 0.5)
    assert [row["pq"] for row in result["per_image"].values()] == [0, 1, 1]


def test_bpq_and_mpq_average_over_classes_then_images_then_tissues():
    def make_row(*classes):
        return [Instance(2 * x, 0, np.ones((1, 1), bool), 1.0, name) for x, name in enumerate(classes) if name]

    scores = InstanceScores({"a": "skin", "b": "skin", "c": "lung", "empty": "lung"})
    images = {
        "a": (make_row("x", "x", "y"), make_row("X", "y", "y")),  # PQ 2/3 for both classes
        "b": (make_row("x"), make_row("x", "z")),  # z is not in the truth, so it lowers bPQ alone
        "c": (make_row("y"), []),
        "empty": ([], make_row("x")),
    }
    for name, (true, prediction) in images.items():
        scores.add_image(name, true, (1, 6), prediction, prediction)
    assert scores.compute_metrics()["bpq"] == pytest.approx((1 + 2 / 3) / 2 / 2)
    assert scores.compute_metrics()["mpq"] == pytest.approx((2 / 3 + 1) / 2 / 2)
    assert "mpq" not in score_labels((np.ones((2, 2), int), np.ones((2, 2), int)))


def test_instance_metrics_are_zero_without_predictions(blobs):
    result = score_labels((blobs(0), blobs(0) * 0))
    assert [result[name] for name in ("dice", "aji", "pq", "detection_rate", "box_ap", "mask_ap")] == [0] * 6


def test_detection_rate_matches_boxes_one_to_one():
    square = np.ones((10, 10), bool)
    rates = compute_detection_rates([Instance(0, 0, square), Instance(2, 0, square)], [Instance(1, 0, square)])
    assert (DETECTION_IOUS[0], DETECTION_IOUS[-1]) == (0.25, 0.75)
    assert rates.tolist() == [0.5] * 11


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_matches_pycocotools(tmp_path, blobs, seed):
    rng = np.random.default_rng(seed)
    scores = InstanceScores()
    truths, predictions = [], []
    for number, count in enumerate((130, 20, 0)):
        shape = (200, 220)
        truth = blobs(seed + number, count, shape)
        candidates = [
            i for shake in (0.5, 1.5) for i in extract_instances(blobs(seed + number, count + 5, shape, shake))
        ]
        candidates = [replace(i, score=round(rng.random(), 1)) for i in candidates]  # with ties and duplicates
        scores.add_image(str(number), extract_instances(truth), shape, [], candidates)
        truths.append(CocoImage(f"{number}.png", shape, extract_instances(truth)))
        predictions.append(CocoImage(f"{number}.png", shape, candidates))
    write_coco(tmp_path / "truth.json", truths)
    write_coco(tmp_path / "predictions.json", predictions)

    for kind, iou_type in (("box", "bbox"), ("mask", "segm")):
        reference = COCOeval(COCO(tmp_path / "truth.json"), COCO(tmp_path / "predictions.json"), iou_type)
        reference.params.maxDets = [10_000]
        reference.evaluate()
        reference.accumulate()
        by_iou = reference.eval["precision"][:, :, 0, 0, 0].mean(1)
        assert 0.1 < by_iou[0] < 0.9
        measured = [scores.compute_metrics()[f"{kind}_{name}"] for name in ("ap", "ap50", "ap75")]
        assert measured == pytest.approx([by_iou.mean(), by_iou[0], by_iou[5]], abs=1e-9)


@given(st.integers(0, 1000))
def test_map_scores_match_threshold_search_and_mann_whitney_statistic(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random((12, 12)) < 0.3
    entropy = (rng.integers(0, 8, truth.shape) + 3 * truth) / 16

    def compute_dice(chosen):
        return 2 * (chosen & truth).sum() / (chosen.sum() + truth.sum())

    result = score_entropy_map(entropy, truth)
    assert result.peak_dice == pytest.approx(max(compute_dice(entropy >= level) for level in np.unique(entropy)))
    assert result.dice_curve == pytest.approx([compute_dice(entropy > level) for level in THRESHOLDS_NATS])
    wins = mannwhitneyu(entropy[truth], entropy[~truth]).statistic
    assert result.auroc == pytest.approx(wins / truth.sum() / (~truth).sum())
