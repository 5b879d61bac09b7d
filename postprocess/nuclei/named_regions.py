"""Named regions in which nuclei are counted. Coordinates follow the corner convention: pixel i spans [i, i + 1)."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import shapely

from dotseg.postprocess.nuclei.tiling import Window

# A window that starts at a multiple of this gives the network the same sampling grid as the whole image.
_ALIGNMENT_PX = 1024
# Assigns a centroid on the boundary between two regions to exactly one of them.
_TIE_BREAK_OFFSET_XY = np.array([1e-6, 2.7e-7])


class NamedRegions:
    """Regions by name. They may overlap and have holes; a nucleus counts in each one that contains its centroid.

    Attributes:
        flags: Reasons to distrust the regions, for the result's `flags` column.
    """

    def __init__(self, shapes: Mapping[str, shapely.Geometry], flags: Sequence[str] = ()) -> None:
        self.shapes = dict(shapes)
        self.flags = list(flags)
        self.union = shapely.union_all(list(shapes.values()))
        shapely.prepare([self.union, *shapes.values()])

    def compute_membership(self, centroids_xy: np.ndarray) -> np.ndarray:
        """Return a (regions, N) boolean array for (N, 2) centroids in pixel indices."""
        x, y = (centroids_xy + 0.5 + _TIE_BREAK_OFFSET_XY).T
        return np.array([shapely.contains_xy(shape, x, y) for shape in self.shapes.values()])

    def contains_points(self, centroids_xy: np.ndarray) -> np.ndarray:
        """Return an (N,) boolean array of the centroids that lie in any region."""
        return np.asarray(self.compute_membership(centroids_xy).any(0))

    def join_region_names(self, membership: np.ndarray) -> np.ndarray:
        """Return, for each column of the (regions, N) `membership`, its regions' names joined by "; "."""
        joined_names = np.full(membership.shape[1], "", object)
        for name, is_inside in zip(self.shapes, membership, strict=True):
            joined_names[is_inside] = [f"{others}; {name}" if others else name for others in joined_names[is_inside]]
        return joined_names

    def rasterise_union(self, output_hw: Sequence[int], factor: float) -> np.ndarray:
        """Return the boolean mask of all regions, in the image resized by `factor` to `output_hw`."""
        mask = np.zeros(output_hw, np.uint8)
        for polygon in shapely.get_parts(self.union):
            rings = [np.array(ring.coords) * factor - 0.5 for ring in shapely.get_rings(polygon)]
            cv2.fillPoly(mask, [np.rint(ring).astype(np.int32) for ring in rings], (1,))
        return mask.view(bool)

    def compute_covered_fractions(self, mask: np.ndarray, factor: float) -> list[float]:
        """Return the fraction of each region that a boolean `mask` covers, in the image resized by `factor`."""
        fractions = []
        for shape in self.shapes.values():
            left, top, right, bottom = (np.nan_to_num(shape.bounds) * factor).clip(0).astype(int)  # NaN if it is empty
            covered = mask[top : bottom + 1, left : right + 1]
            if covered.any():
                x = (left + np.arange(covered.shape[1]) + 0.5) / factor
                y = (top + np.arange(covered.shape[0]) + 0.5) / factor
                covered = covered[shapely.contains_xy(shape, x, y[:, None])]
            fractions.append(int(np.count_nonzero(covered)) / max(covered.size, 1))
        return fractions

    def get_read_window(self, window: Window, core: Window, margin_px: int) -> Window | None:
        """Shrink a block's `window` to the regions within its `core`, plus `margin_px` of context.

        Returns:
            None if no region intersects `core`.
        """
        rows, columns = core
        core_box = shapely.box(columns.start - 1, rows.start - 1, columns.stop + 1, rows.stop + 1)
        if not self.union.intersects(core_box):
            return None
        left, top, right, bottom = self.union.intersection(core_box).bounds
        return _shrink_slice(window[0], top, bottom, margin_px), _shrink_slice(window[1], left, right, margin_px)


def _shrink_slice(full_slice: slice, low: float, high: float, margin_px: int) -> slice:
    unused_px = max(int(low) - margin_px - full_slice.start, 0)
    start = full_slice.start + unused_px // _ALIGNMENT_PX * _ALIGNMENT_PX
    stop = min(int(high) + 1 + margin_px, full_slice.stop)
    return slice(start, stop)
