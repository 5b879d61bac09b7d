"""Each patient's hot spot: its row of hot_spots.csv, its figure and its outline for QuPath."""

import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import shapely

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_json
from dotseg.core.nuclei.study import StudyOptions
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.commands.nuclei.study.nuclei import StudyNuclei
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.nuclei.counts import divide_or_none
from dotseg.postprocess.nuclei.figures import draw_field
from dotseg.postprocess.nuclei.hot_spots import HotSpot, find_hot_spot_of_count, find_hot_spot_of_radius

log = logging.getLogger("dotseg")
HOT_SPOT_COLUMNS = (
    *("image", "class", "x", "y", "radius_px", "area_mm2", "cells", "count", "per_mm2", "percent"),
    *("figure", "flags"),
)
_MAX_FIGURE_PX = 2048
_MARGIN_FRACTION = 0.06
_AREA_SAMPLES_PER_SIDE = 128
_MIN_COVERED_FRACTION = 0.75


@dataclass(frozen=True)
class Field:
    """A hot spot in one image.

    Attributes:
        shape: The union of the regions that were searched, or None for all tissue.
        nuclei_xyr: (N, 3) centroids and radii of the nuclei in the field, in pixels.
        is_target: (N,) boolean.
    """

    result: StoredResult
    shape: shapely.Geometry | None
    hot_spot: HotSpot
    nuclei_xyr: np.ndarray
    is_target: np.ndarray

    @classmethod
    def from_nuclei(cls, nuclei: StudyNuclei, regions: list[str]) -> Self | None:
        """Search `regions` of an image. Returns None if they have too few nuclei."""
        options = nuclei.options
        indices = np.flatnonzero(nuclei.select_nuclei(regions))
        centroids_xy = nuclei.centroids_xy[indices]
        is_target = nuclei.is_target[indices]
        if options.hot_spot_mm2 and nuclei.result.um_per_px:
            radius_px = 1000 * math.sqrt(options.hot_spot_mm2 / math.pi) / nuclei.result.um_per_px
            hot_spot = find_hot_spot_of_radius(centroids_xy, is_target, radius_px)
        else:
            hot_spot = find_hot_spot_of_count(centroids_xy, is_target, options.hot_spot_cells or 0)
        if hot_spot is None:
            return None
        is_inside = np.linalg.norm(centroids_xy - hot_spot.centre_xy, axis=1) <= hot_spot.radius_px + 1e-6
        radii_px = np.sqrt(nuclei.table["area_px"].to_numpy()[indices[is_inside]] / np.pi)
        shape = shapely.union_all([nuclei.regions.shapes[name] for name in regions]) if nuclei.regions else None
        nuclei_xyr = np.column_stack([centroids_xy[is_inside], radii_px])
        return cls(nuclei.result, shape, hot_spot, nuclei_xyr, is_target[is_inside])

    @property
    def rank(self) -> tuple[int, float]:
        """Higher for more targets, and then for a smaller field."""
        return self.hot_spot.target_count, -self.hot_spot.radius_px * (self.result.um_per_px or 1)

    def write_files(self, directory: Path, label: str, number: int, options: StudyOptions) -> dict[str, Any]:
        """Write the figure and the outline into `directory`, and return the `HOT_SPOT_COLUMNS`.

        Args:
            label: The patient. With the unique `number`, it names the files.
        """
        hot_spot = self.hot_spot
        stem = "hot_spots/" + re.sub(r"\W+", "_", f"{number} {label}")[:60]
        circle = shapely.Point(hot_spot.centre_xy + 0.5).buffer(hot_spot.radius_px)
        properties = {"objectType": "annotation", "name": f"Hot spot of {options.hot_spot}"}
        feature = {"type": "Feature", "geometry": circle.__geo_interface__, "properties": properties}
        write_json(directory / f"{stem}.geojson", {"type": "FeatureCollection", "features": [feature]}, indent=None)

        flags = []
        figure = f"{stem}.jpg"
        try:
            save_image(directory / figure, self._render_figure())
        except DotsegError as error:
            log.warning("The hot spot of %s has no figure: %s", label, error)
            flags.append("no figure, since the image is missing or has changed")
            figure = ""
        area_mm2 = self._compute_area_mm2()
        if options.hot_spot_mm2 and area_mm2 is not None and area_mm2 < _MIN_COVERED_FRACTION * options.hot_spot_mm2:
            flags.append(f"only {area_mm2 / options.hot_spot_mm2:.0%} of the field is analysed tissue")
        return {
            "image": self.result.record.label,
            "class": options.hot_spot,
            "x": round(hot_spot.centre_xy[0]),
            "y": round(hot_spot.centre_xy[1]),
            "radius_px": round(hot_spot.radius_px, 1),
            "area_mm2": area_mm2,
            "cells": hot_spot.nucleus_count,
            "count": hot_spot.target_count,
            "per_mm2": divide_or_none(hot_spot.target_count, area_mm2),
            "percent": divide_or_none(100 * hot_spot.target_count, hot_spot.nucleus_count),
            "figure": figure,
            "flags": "; ".join(flags),
        }

    def _compute_area_mm2(self) -> float | None:
        """Measure the analysed tissue in the field on a point grid, since the field may cross its edge."""
        tissue = self.result.read_tissue_map()
        if tissue is None or not self.result.um_per_px:
            return None
        steps = (np.arange(_AREA_SAMPLES_PER_SIDE) + 0.5) * 2 / _AREA_SAMPLES_PER_SIDE - 1
        offsets_xy = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        offsets_xy = offsets_xy[np.linalg.norm(offsets_xy, axis=1) <= 1]
        points_xy = self.hot_spot.centre_xy + 0.5 + self.hot_spot.radius_px * offsets_xy
        size_xy = self.result.record.details["shape_hw"][::-1]
        points_xy = points_xy[((points_xy >= 0) & (points_xy < size_xy)).all(1)]
        if self.shape:
            points_xy = points_xy[shapely.contains_xy(self.shape, *points_xy.T)]
        columns, rows = (points_xy / size_xy * tissue.labels.shape[::-1]).astype(int).T
        circle_mm2 = math.pi * (self.hot_spot.radius_px * self.result.um_per_px / 1000) ** 2
        return float(circle_mm2 * tissue.analysed_mask[rows, columns].sum() / len(offsets_xy))

    def _render_figure(self) -> np.ndarray:
        reader = self.result.open_reader()
        half_side_px = (1 + _MARGIN_FRACTION) * self.hot_spot.radius_px + self.nuclei_xyr[:, 2].max()
        corners_xy = self.hot_spot.centre_xy + np.array([[-half_side_px], [half_side_px]])
        (left, top), (right, bottom) = corners_xy.clip(0, reader.shape_hw[::-1]).astype(int).tolist()
        scale = min(_MAX_FIGURE_PX / max(right - left, bottom - top), 1)
        level = sum(downsample <= 1 / scale for downsample in reader.raster.downsamples) - 1
        pixels = reader.levels.normalise_pixels(reader.read_raw_values(np.s_[top:bottom, left:right], level))
        figure = cv2.resize(
            pixels, (math.ceil((right - left) * scale), math.ceil((bottom - top) * scale)), interpolation=cv2.INTER_AREA
        )
        circles_xyr = np.vstack([self.nuclei_xyr, [*self.hot_spot.centre_xy, self.hot_spot.radius_px]])
        circles_xyr = (circles_xyr - (left, top, 0)) * scale
        draw_field(figure, circles_xyr[-1], circles_xyr[:-1], self.is_target)
        return figure
