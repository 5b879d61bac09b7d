"""Running a dense or MMDetection detector on annotated images, at the scale that prediction would use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.inference.nuclei.detectors import Detector, detect_without_overlaps
from dotseg.inference.nuclei.probes import PROBE_PX, estimate_scale
from dotseg.launch.distributed.shards import PerRankResource, map_across_ranks
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores

_FINE_TUNING_PRIOR_WEIGHT = 10  # as much as about 200 validation detections
# As for the starter: uncertain detections have poor outlines, so PQ peaks above the threshold that maximises F1.
_FINE_TUNING_THRESHOLD_FACTOR = 4 / 3


class ImageDetections(NamedTuple):
    """One image's clicks, and its non-overlapping detections."""

    clicks: Clicks
    detections: list[Instance]
    image_shape: tuple[int, ...]


DetectionsByImage = Mapping[AnnotatedImage, ImageDetections]


def compute_image_zoom(
    detector: Detector, detector_result: Mapping[str, Any], image: np.ndarray, um_per_px: float | None
) -> float:
    """Compute the `zoom` of `detector.detect` for an (H, W, 3) uint8 image whose pixel size is `um_per_px`.

    Args:
        detector_result: The result of the detector's stage, with its `finds_its_scale` and `um_per_px`.
    """
    if detector_result.get("finds_its_scale"):
        reader = open_image_reader(image, keep_rgb=True)
        return estimate_scale(reader, reader.overview.select_textured_positions(2, PROBE_PX), detector, um_per_px)
    model_um_per_px = detector_result.get("um_per_px")
    return um_per_px / model_um_per_px if um_per_px and model_um_per_px else 1.0


def detect_in_images(
    load_detector: Callable[[], Detector],
    detector_result: Mapping[str, Any],
    annotated_images: Sequence[AnnotatedImage],
    data: ImageSet,
    title: str,
    hardware: Hardware,
) -> DetectionsByImage:
    """Detect nuclei, with raw scores, in some images of `data`. `title` labels the progress bar."""
    detector = PerRankResource(load_detector)

    def detect_nuclei(annotated_image: AnnotatedImage) -> ImageDetections:
        image, clicks = annotated_image.read_with_clicks()
        zoom = compute_image_zoom(detector.value, detector_result, image, data.get_um_per_px(annotated_image))
        return ImageDetections(clicks, detect_without_overlaps(detector.value, image, zoom), image.shape)

    return dict(zip(annotated_images, map_across_ranks(detect_nuclei, annotated_images, title, hardware), strict=True))


def match_to_clicks(results: DetectionsByImage) -> ClickScores:
    """Match each image's detections to its clicks, within its annotated mask."""
    matches = ClickScores()
    for annotated_image, result in results.items():
        annotated_mask = annotated_image.get_annotated_mask(result.image_shape)
        matches.add_image(annotated_image.name, result.clicks, result.detections, annotated_mask)
    return matches


def fit_calibration(results: DetectionsByImage, detector_result: Mapping[str, Any]) -> Calibration:
    """Fit a detector's calibration to its raw validation `results`, shrunk towards the one that it inherited.

    A starting model that was delivered unchanged keeps its calibration.
    """
    inherited = Calibration(**detector_result["calibration"])
    if detector_result.get("comparison", {}).get("delivered") == "starting":
        return inherited
    matches = match_to_clicks({image: result for image, result in results.items() if not image.has_sparse_clicks})
    scores, hits = np.array(matches.scores), np.array(matches.hits, bool)
    if inherited == Calibration() or not hits.any():
        return Calibration.fit_platt_scaling(scores, hits, matches.click_count, inherited)
    fitted = Calibration.fit_platt_scaling(scores, hits, matches.click_count, inherited, _FINE_TUNING_PRIOR_WEIGHT)
    return fitted.model_copy(update={"min_score": _FINE_TUNING_THRESHOLD_FACTOR * fitted.min_score})


def apply_calibration(results: DetectionsByImage, calibration: Calibration) -> DetectionsByImage:
    """Calibrate the raw scores, and drop the detections under `calibration.min_score`."""
    calibrated_results = {}
    for annotated_image, result in results.items():
        calibrated = calibration.calibrate_detections(result.detections)
        nuclei = [nucleus for nucleus in calibrated if nucleus.score >= calibration.min_score]
        calibrated_results[annotated_image] = result._replace(detections=nuclei)
    return calibrated_results
