"""Loading a trained detector: dense in int8, dense in floating point, or MMDetection."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from dotseg.core.errors import wrap_library_errors, wrap_read_errors
from dotseg.core.file_names import CLASSIFIER_FILE, DENSE_FILE, MMDET_FILE
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import Instance, resolve_overlaps
from dotseg.inference.devices import get_device_type, get_thread_count
from dotseg.inference.nuclei.classification import ClassifyingDetector, FeatureExtractor, read_classifier
from dotseg.inference.nuclei.protocols import Detector
from dotseg.lightning_modules.nuclei.int8 import GRAPH_FILENAMES, MAPS_FILENAME, Int8Detector, get_decoder_level_names
from dotseg.lightning_modules.nuclei.settings import DenseSpec

_FLOAT_PRECISIONS = ("float32", "bfloat16")


def detect_without_overlaps(detector: Detector, image: np.ndarray, zoom: float) -> list[Instance]:
    """Return non-overlapping detections with raw scores, to which a calibration can be fitted."""
    return resolve_overlaps(detector.detect(image, zoom), image.shape[:2])


def read_dense_spec(directory: Path) -> DenseSpec:
    """Read the architecture, classes and scale of the dense detector in `directory`."""
    with wrap_read_errors(directory / DENSE_FILE, "a detector's settings"):
        return DenseSpec.model_validate_json((directory / DENSE_FILE).read_bytes())


def load_detector(directory: Path, hardware: Hardware) -> Detector:
    """Load the detector in `directory`, with its classifier if it has one."""
    if (directory / CLASSIFIER_FILE).exists():
        classifier = read_classifier(directory / CLASSIFIER_FILE)
        return ClassifyingDetector(load_feature_extractor(directory, hardware, classifier.encoder), classifier)
    if (directory / DENSE_FILE).exists():
        return _load_dense_detector(directory, hardware, extracts_features=False)
    from dotseg.inference.weights import load_weights
    from dotseg.lightning_modules.nuclei.mmdet_module import MMDetModule  # importing MMDetection takes seconds
    from dotseg.mmdet_configs.loading import read_config

    with wrap_library_errors(f"the detector in {directory}"):
        module = MMDetModule(read_config(directory / MMDET_FILE), starting_weights=False)
    return load_weights(module, directory, hardware).fuse_batch_norm()


def load_feature_extractor(directory: Path, hardware: Hardware, encoder_name: str | None = None) -> FeatureExtractor:
    """Load the dense detector in `directory` to extract features. `encoder_name` is as for `FrozenEncoder`."""
    detector = _load_dense_detector(directory, hardware, extracts_features=True)
    if not encoder_name:
        return FeatureExtractor(detector)
    from dotseg.lightning_modules.nuclei.frozen_encoder import FrozenEncoder

    return FeatureExtractor(detector, FrozenEncoder(encoder_name, get_device_type(hardware)))


def _load_dense_detector(directory: Path, hardware: Hardware, extracts_features: bool) -> Detector:
    """On a CPU, prefer the int8 graphs, which need no torch, if they have the tensors that are needed."""
    spec = read_dense_spec(directory)
    if _should_use_int8(directory, hardware):
        with wrap_read_errors(directory, "a detector in 8 bits"):
            graphs = {name: (directory / name).read_bytes() for name in GRAPH_FILENAMES}
            if not extracts_features or all(name in graphs[MAPS_FILENAME] for name in get_decoder_level_names(spec)):
                return Int8Detector(spec, graphs, get_thread_count(), extracts_features)
    from dotseg.inference.weights import load_weights
    from dotseg.lightning_modules.nuclei.dense import DenseDetector

    return load_weights(DenseDetector(spec, None, extracts_features), directory, hardware).fuse_batch_norm()


@cache
def load_cached_detector(directory: Path, hardware: Hardware) -> Detector:
    """Load a detector once per process. Use it only for a directory whose files never change."""
    return load_detector(directory, hardware)


def _should_use_int8(directory: Path, hardware: Hardware) -> bool:
    has_graphs = all((directory / name).exists() for name in GRAPH_FILENAMES)
    is_float_requested = os.environ.get("DOTSEG_PRECISION") in _FLOAT_PRECISIONS
    return has_graphs and get_device_type(hardware) == "cpu" and not is_float_requested
