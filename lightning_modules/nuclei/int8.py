"""The dense detector quantised to int8, under ONNX Runtime. It is the default on a CPU, and needs no torch."""

import os
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import CELL_PX, POLAR_XY, scale_points_xy
from dotseg.lightning_modules.nuclei.onnx_checks import check_no_external_data
from dotseg.lightning_modules.nuclei.settings import DenseSpec
from dotseg.postprocess.nuclei.class_features import pool_feature_map
from dotseg.postprocess.nuclei.peaks import OutlinePredictions, TileMaps, detect_at_peaks

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before the import, which starts the telemetry
import onnxruntime

GRAPH_FILENAMES = MAPS_FILENAME, OUTLINES_FILENAME = "maps.onnx", "outlines.onnx"  # the U-Net, and the polar head
REDUCED_RANGE_MARKER = b"weights of 7 bits"  # in a graph whose sums cannot overflow the int8 kernels of any CPU
_ORT_LOG_LEVEL_ERROR = 3
_CPU_INFO_PATH = Path("/proc/cpuinfo")


class Int8Detector:
    """A quantised `DenseDetector`, with the same `detect` and `predict_tile`.

    Args:
        graphs: The serialised ONNX model for each of `GRAPH_FILENAMES`.
        thread_count: ONNX Runtime's intra-op threads.
        extracts_features: Whether detections get the `features` that a classifier needs.
    """

    def __init__(
        self, spec: DenseSpec, graphs: Mapping[str, bytes], thread_count: int, extracts_features: bool = False
    ) -> None:
        self.classes = list(spec.classes)
        self.scale = spec.scale
        for name in GRAPH_FILENAMES:
            check_no_external_data(graphs[name], name)
        level_outputs = map(_encode_graph_output, get_decoder_level_names(spec) if extracts_features else ())
        self.maps_session = _create_session(b"".join([graphs[MAPS_FILENAME], *level_outputs]), thread_count)
        self.outlines_session = _create_session(graphs[OUTLINES_FILENAME], thread_count)

    def detect(self, image: np.ndarray, zoom: float = 1.0) -> list[Instance]:
        """Return the scored nuclei of an (H, W, 3) uint8 image, which `zoom` resamples to the model's pixel size."""
        return detect_at_peaks(self.predict_tile, image, self.scale * zoom, self.classes)

    def predict_tile(self, tile: np.ndarray) -> TileMaps:
        """Run the U-Net on an (H, W, 3) uint8 tile at the working scale. The polar head runs on demand."""
        heat_map, features, class_maps, *levels = self.maps_session.run(None, {"planes": to_channels_first(tile)})

        def predict_outlines(centres_xy: np.ndarray) -> OutlinePredictions:
            rays_px, quality = self.outlines_session.run(None, {"rings": sample_polar_features(features, centres_xy)})
            columns, rows = (centres_xy // CELL_PX).astype(int).T  # each centre is the middle of a cell
            pooled = [pool_feature_map(level[0], len(tile), centres_xy) for level in levels]
            return OutlinePredictions(rays_px, quality, class_maps[:, rows, columns].argmax(0), pooled)

        return TileMaps(heat_map, predict_outlines)


def get_decoder_level_names(spec: DenseSpec) -> list[bytes]:
    """Return the names, in the U-Net's graph, of the tensors that `UNet.forward` gives as `decoder_levels`."""
    nodes = [f"blocks.{index}/rest/rest.4/Relu" for index in range(len(spec.encoder.indices) - 1)]
    return [f"/unet/{node}_output_0_DequantizeLinear_Output".encode() for node in nodes]


def _encode_graph_output(name: bytes) -> bytes:
    """Encode the bytes that, appended to a serialised ONNX model, make the tensor `name` an output.

    Protocol Buffers merge concatenated messages. This avoids importing onnx, which takes longer than a prediction.
    """
    message = name
    for field_number in (1, 12, 7):  # ValueInfoProto.name, GraphProto.output, ModelProto.graph
        message = bytes([field_number << 3 | 2, len(message)]) + message  # a length under 128 takes one byte
    return message


def _create_session(graph: bytes, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _ORT_LOG_LEVEL_ERROR
    options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was checked
    # A spin-waiting thread would take CPU time from the threads that rasterise and measure.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if REDUCED_RANGE_MARKER not in graph and not has_vnni():  # these kernels avoid overflow, but are slower
        options.add_session_config_entry("session.x64quantprecision", "1")
    # For the single float32 layer, converting the memory layout would cost more than it saves.
    return onnxruntime.InferenceSession(
        graph, options, ["CPUExecutionProvider"], disabled_optimizers=["NchwcTransformer"]
    )


def has_vnni() -> bool:
    """Return whether the CPU is known to have x86's VNNI instructions for int8 dot products."""
    return _CPU_INFO_PATH.exists() and b"vnni" in _CPU_INFO_PATH.read_bytes()


def to_channels_first(tile: np.ndarray) -> np.ndarray:
    """Convert (H, W, 3) to (3, H, W). ONNX Runtime's arithmetic is slow along a last axis of length 3."""
    return np.stack(cv2.split(tile))


def sample_polar_features(features: np.ndarray, centres_xy: np.ndarray) -> np.ndarray:
    """Sample (h, w, C) features on a polar grid around (N, 2) centres in working pixels, giving (N, rays, rings, C).

    This is `PolarNet.sample_polar_patches` in OpenCV, since ONNX Runtime's GridSample is slow.
    """
    cells_xy = scale_points_xy(centres_xy[:, None] + POLAR_XY.reshape(-1, 2), 1 / CELL_PX).astype(np.float32)
    values = cv2.remap(features, cells_xy[..., 0], cells_xy[..., 1], cv2.INTER_LINEAR)
    return values.reshape(len(centres_xy), *POLAR_XY.shape[:2], -1)
