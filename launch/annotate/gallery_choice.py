"""Active learning of classes: refitting the classifier to the gallery's labels, and choosing the next nucleus."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from dotseg.launch.annotate.gallery_labels import ImageLabels, Pixel
from dotseg.launch.annotate.gallery_pool import PoolTile
from dotseg.postprocess.nuclei.classifier import LinearClassifier
from dotseg.postprocess.nuclei.classifier_fit import UNLABELLED, LabelledFeatures, fit_classifier
from dotseg.postprocess.nuclei.verdicts import CountError

Nucleus = tuple[str, Pixel]  # an image name, and the centroid's pixel
_TURNS = ("random", "rare", "uncertain")
_TILES_PER_CHOICE = 4
_MIN_LABELS_PER_CLASS = 2


class GalleryFit(NamedTuple):
    """What the labels have taught so far.

    Attributes:
        classifier: None until two classes have labels.
        label_counts: (K,) of the labels that lie on a detection.
        labelled_values: (M, F) features of those detections.
        errors: Each class's cross-validation errors.
    """

    classifier: LinearClassifier | None
    label_counts: np.ndarray
    labelled_values: np.ndarray
    errors: dict[str, CountError]


def fit_gallery_classifier(
    tiles: Sequence[PoolTile], labels_by_image: Mapping[str, ImageLabels], classes: Sequence[str]
) -> GalleryFit | None:
    """Fit a classifier to the labels in `tiles`. Returns None if there are none."""
    images = [
        LabelledFeatures(tile.features, _match_labels(tile, labels_by_image[tile.name], classes), tile.name)
        for tile in tiles
        if tile.name in labels_by_image
    ]
    if not any((image.labels != UNLABELLED).any() for image in images):
        return None
    values = np.concatenate([image.features.values[image.labels != UNLABELLED] for image in images])
    labels = np.concatenate([image.labels[image.labels != UNLABELLED] for image in images])
    label_counts = np.bincount(labels, minlength=len(classes))
    if np.count_nonzero(label_counts >= _MIN_LABELS_PER_CLASS) < 2:
        return GalleryFit(None, label_counts, values, {})

    fit = fit_classifier(images, classes)
    errors = {}
    for index, name in enumerate(classes):
        is_labelled = labels == index
        is_predicted = fit.predicted_indices == index
        clicked, predicted, matched = np.sum([[is_labelled], [is_predicted], [is_labelled & is_predicted]], 2)
        errors[name] = CountError(clicked, predicted, matched, groups=np.zeros(1, int), is_held_out=False)
    return GalleryFit(fit.classifier, label_counts, values, errors)


def _match_labels(tile: PoolTile, labels: ImageLabels, classes: Sequence[str]) -> np.ndarray:
    """Return each detection's class index. A label belongs to the nearest centroid within one radius."""
    class_indices = {name.casefold(): index for index, name in enumerate(classes)}
    matched_labels = np.full(len(tile.pixels), UNLABELLED)
    left, top, right, bottom = tile.box
    for (x, y), name in labels.items():
        if left <= x < right and top <= y < bottom and tile.pixels:
            distances_px = np.linalg.norm(np.subtract(tile.pixels, (x, y)), axis=1)
            nearest = distances_px.argmin()
            if np.pi * distances_px[nearest] ** 2 < tile.detections[nearest].area:
                matched_labels[nearest] = class_indices.get(name.casefold(), UNLABELLED)
    return matched_labels


def select_nucleus(
    tiles: Sequence[PoolTile], taken: Collection[Nucleus], fit: GalleryFit | None, rng: np.random.Generator
) -> Nucleus | None:
    """Choose a nucleus that is not `taken`, from the images with the fewest taken ones, or None if none is left.

    The choices alternate between a random nucleus, one of the class with the fewest labels, and an uncertain one.
    """
    taken_counts = Counter(name for name, _ in taken)
    shuffled_tiles = [tiles[index] for index in rng.permutation(len(tiles))]
    turn = _TURNS[len(taken) % len(_TURNS)]
    scored_nuclei = []
    for tile in sorted(shuffled_tiles, key=lambda tile: taken_counts[tile.name]):
        is_free = tile.is_candidate & np.array([(tile.name, pixel) not in taken for pixel in tile.pixels], bool)
        if not is_free.any():
            continue
        scores = np.where(is_free, _score_nuclei(tile, turn, fit, rng), -np.inf)
        scored_nuclei.append((scores.max(), (tile.name, tile.pixels[scores.argmax()])))
        if len(scored_nuclei) == _TILES_PER_CHOICE:
            break
    return max(scored_nuclei)[1] if scored_nuclei else None


def _score_nuclei(tile: PoolTile, turn: str, fit: GalleryFit | None, rng: np.random.Generator) -> np.ndarray:
    """Return the (N,) priority of a tile's detections. A class without labels is sought far from all labels."""
    values = tile.features.values
    if turn == "random" or fit is None:
        return rng.random(len(values))
    if fit.classifier is None or (turn == "rare" and fit.label_counts.min() < _MIN_LABELS_PER_CLASS):
        variances = np.vstack([values, fit.labelled_values]).var(0) + 1e-6
        return np.asarray(cdist(values, fit.labelled_values, "seuclidean", V=variances).min(1))
    _, probabilities = fit.classifier.predict_classes(tile.features)
    if turn == "rare":  # the Gumbel noise draws a nucleus in proportion to its probability
        return np.log(probabilities[:, fit.label_counts.argmin()] + 1e-9) + rng.gumbel(size=len(values))
    second, first = np.sort(probabilities, 1)[:, -2:].T
    return np.asarray(second - first)
