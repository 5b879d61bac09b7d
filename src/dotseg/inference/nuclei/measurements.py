"""The table of an image's nuclei: its columns and their units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.postprocess.nuclei.measures.intensities import (
    PerinuclearRings,
    compute_channel_means,
    compute_stain_densities,
)
from dotseg.postprocess.nuclei.measures.pixels import PackedPixels
from dotseg.postprocess.nuclei.measures.shapes import measure_shapes
from dotseg.postprocess.nuclei.tiling import Window

RING_WIDTH_UM, RING_WIDTH_PX = 2.0, 4.0  # of the perinuclear ring, with and without a pixel size


@dataclass(frozen=True)
class NucleusMeasurer:
    """Measures the shape and intensity of the nuclei of one image.

    Attributes:
        um_per_px: If None, lengths are in pixels and `area_um2` is NaN.
        dab_threshold: The mean DAB optical density from which a nucleus is positive. It requires a brightfield image.
    """

    reader: ImageReader
    um_per_px: float | None
    dab_threshold: float | None

    def __post_init__(self) -> None:
        if self.dab_threshold is not None and not self.is_brightfield:
            raise DotsegError(f"{self.reader.raster.source}: is no brightfield colour image, so it has no DAB")

    @property
    def is_brightfield(self) -> bool:
        """Whether the image is RGB on a light background, so that colour deconvolution applies."""
        return len(self.reader.channel.indices) == 3 and not self.reader.overview.is_dark

    @property
    def ring_width_px(self) -> float:
        """The width of the perinuclear ring in the image's pixels."""
        return max(RING_WIDTH_UM / self.um_per_px, 1) if self.um_per_px else RING_WIDTH_PX

    def measure_nuclei(
        self, window: Window, values: np.ndarray, all_nuclei: Sequence[Instance], nuclei: list[Instance]
    ) -> Table:
        """Return one row for each of `nuclei`, which lie in `window` and have the image's coordinates.

        Args:
            values: (h, w, 1 or 3) raw values of the selected channels in `window`.
            all_nuclei: Every nucleus in `window`, including those of other blocks. Rings exclude their pixels.
        """
        pixels = PackedPixels(nuclei)
        table = self._measure_shapes(pixels, nuclei)
        if self.is_brightfield:
            return table | self._measure_stains(pixels, window, values)
        return table | self._measure_channels(pixels, window, values, nuclei, all_nuclei)

    def create_empty_table(self) -> Table:
        """Create a table with this image's columns and no rows."""
        values = np.zeros((1, 1, len(self.reader.channel.indices)), np.uint8)
        return self.measure_nuclei(np.s_[0:1, 0:1], values, [], [])

    def _measure_shapes(self, pixels: PackedPixels, nuclei: list[Instance]) -> Table:
        shapes = measure_shapes(pixels)
        left, top, width, height = pixels.boxes_xywh.T
        table = {
            "x": shapes["x"].round(2),
            "y": shapes["y"].round(2),
            "box_x": left,
            "box_y": top,
            "box_width": width,
            "box_height": height,
            "area_px": pixels.areas,
            "score": np.array([nucleus.score for nucleus in nuclei], float).round(4),
            "class": np.array([nucleus.category for nucleus in nuclei], object),
            "area_um2": (pixels.areas * (self.um_per_px or np.nan) ** 2).round(3),
            "region": np.full(len(nuclei), "", object),
        }
        unit = "um" if self.um_per_px else "px"
        for name in ("perimeter", "major_axis", "minor_axis"):
            table[f"{name}_{unit}"] = (shapes[name] * (self.um_per_px or 1)).round(3)
        for name in ("eccentricity", "solidity"):
            table[name] = shapes[name].round(4)
        return table

    def _measure_stains(self, pixels: PackedPixels, window: Window, values: np.ndarray) -> Table:
        levels = self.reader.levels
        # For an image without glass. A file of more than 8 bits does not state its white level.
        white_level = 255 if values.dtype == np.uint8 else (255 - levels.bias) / levels.gain
        glass_values = self.reader.overview.get_glass(white_level).sample_points(pixels.boxes_xywh[:, :2])
        densities = compute_stain_densities(pixels, values, (window[1].start, window[0].start), glass_values)
        table = {f"{name}_od": means.round(4) for name, means in densities.items()}
        if self.dab_threshold is not None:
            table["dab_positive"] = (table["dab_od"] >= self.dab_threshold).astype(np.int64)
        return table

    def _measure_channels(
        self,
        pixels: PackedPixels,
        window: Window,
        values: np.ndarray,
        nuclei: list[Instance],
        all_nuclei: Sequence[Instance],
    ) -> Table:
        """Measure the nuclear and ring means of every channel, reading one at a time since a slide may have dozens."""
        raster = self.reader.raster
        loaded_indices = self.reader.channel.indices
        corner_xy = window[1].start, window[0].start
        rings = PerinuclearRings(nuclei, all_nuclei, corner_xy, values.shape[:2], self.ring_width_px)
        table = {}
        for index, name in enumerate(raster.channels):
            if index in loaded_indices:
                channel = values[..., [loaded_indices.index(index)]]
            else:
                channel = raster.read(window, 0, [index])
            suffix = name if name and raster.channels.count(name) == 1 else str(index + 1)
            table[f"mean_{suffix}"] = _round_means(compute_channel_means(pixels, channel, corner_xy))
            table[f"ring_{suffix}"] = _round_means(rings.compute_means(channel, corner_xy))
        return table


def _round_means(means: np.ndarray) -> np.ndarray:
    """Round to at least five significant digits, since raw values range from photon counts to small fractions."""
    magnitudes = np.abs(means)
    return np.select([magnitudes >= 10, magnitudes >= 0.01], [means.round(3), means.round(6)], means)
