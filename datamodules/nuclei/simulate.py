"""Simulation of point annotations from instance masks, and their rasterisation as dots."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat
from scipy import ndimage

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance
from dotseg.core.settings import Settings, UnitInterval

# Real clicks lie a median 0.17 radii from the centre, and a 2-D Gaussian's median radius is 1.18 sd.
_CENTRED_SD_RADII = 0.17 / 1.18


class ClickSimulation(Settings):
    """How a simulated annotator clicks: anywhere in a nucleus, or near its centre."""

    style: Literal["uniform", "centred"] = "uniform"
    share: UnitInterval = 1.0  # the probability that a nucleus is clicked
    jitter_px: NonNegativeFloat = 0.0  # the cut-off of a Gaussian error whose sd is half of it


def simulate_clicks(
    nuclei: Sequence[Instance], shape_hw: Sequence[int], settings: ClickSimulation, rng: np.random.Generator
) -> Clicks:
    """Sample one click per nucleus. With one seed, `share` and `jitter_px` subsample and displace the same clicks."""
    sample_point = _sample_uniform_point if settings.style == "uniform" else _sample_centred_point
    points_xy = np.array([sample_point(nucleus, rng) for nucleus in nuclei], np.int64).reshape(-1, 2)
    is_clicked = rng.random(len(points_xy)) < settings.share
    points_xy += _sample_jitter(len(points_xy), settings.jitter_px, rng)
    points_xy = points_xy.clip(0, np.array(shape_hw[::-1]) - 1)
    return Clicks(points_xy, [nucleus.category for nucleus in nuclei]).select_by_mask(is_clicked)


def _sample_uniform_point(nucleus: Instance, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(nucleus.pixels_xy)


def _sample_centred_point(nucleus: Instance, rng: np.random.Generator) -> np.ndarray:
    radius_px = np.sqrt(nucleus.area / np.pi)
    return nucleus.find_nearest_pixel_xy(rng.normal(nucleus.centroid_xy, _CENTRED_SD_RADII * radius_px))


def _sample_jitter(point_count: int, max_offset_px: float, rng: np.random.Generator) -> np.ndarray:
    offsets = np.full((point_count, 2), np.inf)
    while (is_rejected := np.hypot(*offsets.T) > max_offset_px).any():
        offsets[is_rejected] = rng.normal(0, max_offset_px / 2, (is_rejected.sum(), 2)).round()
    return offsets.astype(np.int64)


def draw_dots(points_xy: np.ndarray, shape_hw: Sequence[int], radius_px: float) -> np.ndarray:
    """Return an (H, W) uint8 mask of the pixels nearer than `radius_px` to a click: 1 pixel at 1, and 25 at 3."""
    offsets = np.arange(-int(radius_px), int(radius_px) + 1)
    dots = np.zeros(shape_hw, bool)
    dots[points_xy[:, 1], points_xy[:, 0]] = True
    return ndimage.binary_dilation(dots, np.hypot(offsets, offsets[:, None]) < radius_px).astype(np.uint8)
