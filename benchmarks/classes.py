"""The starter's mean class F1 on BRCA-M2C by the number of labels, and the coverage of count intervals.

python -m benchmarks.classes BRCA_M2C
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance, compute_centroids
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.inference.nuclei.detectors import load_feature_extractor
from dotseg.launch.runs.loading import open_nuclei_model
from dotseg.postprocess.nuclei.classifier import LinearClassifier, NucleusFeatures
from dotseg.postprocess.nuclei.classifier_fit import UNLABELLED, LabelledFeatures, fit_classifier
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores, match_clicks
from dotseg.postprocess.nuclei.verdicts import MIN_INTERVAL_SLIDES, CountError

CLASSES = ["epithelial", "lymphocyte", "stromal"]
ZOOM = 1.3125  # the median of the starter's estimates on training images
TILE_PX = 256
SEED_COUNT = 5


class Image(NamedTuple):
    """One image's clicks, and all its detections with calibrated scores."""

    clicks: Clicks
    detections: list[Instance]
    features: NucleusFeatures
    shape_hw: tuple[int, ...]


def extract_images(directory: Path) -> list[Image]:
    """Run the starter on each image of a split."""
    starter = open_nuclei_model(Path("starter"))
    extractor = load_feature_extractor(starter.directory, Hardware())
    images = []
    for annotated_image in match_images_with_clicks(directory / "images", directory / "clicks"):
        pixels, clicks = annotated_image.read_with_clicks()
        detections, features = extractor.extract_features(pixels, ZOOM)
        images.append(Image(clicks, starter.calibration.calibrate_detections(detections), features, pixels.shape[:2]))
    return images


def sample_spread_labels(images: Sequence[Image], rng: np.random.Generator) -> list[np.ndarray]:
    """Return each image's mask of 300 clicks that are drawn from all images."""
    stop_indices = np.cumsum([len(image.clicks) for image in images])
    return np.split(rng.permutation(stop_indices[-1]) < 300, stop_indices[:-1])


def sample_tile_labels(images: Sequence[Image], rng: np.random.Generator) -> list[np.ndarray]:
    """Return each image's mask of the clicks in random tiles, one per image, until there are 900."""
    masks = [np.zeros(len(image.clicks), bool) for image in images]
    for index in rng.permutation(len(images)):
        corner_xy = rng.integers(np.subtract(images[index].shape_hw[::-1], TILE_PX).clip(0) + 1)
        masks[index] = ((images[index].clicks.points_xy - corner_xy) // TILE_PX == 0).all(1)
        if sum(map(np.sum, masks)) >= 900:
            break
    return masks


def label_detections(image: Image, click_mask: np.ndarray, group: str) -> LabelledFeatures:
    """Give each detection the class of its click, among those in `click_mask`."""
    clicks = image.clicks.select_by_mask(click_mask)
    indices = match_clicks(clicks.points_xy, image.detections, compute_centroids(image.detections), image.shape_hw)
    return LabelledFeatures(image.features, np.array([*map(CLASSES.index, clicks.classes), UNLABELLED])[indices], group)


def count_test_nuclei(classifier: LinearClassifier, images: Sequence[Image], min_score: float) -> np.ndarray:
    """Return the (classes, images, 3) numbers of clicks, predictions and matches within 6 px."""
    scores = ClickScores(max_distance_px=6)
    for index, image in enumerate(images):
        rows = zip(image.detections, classifier.predict_classes(image.features)[0], strict=True)
        nuclei = [replace(nucleus, category=CLASSES[label]) for nucleus, label in rows if nucleus.score >= min_score]
        scores.add_image(str(index), image.clicks, nuclei, np.ones(image.shape_hw, bool))
    return np.array(list(scores.get_class_counts(CLASSES).values()))


def simulate_coverage(counts: np.ndarray) -> float:
    """Return how often an interval from random rows of (images, 3) `counts` covers another row's clicks."""
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(1000):
        (clicked, predicted, _), *rows = rng.permutation(counts)[: MIN_INTERVAL_SLIDES + 1]
        all_clicked, all_predicted, all_matched = np.transpose(rows)
        interval = CountError(all_clicked, all_predicted, all_matched, np.arange(len(rows))).compute_interval(predicted)
        is_covered.append(interval is not None and interval[0] <= clicked <= interval[1])
    return float(np.mean(is_covered))


def main(directory: Path) -> None:
    """Print a line for each way of labelling and each seed, and then the coverage of the model from all labels."""
    training_images, test_images = extract_images(directory / "train"), extract_images(directory / "test")
    min_score = open_nuclei_model(Path("starter")).min_score
    samples = [
        (name, sample_labels(training_images, np.random.default_rng(seed)))
        for name, sample_labels in (("300 spread", sample_spread_labels), ("900 in tiles", sample_tile_labels))
        for seed in range(SEED_COUNT)
    ]
    for name, masks in [*samples, ("all", [np.ones(len(image.clicks), bool) for image in training_images])]:
        labelled = [label_detections(training_images[i], mask, str(i)) for i, mask in enumerate(masks) if mask.any()]
        start_s = time.process_time()
        classifier = fit_classifier(labelled, CLASSES).classifier
        fit_s = time.process_time() - start_s
        counts = count_test_nuclei(classifier, test_images, min_score)
        clicked, predicted, matched = counts.sum(1).T
        f1, bias = 2 * matched / (clicked + predicted), predicted / clicked - 1
        print(f"{name}: mean F1 {f1.mean():.3f} {f1.round(3)}, count bias {bias.round(2)}, fit in {fit_s:.2f} CPU s")
    print("coverage", dict(zip(CLASSES, map(simulate_coverage, counts), strict=True)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
