"""Stain optical densities and fluorescence intensities, from an image's raw values."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress

import cv2
import numpy as np

from dotseg.core.nuclei.instances import Instance, rasterise_instances
from dotseg.core.nuclei.stains import DAB, EOSIN, HAEMATOXYLIN
from dotseg.core.nuclei.table import Table
from dotseg.postprocess.nuclei.measures.pixels import PackedPixels

_STAIN_VECTORS = {"haematoxylin": HAEMATOXYLIN, "eosin": EOSIN, "dab": DAB}
_UNMIXING_MATRIX = np.linalg.inv(np.array(list(_STAIN_VECTORS.values()))).astype(np.float32)
_MIN_TRANSMITTANCE = 1 / 255  # one grey level of 8 bits, so that the same stain reads the same at any bit depth


def compute_stain_densities(
    pixels: PackedPixels, rgb_values: np.ndarray, corner_xy: Sequence[int], glass_values: np.ndarray
) -> Table:
    """Compute each nucleus's mean base-10 optical density of haematoxylin, eosin and DAB, by colour deconvolution.

    Args:
        rgb_values: The (h, w, 3) raw values of the image window whose top left pixel is `corner_xy`.
        glass_values: The (nuclei, 3) raw values of full transmittance at each nucleus.
    """
    planes = np.ascontiguousarray(pixels.gather_values(rgb_values, corner_xy).T, np.float32)  # (3, pixels), for speed
    planes /= np.repeat(glass_values.T, pixels.areas, axis=1)
    log_transmittance = np.log(np.maximum(planes, _MIN_TRANSMITTANCE, out=planes), out=planes)
    stain_densities = (_UNMIXING_MATRIX.T / -math.log(10)) @ log_transmittance
    return {
        name: pixels.compute_means(np.maximum(densities, 0))
        for name, densities in zip(_STAIN_VECTORS, stain_densities, strict=True)
    }


class PerinuclearRings:
    """The background pixels within `width_px` of each of `nuclei`. The rings of two nuclei may overlap.

    Args:
        all_nuclei: Further nuclei, whose pixels are excluded too.
        corner_xy: The top left pixel of the image window, of `shape_hw`, that limits the rings.
    """

    def __init__(
        self,
        nuclei: Sequence[Instance],
        all_nuclei: Iterable[Instance],
        corner_xy: Sequence[int],
        shape_hw: Sequence[int],
        width_px: float,
    ) -> None:
        pad_px = int(width_px)
        offsets = np.arange(-pad_px, pad_px + 1)
        disc = (np.hypot(offsets, offsets[:, None]) <= width_px).astype(np.uint8)
        occupied = rasterise_instances(
            ((1, nucleus) for nucleus in (*all_nuclei, *nuclei)), corner_xy[0], corner_xy[1], shape_hw, bool
        )
        free = np.pad(~occupied, pad_px)
        rings = []
        for nucleus in nuclei:
            padded = cv2.copyMakeBorder(
                nucleus.mask.view(np.uint8), pad_px, pad_px, pad_px, pad_px, cv2.BORDER_CONSTANT
            )
            dilated = cv2.dilate(padded, disc)
            x = nucleus.x - corner_xy[0]
            y = nucleus.y - corner_xy[1]
            ring = dilated.view(bool) & free[y : y + dilated.shape[0], x : x + dilated.shape[1]]
            rings.append(Instance(nucleus.x - pad_px, nucleus.y - pad_px, ring))
        self.has_pixels = np.array([ring.mask.any() for ring in rings], bool)  # others may enclose a nucleus
        self.pixels = PackedPixels(list(compress(rings, self.has_pixels)))

    def compute_means(self, channel: np.ndarray, corner_xy: Sequence[int]) -> np.ndarray:
        """Return each ring's mean of an (h, w, 1) window at `corner_xy`, or NaN for an empty ring."""
        means = np.full(len(self.has_pixels), np.nan)
        means[self.has_pixels] = compute_channel_means(self.pixels, channel, corner_xy)
        return means


def compute_channel_means(pixels: PackedPixels, channel: np.ndarray, corner_xy: Sequence[int]) -> np.ndarray:
    """Return each nucleus's mean of an (h, w, 1) window whose top left pixel is `corner_xy`."""
    return pixels.compute_means(pixels.gather_values(channel, corner_xy))[:, 0]
