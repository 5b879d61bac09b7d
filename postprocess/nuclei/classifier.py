"""A linear classifier of nuclei on frozen features, with a term for the classes of each nucleus's neighbours."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import scipy
from pydantic import model_validator

from dotseg.core.settings import Settings


@dataclass(frozen=True)
class NucleusFeatures:
    """The classifier's input for the N detections of one image.

    Attributes:
        values: (N, F) float32.
        neighbour_weights: (N, N), sparse. Multiplying by it averages over each nucleus's neighbours.
    """

    values: np.ndarray
    neighbour_weights: "scipy.sparse.csr_array"


class LinearClassifier(Settings):
    """The content of classifier.json.

    Attributes:
        format: The version of this file and of the features.
        encoder: The frozen encoder whose features follow the detector's, if any.
        weights: (K, F), with `biases` (K,), for the logits of one nucleus alone.
        logit_scale: The calibrated logits are `logit_scale * logits + neighbour_scale * neighbours' mean
            probabilities + calibration_offsets`.
        decision_offsets: Added to the calibrated logits to assign a class, so that a rare class is not undercounted.
    """

    format: Literal[1] = 1
    classes: list[str]
    encoder: str | None = None
    weights: list[list[float]]
    biases: list[float]
    logit_scale: float
    neighbour_scale: float
    calibration_offsets: list[float]
    decision_offsets: list[float]

    @model_validator(mode="after")
    def _check_class_count(self) -> Self:
        lists = self.weights, self.biases, self.calibration_offsets, self.decision_offsets
        if any(len(values) != len(self.classes) for values in lists):
            raise ValueError(f"expected weights, biases and offsets for each of {len(self.classes)} classes")
        return self

    @cached_property
    def _weight_matrix(self) -> np.ndarray:
        return np.array(self.weights, np.float32).T

    def predict_classes(self, features: NucleusFeatures) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) class indices and the (N, K) calibrated probabilities."""
        logits = features.values @ self._weight_matrix + self.biases
        neighbour_fractions = features.neighbour_weights @ scipy.special.softmax(logits, 1)
        calibrated = self.logit_scale * logits + self.neighbour_scale * neighbour_fractions + self.calibration_offsets
        return (calibrated + self.decision_offsets).argmax(1), scipy.special.softmax(calibrated, 1)
