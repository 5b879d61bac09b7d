"""Iterating a trained tracer, so that outlines are accurate however far the clicks are from the centres."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dotseg.core.nuclei.instances import Instance, resolve_overlaps
from dotseg.core.nuclei.outlines import Outlines
from dotseg.core.nuclei.spots import CENTRED_SPREAD, add_click_channel

# From a (4, H, W) input, (N, 2) points and their spread, to the outlines and their expected IoUs.
TraceFunction = Callable[[np.ndarray, np.ndarray, float], tuple[Outlines, np.ndarray]]
_OFFSET_SAMPLE_SIZE = 1500
# The median distance from a click to its outline's centroid, in radii, of centred and of uniform clicks.
_REFERENCE_OFFSETS = (0.33, 0.6)
UNIFORM_OFFSET = 0.68  # in outlines of the right size; it is 0.71 in a disc, and tracing is biased towards the click
_MAX_SHRINK_FRACTION = 0.07


def estimate_click_offset(
    trace_fn: TraceFunction, images_with_clicks: Iterable[tuple[np.ndarray, np.ndarray]]
) -> float:
    """Estimate the median distance from click to centre, in radii, from working images and their (N, 2) clicks."""
    offsets: list[float] = []
    for image, points_xy in images_with_clicks:
        if len(offsets) >= _OFFSET_SAMPLE_SIZE:
            break
        outlines = _trace_iteratively(trace_fn, image, points_xy, spread=1)[0]  # without assuming that the two are near
        offsets += (np.linalg.norm(outlines.centres_xy - points_xy, axis=1) / (outlines.radii_px + 1e-6)).tolist()
    return float(np.median(offsets))


def trace_click_outlines(
    trace_fn: TraceFunction, image: np.ndarray, points_xy: np.ndarray, offset: float
) -> tuple[Outlines, np.ndarray]:
    """Return the outlines and (N,) expected IoUs of (N, 2) clicks in an (H, W, 3) image at the working scale.

    Args:
        offset: The result of `estimate_click_offset`.
    """
    return _trace_iteratively(
        trace_fn, image, points_xy, float(np.interp(offset, _REFERENCE_OFFSETS, (CENTRED_SPREAD, 1)))
    )


def trace_nuclei(
    trace_fn: TraceFunction,
    image: np.ndarray,
    points_xy: np.ndarray,
    classes: Sequence[str],
    offset: float,
    scale: float,
    shape_hw: Sequence[int],
) -> list[Instance]:
    """Return at most one instance per click, in original pixels, scored by its expected IoU.

    Args:
        image: (H, W, 3) uint8 at the working scale.
        points_xy: (N, 2) clicks in `image`.
        offset: The result of `estimate_click_offset`.
        scale: Working pixels per original pixel.
        shape_hw: The original image's shape.
    """
    outlines, quality = trace_click_outlines(trace_fn, image, points_xy, offset)
    outlines = Outlines(outlines.centres_xy, outlines.rays_px * _compute_size_factor(offset)).scale_by(1 / scale)
    return resolve_overlaps(outlines.to_instances(shape_hw, quality, classes), shape_hw[:2])


def _trace_iteratively(
    trace_fn: TraceFunction, image: np.ndarray, points_xy: np.ndarray, spread: float
) -> tuple[Outlines, np.ndarray]:
    """Move each click to its outline's centroid and trace again, with a smaller spread each time."""
    while True:
        outlines, quality = trace_fn(add_click_channel(image, points_xy), points_xy, spread)
        spread *= 0.6
        if spread < 1.2 * CENTRED_SPREAD:
            return outlines, quality
        points_xy = outlines.centroids_xy


def _compute_size_factor(offset: float) -> float:
    """Return a correction of the outlines' size: uniform clicks that avoid the rims show that those are too wide."""
    min_factor = 1 - _MAX_SHRINK_FRACTION
    offsets = _REFERENCE_OFFSETS[1] - 0.05, _REFERENCE_OFFSETS[1], min_factor * UNIFORM_OFFSET, UNIFORM_OFFSET
    return float(np.interp(offset, offsets, (1, min_factor, min_factor, 1)))
