"""Star-convex outlines, and the polar grid on which the networks predict them.

All lengths are at the working scale: images are resized until a typical nucleus has a radius of `RADIUS_PX`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from dotseg.core.nuclei.instances import Instance

RADIUS_PX = 9.0
CELL_PX = 2  # the stride of the dense detector's output maps
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
DIRECTIONS_XY = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)
# The rings widen outwards, from half a pixel to four, and end at 4.5 typical radii.
_RING_EDGES_PX = (RADIUS_PX * (np.geomspace(0.5, 5, 25) - 0.5)).astype(np.float32)
RING_WIDTHS_PX = np.diff(_RING_EDGES_PX)
RING_RADII_PX = _RING_EDGES_PX[:-1] + RING_WIDTHS_PX / 2
POLAR_XY = DIRECTIONS_XY[:, None] * RING_RADII_PX[:, None]  # (rays, rings, 2) about a centre

_SUBPIXEL_BITS = 4
_STROKE_PX = 0.45  # OpenCV fills the pixels on a polygon's edge too


@dataclass(frozen=True)
class Outlines:
    """N star-convex polygons.

    Attributes:
        centres_xy: (N, 2), in pixel indices.
        rays_px: (N, 32) distances from the centre to the outline, along `DIRECTIONS_XY`.
    """

    centres_xy: np.ndarray
    rays_px: np.ndarray

    @property
    def radii_px(self) -> np.ndarray:
        """The (N,) radii of discs with the same areas."""
        return np.sqrt(np.square(self.rays_px).mean(1))

    @property
    def centroids_xy(self) -> np.ndarray:
        """The (N, 2) centroids, in pixel indices."""
        areas = np.square(self.rays_px) + 1e-6
        return self.centres_xy + 2 / 3 * (areas * self.rays_px) @ DIRECTIONS_XY / areas.sum(1, keepdims=True)

    def scale_by(self, factor: float) -> Self:
        """Return the outlines in an image that is resized by `factor`."""
        return type(self)(scale_points_xy(self.centres_xy, factor), self.rays_px * factor)

    def to_instances(
        self, shape_hw: Sequence[int], scores: np.ndarray, categories: Sequence[str], features: np.ndarray | None = None
    ) -> Iterator[Instance]:
        """Rasterise each outline, clipped to the image, and skip the empty ones. The instances may overlap."""
        corners_xy = self.centres_xy[:, None] + (self.rays_px - _STROKE_PX).clip(0)[..., None] * DIRECTIONS_XY
        first_xy = np.rint(corners_xy.min(1)).astype(int).clip(0)
        size_xy = np.minimum(np.rint(corners_xy.max(1)).astype(int) + 1, (shape_hw[1], shape_hw[0])) - first_xy
        polygons = np.rint((corners_xy - first_xy[:, None]) * 2**_SUBPIXEL_BITS).astype(np.int32)
        rows = zip(first_xy.tolist(), size_xy.tolist(), polygons, scores.tolist(), categories, strict=True)
        for index, ((x, y), (width, height), polygon, score, category) in enumerate(rows):
            if width > 0 and height > 0:
                mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [polygon], (1,), shift=_SUBPIXEL_BITS)
                if instance := Instance.from_mask(mask, x, y, round(score, 6), category):
                    yield instance if features is None else replace(instance, features=features[index])


def scale_points_xy(points_xy: np.ndarray, factor: float) -> np.ndarray:
    """Map (..., 2) pixel indices to the result of `resize_image(image, factor)`."""
    return (points_xy + 0.5) * factor - 0.5


def resize_image(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize an (H, W, channels) image by exactly `factor` on both axes, however the new size is rounded."""
    padding_px = int(np.ceil(1 / factor)) - min(image.shape[:2])
    if padding_px > 0:  # the result would be empty
        image = np.pad(image, ((0, padding_px), (0, padding_px), (0, 0)), mode="edge")
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=interpolation)


def resample_to_box(
    grid: np.ndarray, box_xyxy: Sequence[float], shape_hw: Sequence[int]
) -> tuple[np.ndarray, int, int]:
    """Interpolate a 2-D `grid` that spans `box_xyxy` bilinearly at an image's pixels, with zeros outside the box.

    Returns:
        The values in a window around the box, clipped to `shape_hw`, and the x and y of the window's first pixel.
    """
    x1, y1, x2, y2 = box_xyxy
    row_weights, top = _compute_interpolation_weights(y1, y2, grid.shape[0], shape_hw[0])
    column_weights, left = _compute_interpolation_weights(x1, x2, grid.shape[1], shape_hw[1])
    return row_weights @ grid @ column_weights.T, left, top


def sample_nearest_pixels(array: np.ndarray, points_xy: np.ndarray, fill_value: int = 0) -> np.ndarray:
    """Sample an (H, W) array at the pixels nearest to (..., 2) points, with `fill_value` outside it."""
    columns, rows = np.moveaxis(np.rint(points_xy).astype(int), -1, 0)
    clipped_rows = rows.clip(0, array.shape[0] - 1)
    clipped_columns = columns.clip(0, array.shape[1] - 1)
    is_inside = (rows == clipped_rows) & (columns == clipped_columns)
    return np.where(is_inside, array[clipped_rows, clipped_columns], fill_value)


def _compute_interpolation_weights(start: float, stop: float, cell_count: int, length: int) -> tuple[np.ndarray, int]:
    """Return the (pixels, cells) linear weights along an axis of `length` pixels, and the first pixel's index."""
    first_pixel = min(max(int(start) - 1, 0), length - 1)
    pixels = np.arange(first_pixel, min(max(int(stop), first_pixel) + 2, length), dtype=np.float32)
    cell_positions = (pixels + (0.5 - start)) * (cell_count / max(stop - start, 1e-6)) - 0.5
    distances = np.abs(cell_positions[:, None] - np.arange(cell_count, dtype=np.float32))
    return (1 - distances).clip(0), first_pixel
