"""Classifying a dense detector's nuclei with a linear classifier on frozen features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.nuclei.instances import Instance, compute_centroids
from dotseg.core.nuclei.outlines import resize_image, scale_points_xy
from dotseg.inference.nuclei.protocols import Detector
from dotseg.postprocess.nuclei.class_features import compute_neighbour_weights
from dotseg.postprocess.nuclei.classifier import LinearClassifier, NucleusFeatures


@dataclass(frozen=True)
class FeatureExtractor:
    """Detects nuclei and computes their features, in one pass of the detector.

    Attributes:
        encoder: Gives (N, C) further features from an image and (N, 2) points, both at the working scale.
    """

    detector: Detector  # a dense one, loaded so that its detections have `features`
    encoder: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None

    def extract_features(self, image: np.ndarray, zoom: float) -> tuple[list[Instance], NucleusFeatures]:
        """Return all detections with raw scores, and their features. The arguments are those of `Detector.detect`."""
        detections = self.detector.detect(image, zoom)
        scale = self.detector.scale * zoom
        centres_xy = scale_points_xy(compute_centroids(detections), scale)
        values = np.array([nucleus.features for nucleus in detections], np.float32)
        if self.encoder and detections:
            values = np.hstack([values, self.encoder(resize_image(image, scale), centres_xy)])
        scores = np.array([nucleus.score for nucleus in detections])
        return detections, NucleusFeatures(values, compute_neighbour_weights(centres_xy, scores))


class ClassifyingDetector:
    """A `Detector` whose classes come from `classifier`, not from the network's class head."""

    def __init__(self, extractor: FeatureExtractor, classifier: LinearClassifier) -> None:
        self.extractor = extractor
        self.classifier = classifier
        self.classes = classifier.classes
        self.scale = extractor.detector.scale

    def detect(self, image: np.ndarray, zoom: float = 1.0) -> list[Instance]:
        """Return the detections with their classes and class probabilities."""
        detections, features = self.extractor.extract_features(image, zoom)
        if not detections:
            return []
        feature_count, expected_count = features.values.shape[1], len(self.classifier.weights[0])
        if feature_count != expected_count:
            raise DotsegError(
                f"the model's classifier expects {expected_count} features, but its networks give {feature_count}; "
                "fit it again with `dotseg nuclei classify`"
            )
        class_indices, probabilities = self.classifier.predict_classes(features)
        return [
            replace(nucleus, category=self.classes[index], class_probabilities=tuple(row), features=None)
            for nucleus, index, row in zip(detections, class_indices.tolist(), probabilities.tolist(), strict=True)
        ]


def read_classifier(path: Path) -> LinearClassifier:
    """Read a classifier.json file."""
    with wrap_read_errors(path, "a classifier"):
        return LinearClassifier.model_validate_json(path.read_bytes())
