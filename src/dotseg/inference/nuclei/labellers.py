"""Prediction with the labellers, which turn clicks into pseudo-labels. torch is imported only when one is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import DIRECTIONS_XY, resize_image, scale_points_xy
from dotseg.core.nuclei.spots import CENTRED_SPREAD, add_click_channel
from dotseg.lightning_modules.nuclei.tracing import TraceFunction, estimate_click_offset, trace_nuclei
from dotseg.postprocess.nuclei.instancing import InstancingSettings, extract_instances_from_entropy

if TYPE_CHECKING:
    from dotseg.datamodules.nuclei.working_size import NucleusSize
    from dotseg.lightning_modules.nuclei.tracer_network import TracerNetwork


class LabellerPrediction(NamedTuple):
    """The output of either labeller for one image."""

    entropy_map: np.ndarray | None  # (H, W); None for the tracer
    instances: list[Instance] | None  # None if no clicks were given


class TracerLabeller:
    """A trained tracer, which outlines the nucleus at each click.

    Args:
        directory: Contains the weights.
        nucleus_size: As measured on the training images.
        click_offset: The median distance from a training click to the centre of its nucleus, in radii.
    """

    def __init__(self, directory: Path, nucleus_size: "NucleusSize", click_offset: float, hardware: Hardware) -> None:
        self.nucleus_size = nucleus_size
        self.click_offset = click_offset
        self._trace_outlines = _load_trace_function(directory, hardware)

    def trace_instances(self, image: np.ndarray, clicks: Clicks, radius_px: float | None = None) -> list[Instance]:
        """Return at most one instance per click in an (H, W, 3) uint8 image. The instances do not overlap.

        Args:
            radius_px: The approximate radius of the image's median nucleus, if it is known.
        """
        if not len(clicks):
            return []
        working_image, working_clicks, scale = self.nucleus_size.rescale_to_working_size(image, clicks, radius_px)
        return trace_nuclei(
            self._trace_outlines,
            working_image,
            working_clicks.points_xy,
            working_clicks.classes,
            self.click_offset,
            scale,
            image.shape,
        )

    def predict(self, image: np.ndarray, clicks: Clicks | None) -> LabellerPrediction:
        """Return the instances of an (H, W, 3) uint8 image."""
        return LabellerPrediction(None, None if clicks is None else self.trace_instances(image, clicks))


class EntropyLabeller:
    """A trained entropy network, whose uncertainty map is split into one instance per click.

    Args:
        directory: Contains the weights.
        module_arguments: The constructor arguments of the `EntropyModule`.
    """

    def __init__(
        self, directory: Path, module_arguments: dict[str, Any], instancing: InstancingSettings, hardware: Hardware
    ) -> None:
        from dotseg.inference.weights import load_weights
        from dotseg.lightning_modules.nuclei.entropy import EntropyModule

        self.instancing = instancing
        self.module = load_weights(EntropyModule(**module_arguments), directory, hardware)

    def compute_entropy_map(self, image: np.ndarray) -> np.ndarray:
        """Compute the (H, W) predictive entropy of an (H, W, 3) uint8 image."""
        return self.module.compute_entropy_map(image)

    def predict(self, image: np.ndarray, clicks: Clicks | None) -> LabellerPrediction:
        """Return the entropy map of an (H, W, 3) uint8 image and, given clicks, its instances."""
        entropy_map = self.compute_entropy_map(image)
        if clicks is None:
            return LabellerPrediction(entropy_map, None)
        instances = extract_instances_from_entropy(entropy_map, image, clicks, self.instancing)
        return LabellerPrediction(entropy_map, instances)


class ClickTracer:
    """A tracer for interactive use: one forward pass, assuming that each click is at the centre of its nucleus.

    Args:
        weights: The content of a safetensors file.
    """

    def __init__(self, weights: bytes, hardware: Hardware) -> None:
        self._trace_outlines = _load_trace_function(weights, hardware)

    def trace_polygons_xy(
        self, image: np.ndarray, scale: float, clicks_xy: np.ndarray, other_clicks_xy: np.ndarray
    ) -> np.ndarray:
        """Outline the nucleus at each of `clicks_xy`.

        Args:
            image: (H, W, 3) uint8, with dark nuclei on a light background.
            scale: The factor that brings its nuclei to the working size.
            clicks_xy: (N, 2) pixel indices, with N >= 1.
            other_clicks_xy: (M, 2) pixel indices of neighbouring nuclei, which are not outlined.

        Returns:
            (N, vertices, 2) coordinates in `image`, where pixel i spans i to i + 1.
        """
        all_clicks_xy = scale_points_xy(np.array([*clicks_xy, *other_clicks_xy], float), scale)
        network_input = add_click_channel(resize_image(image, scale), all_clicks_xy)
        working_outlines, _ = self._trace_outlines(network_input, all_clicks_xy[: len(clicks_xy)], CENTRED_SPREAD)
        outlines = working_outlines.scale_by(1 / scale)
        return outlines.centres_xy[:, None] + outlines.rays_px[..., None] * DIRECTIONS_XY + 0.5


def measure_click_offset(
    directory: Path, images_with_clicks: Iterable[tuple[np.ndarray, np.ndarray]], hardware: Hardware
) -> float:
    """Measure the median distance from a click to the centre of its nucleus, in radii.

    Args:
        directory: Contains a tracer's weights.
        images_with_clicks: (H, W, 3) images at the working size, each with its (N, 2) clicks as x, y.
    """
    return estimate_click_offset(_load_trace_function(directory, hardware), images_with_clicks)


def predict_pseudo_labels(
    weights: Path | bytes, images_with_clicks: Sequence[tuple[np.ndarray, np.ndarray]], hardware: Hardware
) -> Iterator[np.ndarray]:
    """Yield an (H, W) label image for each image, for the next round of the tracer's self-training.

    Args:
        weights: A tracer's directory, or the content of its safetensors file.
        images_with_clicks: (H, W, 3) images at the working size, each with its (N, 2) clicks as x, y.
    """
    return _load_tracer(weights, hardware).label_images(images_with_clicks)


def _load_trace_function(weights: Path | bytes, hardware: Hardware) -> TraceFunction:
    return _load_tracer(weights, hardware).trace_outlines


def _load_tracer(weights: Path | bytes, hardware: Hardware) -> "TracerNetwork":
    from dotseg.inference.weights import load_weights
    from dotseg.lightning_modules.nuclei.tracer_network import TracerNetwork

    return load_weights(TracerNetwork(), weights, hardware)
