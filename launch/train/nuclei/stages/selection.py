"""Model selection after fine-tuning: the new detector is delivered only if it is better than the starting one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.splits import sample_subset
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.train.nuclei.snapshot import DetectorSnapshot
from dotseg.launch.train.nuclei.stages.detection import (
    DetectionsByImage,
    apply_calibration,
    detect_in_images,
    fit_calibration,
)
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.comparison import PairedScores, compare_detections, is_improvement, should_deliver

_MAX_TRAINING_IMAGES, _MAX_TRAINING_CLICKS = 30, 1000  # that both models are scored on
_MIN_COMPLETE_CLICKS = 100
SPARSE_CLICKS_COMPARISON = {
    "delivered": "starting",
    "reason": "The starting model's detector is kept, as only scattered nuclei are clicked. "
    "To fine-tune it, click every nucleus in a few tiles or regions.",
    "validation": None,
    "training": None,
}


def should_skip_fine_tuning(pretrained: DetectorSnapshot | None, data: ImageSet, config: NucleiConfig) -> bool:
    """Return whether the clicks are too sparse to train or score a detector, so that `pretrained` is delivered."""
    rows = zip(data.annotated_images, data.class_counts, strict=True)
    complete_count = sum(counts.total() for image, counts in rows if not image.has_sparse_clicks)
    if not pretrained or complete_count >= min(_MIN_COMPLETE_CLICKS, data.nucleus_count / 2):
        return False
    return not _find_fallback_obstacle(pretrained, data, config)


def select_detector(
    fine_tuned: DetectorSnapshot, pretrained: DetectorSnapshot, data: ImageSet, config: NucleiConfig
) -> tuple[DetectorSnapshot, dict[str, Any]]:
    """Score detectors on the same clicks, and move from `pretrained` only as far as those support.

    The average of both models' weights is preferred to `fine_tuned`, and `pretrained` to either, unless the less
    preferred one is clearly better.

    Returns:
        The detector to deliver, and the result's `comparison`: `delivered`, `reason`, whether the fine-tuned weights
        were `averaged`, and the `validation` and `training` scores.
    """
    training_images, validation_images = (
        [image for image in images if not image.has_sparse_clicks]
        for images in data.split_train_validation(config.validation_share, config.seed)
    )
    training_images = _sample_training_images(training_images, data)

    def detect_nuclei(detector: DetectorSnapshot, name: str) -> DetectionsByImage:
        load = partial(detector.load_detector, config.hardware)
        images = [*validation_images, *training_images]
        results = detect_in_images(load, detector.result, images, data, f"Scoring the {name} model", config.hardware)
        calibration = Calibration(**detector.result["calibration"])
        if detector is not pretrained:
            calibration = fit_calibration({image: results[image] for image in validation_images}, detector.result)
        return apply_calibration(results, calibration)

    def compare_results(*results: DetectionsByImage) -> tuple[PairedScores | None, PairedScores | None]:
        return _compare_on_images(validation_images, *results), _compare_on_images(training_images, *results)

    candidate = fine_tuned
    candidate_results = detect_nuclei(fine_tuned, "fine-tuned")
    if _can_average(data, config):
        averaged = fine_tuned.average_with(pretrained)
        averaged_results = detect_nuclei(averaged, "averaged")
        if not is_improvement(*compare_results(averaged_results, candidate_results)):
            candidate, candidate_results = averaged, averaged_results

    validation, training = compare_results(detect_nuclei(pretrained, "starting"), candidate_results)
    is_delivered = should_deliver(validation, training, has_true_outlines=data.kind == "masks")
    reason = "The fine-tuned model is delivered"
    if not is_delivered and (obstacle := _find_fallback_obstacle(pretrained, data, config)):
        is_delivered = True
        reason += f", though it is not clearly better, since {obstacle}"
    elif not is_delivered:
        reason = "The starting model's detector is kept, as fine-tuning did not clearly improve it"
    scores = {"validation": validation, "training": training}
    sentences = [reason, *(paired.format_scores(kind) for kind, paired in scores.items() if paired)]
    comparison = {
        "delivered": "fine-tuned" if is_delivered else "starting",
        "reason": ". ".join(sentences) + ".",
        "averaged": candidate is not fine_tuned,
        **{kind: paired and paired._asdict() for kind, paired in scores.items()},
    }
    return candidate if is_delivered else pretrained, comparison


def _compare_on_images(
    images: Sequence[AnnotatedImage], first: DetectionsByImage, second: DetectionsByImage
) -> PairedScores | None:
    return compare_detections(
        (
            first[image].clicks,
            first[image].detections,
            second[image].detections,
            image.get_annotated_mask(first[image].image_shape),
        )
        for image in images
    )


def _can_average(data: ImageSet, config: NucleiConfig) -> bool:
    """Averaging would weaken what detection F1 cannot show: outlines from true masks, and a class head."""
    classes = config.get_detector_classes(data.classes)
    return data.kind == "clicks" and (len(classes) == 1 or config.has_classifier(classes))


def _sample_training_images(images: Sequence[AnnotatedImage], data: ImageSet) -> list[AnnotatedImage]:
    """Return a seeded sample of `images`, preferably of those that the pretrained model has not seen."""
    new_images = [image for image in images if image in data.new_sample_counts] or images
    image_count = math.ceil(_MAX_TRAINING_CLICKS * len(data.annotated_images) / data.nucleus_count)
    return sample_subset(new_images, min(image_count, _MAX_TRAINING_IMAGES))


def _find_fallback_obstacle(pretrained: DetectorSnapshot, data: ImageSet, config: NucleiConfig) -> str | None:
    """Return why the pretrained detector cannot replace the fine-tuned one, if it cannot."""
    if not config.select_model:
        return "`select_model` is false"
    if pretrained.has_legacy_preprocessing:
        return "the starting model reads images as an older dotseg did"
    classes = config.get_detector_classes(data.classes)
    if not (config.has_classifier(classes) or pretrained.can_predict_classes(classes)):
        return "the starting model has other classes"
    return None
