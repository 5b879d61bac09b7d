"""Static int8 quantisation of a trained dense detector into ONNX graphs, and a check of their accuracy."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dotseg.core.nuclei.outlines import CELL_PX
from dotseg.lightning_modules.nuclei.dense import DenseDetector
from dotseg.lightning_modules.nuclei.int8 import (
    MAPS_FILENAME,
    OUTLINES_FILENAME,
    REDUCED_RANGE_MARKER,
    Int8Detector,
    sample_polar_features,
    to_channels_first,
)
from dotseg.lightning_modules.nuclei.resnet import SmallResNet
from dotseg.lightning_modules.precision import use_float32
from dotseg.postprocess.nuclei.peaks import find_peaks_xy

_PEAKS_PER_CROP = 16
_DYNAMIC_AXES = {"planes": {1: "height", 2: "width"}, "rings": {0: "points"}}
# Geometry stays in float32, and so do the last layers, whose outputs need the precision.
_QUANTISED_NODE_PREFIXES = ("/unet/encoder/", "/unet/context/", "/unet/blocks.", "/polar/")
_QUANTISED_OPERATORS = ("Conv", "Relu", "Add", "MaxPool", "Resize", "Concat", "Reshape", "Transpose", "Slice")
_EXCLUDED_NODE_PREFIXES = ("/polar/up_fine/up_fine.1/",)


class QuantisationDeviation(NamedTuple):
    """The mean absolute difference between the int8 graphs and the network, at the highest peaks."""

    heat: float  # from 0 to 1
    rays: float  # as a fraction of their length

    @property
    def is_within_tolerance(self) -> bool:
        return self.heat < 0.03 and self.rays < 0.03


def can_be_quantised(detector: DenseDetector) -> bool:
    """Return whether the encoder is a small ResNet. Others may not export, or may lose accuracy in int8."""
    return isinstance(detector.unet.encoder, SmallResNet)


@torch.no_grad()
def quantise_detector(
    detector: DenseDetector, crops: Sequence[np.ndarray]
) -> tuple[dict[str, bytes], QuantisationDeviation]:
    """Export and quantise the detector.

    Args:
        detector: On the CPU, with its batch norms fused. It is left in float32.
        crops: (S, S, 3) uint8 calibration images, which set the range of each activation.

    Returns:
        The serialised graphs by file name, and their deviation from `detector`.
    """
    use_float32(detector)
    maps_step, outlines_step = _MapsExportWrapper(detector).eval(), _OutlinesExportWrapper(detector).eval()
    planes, rings, centres_xy = list(map(to_channels_first, crops)), [], []
    for crop_planes in planes:
        heat, features, _ = (maps.contiguous().numpy() for maps in maps_step(torch.tensor(crop_planes)))
        centres_xy.append(_find_top_peaks_xy(heat))
        rings.append(sample_polar_features(features, centres_xy[-1]))
    with _suppress_warnings():
        graphs = {
            MAPS_FILENAME: _export_int8_graph(maps_step, "planes", planes),
            OUTLINES_FILENAME: _export_int8_graph(outlines_step, "rings", rings),
        }

    runner, deviations = Int8Detector(detector.spec, graphs, torch.get_num_threads()), []
    for crop, points_xy in zip(crops, centres_xy, strict=True):
        exact, quantised = detector.predict_tile(crop), runner.predict_tile(crop)
        columns, rows = (points_xy // CELL_PX).astype(int).T
        rays_px = exact.predict_outlines(points_xy).rays_px
        ray_errors_px = np.abs(quantised.predict_outlines(points_xy).rays_px - rays_px)
        deviations.append(
            [np.abs(quantised.heat_map - exact.heat_map)[rows, columns].mean(), ray_errors_px.mean() / rays_px.mean()]
        )
    return graphs, QuantisationDeviation(*np.mean(deviations, 0).tolist())


def _find_top_peaks_xy(heatmap: np.ndarray) -> np.ndarray:
    """Return the (N, 2) pixel coordinates of the highest peaks, and of the centre so that N is at least 1."""
    cells_xy = find_peaks_xy(heatmap)
    highest = np.argsort(-heatmap[cells_xy[:, 1], cells_xy[:, 0]], kind="stable")[:_PEAKS_PER_CROP]
    cells_xy = np.vstack([cells_xy[highest], np.floor_divide(heatmap.shape[::-1], 2)])
    return (cells_xy * CELL_PX + (CELL_PX - 1) / 2).astype(np.float32)


class _MapsExportWrapper(nn.Module):
    def __init__(self, detector: DenseDetector) -> None:
        super().__init__()
        self.unet = detector.unet  # a child gives the graph's nodes their names
        self.compute_maps = detector.compute_maps

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From (3, H, W) uint8: the (h, w) heat, (h, w, C) features and (classes, h, w) logits."""
        centres, features, class_maps = self.compute_maps(planes[None].float())
        return centres[0, 0].sigmoid(), features.permute(0, 2, 3, 1)[0], class_maps[0]


class _OutlinesExportWrapper(nn.Module):
    def __init__(self, detector: DenseDetector) -> None:
        super().__init__()
        self.polar = detector.polar

    def forward(self, rings: Tensor) -> tuple[Tensor, Tensor]:
        """From (N, rays, rings, C): the rays, and their quality."""
        return self.polar.decode_outlines(self.polar(rings.permute(0, 3, 1, 2)))


def _export_int8_graph(module: nn.Module, input_name: str, calibration_inputs: Sequence[np.ndarray]) -> bytes:
    import onnx
    from onnxruntime import quantization  # only after `int8` has turned its telemetry off

    torch.onnx.export(
        module,
        (torch.tensor(calibration_inputs[0]),),
        exported := io.BytesIO(),  # type: ignore[arg-type]
        input_names=[input_name],
        dynamic_axes={input_name: _DYNAMIC_AXES[input_name]},
        opset_version=17,
        dynamo=False,  # the newer exporter needs a further package
    )
    model = onnx.load_from_string(exported.getvalue())
    calibration_feed = ({input_name: example} for example in calibration_inputs)
    nodes = [
        node.name
        for node in model.graph.node
        if node.op_type in _QUANTISED_OPERATORS and node.name.startswith(_QUANTISED_NODE_PREFIXES)
    ]
    with TemporaryDirectory() as temporary_directory:
        quantization.quantize_static(
            model,
            path := Path(temporary_directory, "graph.onnx"),
            SimpleNamespace(get_next=lambda: next(calibration_feed, None)),
            nodes_to_quantize=[node for node in nodes if not node.startswith(_EXCLUDED_NODE_PREFIXES)],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
        model = onnx.load(path)
    model.doc_string = REDUCED_RANGE_MARKER.decode()
    _bypass_dequantise_for_shape_nodes(model.graph)
    return bytes(model.SerializeToString())


def _bypass_dequantise_for_shape_nodes(graph: Any) -> None:
    """Connect Shape nodes to the int8 tensor, so that a whole map is not dequantised only to read its size."""
    quantised_names = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "Shape":
            node.input[0] = quantised_names.get(node.input[0], node.input[0])


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter's and the quantiser's advice to model authors."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    root.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root.setLevel(level)
        root.handlers = handlers  # the quantiser adds one
