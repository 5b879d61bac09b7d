"""A detector together with its calibration and the statistics of its training set."""

import math
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.table import Table
from dotseg.inference.nuclei.classification import ClassifyingDetector
from dotseg.inference.nuclei.detectors import load_detector
from dotseg.inference.nuclei.stored_model import StoredNucleiModel
from dotseg.postprocess.nuclei.pipeline import postprocess_detections

_MAX_SCALE = 6  # working pixels per input pixel


class CalibratedDetector:
    """The part of a nuclei model that operates on arrays. `StoredNucleiModel` documents the attributes.

    Pickling stores only the model's path, so that another rank loads the weights onto its device.
    """

    def __init__(self, stored: StoredNucleiModel, hardware: Hardware) -> None:
        self.stored = stored
        self.hardware = hardware
        self.detector = load_detector(stored.directory, hardware)
        self.classes = list(self.detector.classes)
        self.path = stored.path
        self.fingerprint = stored.fingerprint
        self.calibration = stored.calibration
        self.min_score = stored.min_score
        self.um_per_px = stored.um_per_px
        self.channel = stored.channel
        self.radius_px = stored.radius_px
        self.estimates_scale = stored.estimates_scale
        self.count_errors = stored.count_errors
        self.reference_statistics = stored.reference_statistics

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stored, self.hardware)

    def compute_zoom(self, name: object, um_per_px: float | None) -> float:
        """Compute the factor that resamples an input to the model's pixel size, or 1 if either size is unknown.

        Args:
            name: Identifies the input in error messages.

        Raises:
            DotsegError: If `um_per_px` is not positive and finite, or is too coarse for the model.
        """
        if um_per_px is not None and not 0 < um_per_px < math.inf:
            raise DotsegError(f"{name}: a pixel size of {um_per_px} µm is not possible")
        if not (um_per_px and self.um_per_px):
            return 1.0
        zoom = um_per_px / self.um_per_px
        if zoom * self.detector.scale > _MAX_SCALE:
            raise DotsegError(
                f"{name}: its {um_per_px:.3g} µm pixels are too coarse for a model of {self.um_per_px:.3g} µm"
            )
        return zoom

    def build_probability_columns(self, nuclei: list[Instance]) -> Table:
        """Build a `probability_<class>` column for each class, or none if the model has no classifier."""
        if not isinstance(self.detector, ClassifyingDetector):
            return {}
        probabilities = np.reshape([nucleus.class_probabilities for nucleus in nuclei], (-1, len(self.classes)))
        return {f"probability_{name}": probabilities[:, index].round(4) for index, name in enumerate(self.classes)}

    def detect_candidates(self, image: np.ndarray, zoom: float) -> list[Instance]:
        """Return the calibrated, non-overlapping detections in an (H, W, 3) uint8 image, including low scores."""
        return postprocess_detections(self.detector.detect(image, zoom), image.shape, self.calibration, min_score=0)
