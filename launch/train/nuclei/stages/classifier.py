"""The classifier stage: a copy of a dense detector, with a linear classifier fitted to the labelled nuclei."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import CLASSIFIER_FILE, DENSE_FILE, HISTORY_FILE, TRACER_FILE, WEIGHTS_FILE
from dotseg.core.files import write_json
from dotseg.core.nuclei.instances import compute_centroids
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.splits import sample_subset
from dotseg.inference.nuclei.classification import FeatureExtractor
from dotseg.inference.nuclei.detectors import load_detector, load_feature_extractor, read_dense_spec
from dotseg.inference.workers import map_in_threads
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.stages.detection import compute_image_zoom
from dotseg.lightning_modules.nuclei.int8 import GRAPH_FILENAMES
from dotseg.postprocess.nuclei.calibration import Calibration, compute_calibration_error
from dotseg.postprocess.nuclei.classifier_fit import UNLABELLED, ClassifierFit, LabelledFeatures, fit_classifier
from dotseg.postprocess.nuclei.metrics.clicks import match_clicks

_DETECTOR_FILES = (WEIGHTS_FILE, DENSE_FILE, TRACER_FILE, HISTORY_FILE, *GRAPH_FILENAMES)
_SCALE_IMAGE_COUNT = 7
_CONTEXT_PX = 96  # around the labels, in working pixels
# An image is skipped once each of its classes has this many labels, or the smaller number after the deadline.
_ENOUGH_LABELS, _MIN_LABELS = 10_000, 100


class _LabelledImage(NamedTuple):
    features: LabelledFeatures
    click_counts: np.ndarray  # (K,), including the clicks without a detection
    is_above_threshold: np.ndarray  # for each labelled detection


def fit_classifier_stage(
    stage: Stage,
    detector_directory: Path,
    detector_result: Mapping[str, Any],
    data: ImageSet,
    config: NucleiConfig,
    deadline: float | None = None,
) -> dict[str, Any]:
    """Write a complete model into `stage`, with a classifier that is fitted to the training images of `data`.

    Returns:
        `detector_result` with the new `classes`, a description of the `classifier` and its `cross_validation` counts.

    Raises:
        DotsegError: If fewer than two clicks lie on a detected nucleus.
    """
    training_images, _ = data.split_train_validation(config.validation_share, config.seed)
    result = copy_detector(detector_directory, detector_result, stage.directory, training_images, data, config)
    extractor = load_feature_extractor(stage.directory, config.hardware, config.classifier.encoder)
    extract = partial(_extract_labelled_image, extractor, result, data, config)
    selected_images = _iterate_useful_images(training_images, data, deadline)
    images = list(map_in_threads(extract, selected_images, len(training_images)))
    labels = np.concatenate([image.features.labels for image in images])
    labels = labels[labels != UNLABELLED]
    if len(labels) < 2:
        raise DotsegError(
            f"{training_images[0].annotation_path.parent}: only {len(labels)} of its clicks lie on a nucleus that the "
            "model detects; see `dotseg nuclei check`, and check the pixel size"
        )

    fit = fit_classifier([image.features for image in images], data.classes, config.classifier.encoder)
    write_json(stage.directory / CLASSIFIER_FILE, fit.classifier.model_dump(), indent=None)
    _, group_indices = np.unique([image.features.group for image in images], return_inverse=True)
    is_correct = fit.probabilities.argmax(1) == labels
    return result | {
        "classes": data.classes,
        "cross_validation": {"counts": _count_predictions(images, labels, fit), "count_groups": group_indices.tolist()},
        "classifier": {
            "encoder": config.classifier.encoder,
            "label_counts": {name: int((labels == index).sum()) for index, name in enumerate(data.classes)},
            "slides": int(group_indices.max()) + 1,
            "calibration_error": compute_calibration_error(fit.probabilities.max(1), is_correct),
        },
    }


def copy_detector(
    source_directory: Path,
    source_result: Mapping[str, Any],
    directory: Path,
    images: Sequence[AnnotatedImage],
    data: ImageSet,
    config: NucleiConfig,
) -> dict[str, Any]:
    """Copy a dense detector without its classifier, and return its result.

    A detector that estimates each image's scale gets the median scale of `images` instead. Size tells classes apart,
    and an estimate would enlarge an image of lymphocytes until they look like tumour cells.
    """
    (directory / CLASSIFIER_FILE).unlink(missing_ok=True)
    for name in _DETECTOR_FILES:
        if (source_directory / name).exists():
            shutil.copyfile(source_directory / name, directory / name)
    if not source_result.get("finds_its_scale"):
        return {**source_result, "um_per_px": source_result.get("um_per_px") or data.um_per_px}
    detector = load_detector(directory, config.hardware)
    scales = [
        compute_image_zoom(detector, source_result, image.read_image(), data.get_um_per_px(image))
        / data.get_zoom(image)
        for image in sample_subset(images, _SCALE_IMAGE_COUNT)
    ]
    scale = detector.scale * float(np.median(scales))
    write_json(directory / DENSE_FILE, read_dense_spec(directory).model_dump() | {"scale": scale})
    return {**source_result, "finds_its_scale": False, "um_per_px": data.um_per_px, "radius_px": RADIUS_PX / scale}


def _iterate_useful_images(
    images: Sequence[AnnotatedImage], data: ImageSet, deadline: float | None
) -> Iterator[AnnotatedImage]:
    """Yield, in a seeded random order, the images that have a class which needs more labels."""
    counts_by_image = dict(zip(data.annotated_images, data.class_counts, strict=True))
    shuffled_images = [images[index] for index in np.random.RandomState(0).permutation(len(images))]
    totals: Counter[str] = Counter()
    for image in iterate_with_progress(shuffled_images, f"Extracting the features of {len(images)} images"):
        required_count = _MIN_LABELS if deadline and time.time() > deadline else _ENOUGH_LABELS
        if any(totals[name] < required_count for name in counts_by_image[image]):
            totals += counts_by_image[image]
            yield image


def _extract_labelled_image(
    extractor: FeatureExtractor, result: Mapping[str, Any], data: ImageSet, config: NucleiConfig, image: AnnotatedImage
) -> _LabelledImage:
    """Detect the nuclei around an image's clicks, and give each clicked detection the class of its click."""
    pixels, clicks = image.read_with_clicks()
    zoom = compute_image_zoom(extractor.detector, result, pixels, data.get_um_per_px(image))
    margin_px = round(_CONTEXT_PX / (zoom * extractor.detector.scale))
    left, top = (clicks.points_xy.min(0) - margin_px).clip(0)
    right, bottom = clicks.points_xy.max(0) + margin_px + 1
    pixels = pixels[top:bottom, left:right]
    detections, features = extractor.extract_features(pixels, zoom)

    class_indices = {name.casefold(): index for index, name in enumerate(data.classes)}
    click_labels = np.array([class_indices[name.casefold()] for name in clicks.classes])
    points_xy = clicks.points_xy - (left, top)
    click_indices = match_clicks(points_xy, detections, compute_centroids(detections), pixels.shape[:2])
    labels = np.where(click_indices >= 0, click_labels[click_indices], UNLABELLED)

    calibration = Calibration(**result["calibration"])
    min_score = calibration.min_score if config.min_score is None else config.min_score
    scores = calibration(np.array([nucleus.score for nucleus in detections]))
    return _LabelledImage(
        LabelledFeatures(features, labels, data.groups[data.annotated_images.index(image)]),
        np.bincount(click_labels, minlength=len(data.classes)),
        scores[labels != UNLABELLED] >= min_score,
    )


def _count_predictions(
    images: Sequence[_LabelledImage], labels: np.ndarray, fit: ClassifierFit
) -> dict[str, list[list[int]]]:
    """Count, by class, each image's clicks, and its out-of-fold predictions and matches at those clicks."""
    is_above_threshold = [image.is_above_threshold for image in images]
    image_indices = np.repeat(np.arange(len(images)), list(map(len, is_above_threshold)))
    is_kept = np.concatenate(is_above_threshold)
    counts = {}
    for index, name in enumerate(fit.classifier.classes):
        is_predicted = is_kept & (fit.predicted_indices == index)
        predicted = np.bincount(image_indices[is_predicted], minlength=len(images))
        matched = np.bincount(image_indices[is_predicted & (labels == index)], minlength=len(images))
        clicked = [image.click_counts[index] for image in images]
        counts[name] = np.column_stack([clicked, predicted, matched]).tolist()
    return counts
