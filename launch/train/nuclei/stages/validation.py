"""The validation stage: scoring a detector against held-out clicks, and calibrating its scores."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.inference.nuclei.detectors import load_detector
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.report.artifacts import Figure, save_figures
from dotseg.launch.report.nuclei_figures import draw_error_figure, log_overlay, select_worst_images
from dotseg.launch.report.tracking import Tracker, open_wandb_run
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.stages.detection import (
    DetectionsByImage,
    apply_calibration,
    detect_in_images,
    fit_calibration,
    match_to_clicks,
)
from dotseg.launch.train.nuclei.stages.detector import build_detector_tags
from dotseg.postprocess.nuclei.calibration import compute_calibration_error
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores


def validate_detector(stage: Stage, detector_directory: Path, data: ImageSet, config: NucleiConfig) -> dict[str, Any]:
    """Fit the detector's score calibration on the validation images, and score it there at the resulting threshold.

    Returns:
        The stage's result: `scores`, `calibration`, `min_score`, the per-class `counts` of each image, those
        images' `count_groups`, the `confusion` matrix and, after fine-tuning, the detector stage's `comparison`.
    """
    detector_result = Stage(detector_directory).record["result"]
    raw_results = _detect_validation_images(detector_directory, data, config)
    calibration = fit_calibration(raw_results, detector_result)
    min_score = calibration.min_score if config.min_score is None else config.min_score
    results = apply_calibration(raw_results, calibration.model_copy(update={"min_score": min_score}))
    matches = match_to_clicks(results)
    metrics = matches.compute_metrics() if matches.click_count else {}
    raw_matches = match_to_clicks(raw_results)
    probabilities = calibration(np.array(raw_matches.scores))
    metrics["calibration_error"] = compute_calibration_error(probabilities, np.array(raw_matches.hits, bool))

    group_by_image = dict(zip(data.annotated_images, data.groups, strict=True))
    _, group_indices = np.unique([group_by_image[image] for image in results], return_inverse=True)
    classes = config.get_detector_classes(data.classes)
    with open_wandb_run(stage.directory, "validation", config, **build_detector_tags(data, config)) as tracker:
        tracker.log_scores(metrics)
        save_figures(stage.directory, _draw_worst_images(results, matches, classes, tracker))
    return {
        "scores": metrics,
        "calibration": calibration.model_dump(),
        "min_score": min_score,
        "counts": matches.get_class_counts(classes),
        "count_groups": group_indices.tolist(),
        "has_sparse_clicks": any(image.has_sparse_clicks for image in results),
        "confusion": matches.compute_confusion_matrix(classes),
        **{key: detector_result[key] for key in {"comparison"} & detector_result.keys()},
    }


def _detect_validation_images(detector_directory: Path, data: ImageSet, config: NucleiConfig) -> DetectionsByImage:
    _, images = data.split_train_validation(config.validation_share, config.seed)
    load = partial(load_detector, detector_directory, config.hardware)
    title = f"Validating the detector on {len(images)} held-out images"
    results = detect_in_images(load, Stage(detector_directory).record["result"], images, data, title, config.hardware)
    if not config.merge_classes:
        return results
    return {
        image: result._replace(clicks=Clicks(result.clicks.points_xy, [DEFAULT_CLASS] * len(result.clicks)))
        for image, result in results.items()
    }


def _draw_worst_images(
    results: DetectionsByImage, matches: ClickScores, classes: list[str], tracker: Tracker
) -> list[Figure]:
    images_by_name = {annotated_image.name: annotated_image for annotated_image in results}
    figures = []
    for name in select_worst_images(matches):
        annotated_image = images_by_name[name]
        image = annotated_image.read_image()
        result = results[annotated_image]
        figures.append(draw_error_figure(annotated_image, image, result.clicks, result.detections, matches, classes))
        log_overlay(tracker, "predictions", image, {"prediction": result.detections})
    return figures
