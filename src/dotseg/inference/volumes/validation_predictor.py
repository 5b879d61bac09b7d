"""Prediction during training, on a datamodule's preprocessed scans, before the model has a calibration."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.volumes.plan import Plan
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.inference.volumes.network import load_network
from dotseg.lightning_modules.volumes.inference import (
    Segmentation,
    map_to_class_numbers,
    predict_segmentation,
    segment_volume,
    segment_with_offsets,
)
from dotseg.postprocess.volumes.correction import LOGIT_OFFSETS, Correction


class ValidationPredictor:
    """A trained network or ensemble, which segments scans for validation and calibration.

    Each `image` is (sequences, X, Y, Z), preprocessed according to `plan`. Each `shape` is that of the returned
    labels, which cover the same physical extent.

    Args:
        directories: One per ensemble member, with its weights.
    """

    def __init__(self, directories: Sequence[Path], plan: Plan, hardware: Hardware) -> None:
        self.plan = plan
        self._network = load_network(directories, plan, hardware)

    def predict_at_logit_offsets(self, image: np.ndarray, shape: tuple[int, ...]) -> list[Segmentation]:
        """Return one segmentation, without post-processing, for each of `LOGIT_OFFSETS`."""
        offset_candidates = [[offset] * len(self.plan.classes) for offset in LOGIT_OFFSETS]
        return segment_with_offsets(self._network, image, shape, offset_candidates)

    def predict_with_corrections(
        self, image: np.ndarray, shape: tuple[int, ...], corrections: Sequence[Correction]
    ) -> Segmentation:
        """Segment a scan as a loaded model with these per-class `corrections` does."""
        return predict_segmentation(self._network, image, shape, corrections)

    def build_scan_mask(self, image: np.ndarray, labels: np.ndarray, cropped_scan: CroppedScan) -> np.ndarray:
        """Return class numbers on all of the scan's voxels, in RAS axis order.

        Args:
            labels: The labels of `image`. They are predicted again if their resolution is not the scan's,
                as for the paper's network, which is evaluated on a pooled target.
        """
        shape = cropped_scan.geometry.shape
        if labels.shape != shape:
            labels = segment_volume(self._network, image, shape).labels
        return cropped_scan.pad_to_uncropped_shape(map_to_class_numbers(labels, self.plan))
