"""The annotated regions of an image. Tissue outside them is unlabelled, not background."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.annotations import Area, check_declared_size

_CONTEXT_PX = 48  # the margin of tissue that is read around a region of a slide


@dataclass(frozen=True, eq=False)
class Regions:
    """The `finished` areas less the `ignored` ones. Without finished areas, the whole image counts as one."""

    source: Path | None = None
    finished: Sequence[Area] = ()
    ignored: Sequence[Area] = ()
    size_xy: tuple[int, int] | None = None  # of the image, if the file states it

    def contains_points(self, points_xy: np.ndarray) -> np.ndarray:
        """Return an (N,) boolean array of the points, in the corner convention, that lie in finished tissue."""
        is_inside = np.full(len(points_xy), not self.finished)
        for area in self.finished:
            is_inside |= shapely.intersects_xy(area.shape, *points_xy.T)
        for area in self.ignored:
            is_inside &= ~shapely.intersects_xy(area.shape, *points_xy.T)
        return is_inside

    def rasterise_mask(self, shape_hw: Sequence[int]) -> np.ndarray:
        """Return an (H, W) boolean mask of the pixels whose centres lie in finished tissue.

        Raises:
            DotsegError: If the mask is empty, or the regions were drawn on an image of another size.
        """
        check_declared_size(self.source, self.size_xy, shape_hw)
        height, width = shape_hw[:2]
        mask = np.full((height, width), not self.finished)
        for areas, value in ((self.finished, True), (self.ignored, False)):
            for area in areas:
                x1, y1, x2, y2 = np.clip(area.shape.bounds, 0, (width, height, width, height)).round().astype(int)
                shapely.prepare(area.shape)
                is_inside = shapely.intersects_xy(area.shape, np.arange(x1, x2) + 0.5, np.arange(y1, y2)[:, None] + 0.5)
                mask[y1:y2, x1:x2][is_inside] = value
        if not mask.any():
            raise DotsegError(f"{self.source}: marks no region within its {width}x{height} image")
        return mask

    def compute_bounding_boxes(self, shape_hw: Sequence[int]) -> list[tuple[int, ...]]:
        """Return disjoint (x1, y1, x2, y2) boxes within the slide that cover the finished areas with a margin."""
        check_declared_size(self.source, self.size_xy, shape_hw)
        height, width = shape_hw[:2]
        slide = shapely.box(0, 0, width, height)
        parts = shapely.get_parts([area.shape for area in self.finished])
        margins_xyxy = np.repeat((-_CONTEXT_PX, _CONTEXT_PX), 2)
        boxes = [shapely.box(*np.round(p.bounds) + margins_xyxy) for p in parts if slide.intersects(p.envelope)]
        if not boxes:
            raise DotsegError(f"{self.source}: marks no region within its {width}x{height} slide")
        while len(merged_boxes := _merge_overlapping_boxes(boxes)) < len(boxes):
            boxes = merged_boxes
        return sorted(tuple(map(int, box.intersection(slide).bounds)) for box in boxes)

    def crop_to_box(self, box_xyxy: Sequence[int]) -> Self:
        """Return the areas whose bounds intersect a box, relative to its top left corner."""
        box = shapely.box(*box_xyxy)
        corner_xy = np.array(box_xyxy[:2])

        def crop_areas(areas: Sequence[Area]) -> list[Area]:
            nearby = [area for area in areas if box.intersects(area.shape.envelope)]
            return [replace(area, shape=shapely.transform(area.shape, lambda xy: xy - corner_xy)) for area in nearby]

        return replace(self, finished=crop_areas(self.finished), ignored=crop_areas(self.ignored), size_xy=None)


def _merge_overlapping_boxes(boxes: Sequence[shapely.Geometry]) -> list[shapely.Geometry]:
    return list(shapely.envelope(shapely.get_parts(shapely.union_all(boxes))))
