"""Post-training int8 quantisation of a dense detector, for CPU inference."""

import logging
from pathlib import Path
from typing import Any

from dotseg.core.files import write_bytes
from dotseg.core.hardware import Hardware
from dotseg.datamodules.stream import StreamDataModule
from dotseg.inference.nuclei.detectors import read_dense_spec
from dotseg.inference.weights import load_weights
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.quantisation import can_be_quantised, quantise_detector

log = logging.getLogger("dotseg")
_CALIBRATION_CROP_COUNT = 24  # their stain augmentation widens the activation ranges to cover other labs


def export_int8_graphs(directory: Path, data: StreamDataModule) -> dict[str, Any]:
    """Write int8 graphs of the detector in `directory`, unless their deviation from float32 exceeds the tolerance.

    Args:
        data: The detector's training data, which supplies the calibration crops.

    Returns:
        The `int8` entry of the stage's result, or nothing if the detector cannot be quantised.
    """
    detector = DenseDetector(read_dense_spec(directory))
    if not can_be_quantised(detector):
        return {}
    detector = load_weights(detector, directory, Hardware(accelerator="cpu")).fuse_batch_norm()
    data.setup()
    assert data.samples is not None
    crops = [data.samples[index]["image"].transpose(1, 2, 0).copy() for index in range(_CALIBRATION_CROP_COUNT)]
    try:
        graphs, deviation = quantise_detector(detector, crops)
    except Exception as error:  # a failure of the exporter must not discard a finished training
        log.warning("int8 quantisation failed, so this detector predicts more slowly on a CPU: %s", error)
        return {}
    if deviation.is_within_tolerance:
        for name, graph in graphs.items():
            write_bytes(directory / name, graph)
    else:
        log.info("int8 quantisation would change this detector's results, so it predicts more slowly on a CPU")
    return {"int8": deviation._asdict() | {"used": deviation.is_within_tolerance}}
