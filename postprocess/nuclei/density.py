"""Maps of the density of each nucleus class on a slide."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from dotseg.core.nuclei.table import Table

_MAX_CELLS_PER_SIDE = 500
_SMOOTHING_RADII = 15  # in nucleus radii: about 50 µm


class DensityMaps:
    """Per-class nucleus counts on a coarse grid over an image of `shape_hw` pixels."""

    def __init__(self, shape_hw: tuple[int, int], classes: Sequence[str]) -> None:
        self.classes = classes
        self.cell_px = math.ceil(max(shape_hw) / _MAX_CELLS_PER_SIDE)
        self.grid_shape = [math.ceil(length / self.cell_px) for length in shape_hw]
        self.counts = {name: np.zeros(self.grid_shape, np.float32) for name in classes}  # by the title of the map

    def add_table(self, table: Table) -> None:
        """Count the nuclei of a measurement table, by its columns `x`, `y`, `class` and any `dab_positive`."""
        rows = (table["y"] // self.cell_px).astype(int)
        columns = (table["x"] // self.cell_px).astype(int)
        masks = {name: table["class"] == name for name in self.classes}
        if "dab_positive" in table:
            masks["DAB-positive nuclei"] = table["dab_positive"] > 0
        for title, mask in masks.items():
            counts = self.counts.setdefault(title, np.zeros(self.grid_shape, np.float32))
            np.add.at(counts, (rows[mask], columns[mask]), 1)

    def save_plot(self, path: Path, counting_mask: np.ndarray, radius_px: float, um_per_px: float | None) -> None:
        """Write one smoothed density map per class.

        Args:
            counting_mask: The counted area of the whole image, at any resolution. The rest is left blank.
            radius_px: Of a typical nucleus; it sets the smoothing.
        """
        from matplotlib.figure import Figure  # slow to import

        from dotseg.postprocess.plots import save_figure

        height, width = self.grid_shape
        coverage = cv2.resize(counting_mask.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        sd_cells = max(_SMOOTHING_RADII * radius_px / self.cell_px, 1)
        cell_side = self.cell_px * (um_per_px or 1) / 1000  # in mm, or in thousands of pixels
        areas = cv2.GaussianBlur(coverage, (0, 0), sd_cells).clip(0.2) * cell_side**2
        extent = (0, width * cell_side, height * cell_side, 0)
        length_unit = "mm" if um_per_px else "thousands of pixels"
        density_unit = "per mm²" if um_per_px else "per million pixels"

        column_count = min(len(self.counts), 3)
        row_count = math.ceil(len(self.counts) / column_count)
        row_height_inches = np.clip(5 * height / width + 0.7, 2.5, 9)
        figure = Figure(figsize=(6 * column_count, row_count * row_height_inches), layout="constrained")
        for number, (name, counts) in enumerate(self.counts.items(), 1):
            axes = figure.add_subplot(row_count, column_count, number)
            density = cv2.GaussianBlur(counts, (0, 0), sd_cells) / areas
            heat_map = axes.imshow(np.ma.masked_where(coverage < 0.05, density), "viridis", vmin=0, extent=extent)
            figure.colorbar(heat_map, label=density_unit, shrink=0.8)
            axes.set_title(name, parse_math=False)
            axes.set_xlabel(length_unit)
        save_figure(path, figure)
