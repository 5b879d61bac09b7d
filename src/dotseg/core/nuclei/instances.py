"""Instances as masks cropped to their boxes, so that memory scales with their area rather than the image's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
import scipy
import shapely
from numpy.typing import ArrayLike, DTypeLike

DEFAULT_CLASS = "nucleus"  # the class of an unclassified nucleus


@dataclass(frozen=True, eq=False)
class Instance:
    """One nucleus.

    Attributes:
        x: The image column of the mask's first pixel.
        y: The image row of the mask's first pixel.
        mask: (h, w) boolean, without an empty border.
        score: The confidence, from 0 to 1.
        category: The class name.
        predicted_box_xyxy: The box of a detector that predicts boxes separately from masks.
        class_probabilities: In the order of the model's classes. Empty if the model has no classifier.
        features: (F,) the classifier's input, from a detector that was loaded to extract it.
    """

    x: int
    y: int
    mask: np.ndarray
    score: float = 1.0
    category: str = DEFAULT_CLASS
    predicted_box_xyxy: tuple[float, ...] | None = None
    class_probabilities: tuple[float, ...] = ()
    features: np.ndarray | None = None

    @classmethod
    def from_mask(
        cls, mask: np.ndarray, x: int = 0, y: int = 0, score: float = 1.0, category: str = DEFAULT_CLASS
    ) -> Self | None:
        """Crop a `mask` at column `x` and row `y` to its bounding box. Returns None if it is empty."""
        mask = mask.astype(bool, copy=False)
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        if not width:
            return None
        return cls(x + left, y + top, mask[top : top + height, left : left + width].copy(), score, category)

    @property
    def box_xyxy(self) -> tuple[int, int, int, int]:
        """The bounding box in pixel edges: the last column is x2 - 1."""
        return self.x, self.y, self.x + self.mask.shape[1], self.y + self.mask.shape[0]

    @property
    def evaluation_box_xyxy(self) -> tuple[float, ...]:
        """The box for box AP: the predicted one, or else the mask's."""
        return self.predicted_box_xyxy or self.box_xyxy

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the bounding box."""
        x1, y1, x2, y2 = self.box_xyxy
        return slice(y1, y2), slice(x1, x2)

    @property
    def area(self) -> int:
        """The number of pixels."""
        return int(np.count_nonzero(self.mask))

    @property
    def centroid_xy(self) -> tuple[float, float]:
        """The centroid in pixel indices, the convention of clicks."""
        moments = cv2.moments(self.mask.view(np.uint8))
        return self.x + moments["m10"] / moments["m00"], self.y + moments["m01"] / moments["m00"]

    @property
    def pixels_xy(self) -> np.ndarray:
        """The (area, 2) image indices of the pixels."""
        return np.argwhere(self.mask)[:, ::-1] + (self.x, self.y)

    def find_nearest_pixel_xy(self, point_xy: ArrayLike) -> np.ndarray:
        """Return the x and y of the mask's pixel that is nearest to `point_xy`."""
        pixels_xy = self.pixels_xy
        return pixels_xy[np.square(pixels_xy - np.asarray(point_xy)).sum(1).argmin()]

    def compute_iou(self, other: "Instance") -> float:
        """Return the intersection over union of the two masks."""
        left = max(self.x, other.x)
        top = max(self.y, other.y)
        mask = self.mask[top - self.y :, left - self.x :]
        other_mask = other.mask[top - other.y :, left - other.x :]
        height, width = np.minimum(mask.shape, other_mask.shape)
        intersection = int(np.count_nonzero(mask[:height, :width] & other_mask[:height, :width]))
        return intersection / (self.area + other.area - intersection)

    def translate_by(self, x: int, y: int) -> Self:
        """Return the instance shifted by `x` columns and `y` rows. The mask is shared."""
        predicted_box_xyxy = self.predicted_box_xyxy and tuple(np.add(self.predicted_box_xyxy, (x, y, x, y)).tolist())
        unchanged = self.class_probabilities, self.features  # `replace` would take three times as long
        return type(self)(self.x + x, self.y + y, self.mask, self.score, self.category, predicted_box_xyxy, *unchanged)

    def scale_by(self, factor: float, shape_hw: Sequence[int]) -> Self | None:
        """Return the instance in an image that is resized by `factor` to `shape_hw`, or None if it vanishes."""
        box_xyxy = np.array(self.box_xyxy) * factor
        left, top = box_xyxy[:2].astype(int).tolist()
        right, bottom = np.minimum(np.ceil(box_xyxy[2:]), (shape_hw[1], shape_hw[0])).astype(int).tolist()
        if right <= left or bottom <= top:
            return None
        shift_xy = box_xyxy[:2] - (left, top) + (factor - 1) / 2
        matrix = np.column_stack([factor * np.eye(2), shift_xy])
        mask = cv2.warpAffine(self.mask.astype(np.float32), matrix, (right - left, bottom - top)) >= 0.5
        scaled = self.from_mask(mask, left, top, self.score, self.category)
        predicted_box_xyxy = self.predicted_box_xyxy and tuple(edge * factor for edge in self.predicted_box_xyxy)
        return scaled and replace(scaled, predicted_box_xyxy=predicted_box_xyxy)


def renumber_labels(labels: np.ndarray) -> np.ndarray:
    """Return a label image as int32 with consecutive ids from 1, in their original order. 0 stays background."""
    if labels.dtype.kind in "iu" and labels.size and labels.min() >= 0 and labels.max() <= labels.size:
        is_used = np.zeros(int(labels.max()) + 1, bool)  # a lookup table avoids sorting the pixels
        is_used[labels] = True
        is_used[0] = False
        return is_used.cumsum(dtype=np.int32)[labels]
    is_foreground = labels != 0
    renumbered = np.zeros(labels.shape, np.int32)
    renumbered[is_foreground] = np.unique(labels[is_foreground], return_inverse=True)[1] + 1
    return renumbered


def extract_instances(labels: np.ndarray) -> list[Instance]:
    """Return one instance per id of an (H, W) label image, in id order. An id may have several components."""
    labels = renumber_labels(labels)
    return [
        Instance(columns.start, rows.start, labels[rows, columns] == label_id)
        for label_id, (rows, columns) in enumerate(scipy.ndimage.find_objects(labels), 1)
    ]


def build_label_image(instances: Sequence[Instance], shape_hw: Sequence[int]) -> np.ndarray:
    """Build an int32 label image in which instance i has id i + 1. Later instances overwrite earlier ones."""
    return rasterise_instances(enumerate(instances, 1), 0, 0, shape_hw)


def rasterise_instances(
    values: Iterable[tuple[int, Instance]], x: int, y: int, shape_hw: Sequence[int], dtype: DTypeLike = np.int32
) -> np.ndarray:
    """Draw (value, instance) pairs into the window of `shape_hw` that starts at column `x` and row `y`."""
    image = np.zeros(shape_hw, dtype)
    for value, instance in values:
        x1, y1, x2, y2 = instance.box_xyxy
        left, right = max(x1, x), min(x2, x + shape_hw[1])
        top, bottom = max(y1, y), min(y2, y + shape_hw[0])
        if left < right and top < bottom:
            visible_mask = instance.mask[top - y1 : bottom - y1, left - x1 : right - x1]
            image[top - y : bottom - y, left - x : right - x][visible_mask] = value
    return image


def resolve_overlaps(
    instances: Iterable[Instance],
    shape_hw: Sequence[int],
    occupied_mask: np.ndarray | None = None,
    origin_xy: tuple[int, int] = (0, 0),
) -> list[Instance]:
    """Assign each pixel to the highest-scoring instance, and drop instances that keep under half of their area.

    Args:
        shape_hw: The size of a window that contains all instances.
        occupied_mask: The window's pixels that are already assigned. It is updated in place.
        origin_xy: The image position of the window's first pixel.

    Returns:
        The remaining instances, by descending score.
    """
    occupied_mask = np.zeros(shape_hw, bool) if occupied_mask is None else occupied_mask
    kept = []
    for instance in sorted(instances, key=lambda instance: -instance.score):
        left = instance.x - origin_xy[0]
        top = instance.y - origin_xy[1]
        height, width = instance.mask.shape
        is_occupied = occupied_mask[top : top + height, left : left + width]
        is_free = instance.mask > is_occupied
        free_area = np.count_nonzero(is_free)
        area = instance.area
        if 2 * free_area < area:
            continue
        is_occupied |= is_free
        if free_area == area:
            kept.append(instance)
        elif remainder := Instance.from_mask(is_free, instance.x, instance.y):
            kept.append(replace(instance, x=remainder.x, y=remainder.y, mask=remainder.mask, predicted_box_xyxy=None))
    return kept


def stack_boxes_xyxy(instances: Sequence[Instance]) -> np.ndarray:
    """Return the (N, 4) bounding boxes, in pixel edges."""
    return np.array([instance.box_xyxy for instance in instances], float).reshape(-1, 4)


def compute_padded_box(boxes_xyxy: np.ndarray, padding_px: int, shape_hw: tuple[int, int]) -> list[int]:
    """Return the bounding box of (N, 4) integer boxes, enlarged by `padding_px` and clipped to the image."""
    top_left_xy = np.maximum(boxes_xyxy[:, :2].min(0) - padding_px, 0)
    bottom_right_xy = np.minimum(boxes_xyxy[:, 2:].max(0) + padding_px, shape_hw[::-1])
    return [*top_left_xy.tolist(), *bottom_right_xy.tolist()]


def compute_centroids(instances: Sequence[Instance]) -> np.ndarray:
    """Return the (N, 2) centroids as x and y, in pixel indices."""
    return np.array([instance.centroid_xy for instance in instances]).reshape(-1, 2)


def compute_sparse_box_iou(a_xyxy: np.ndarray, b_xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index in `a_xyxy`, the index in `b_xyxy` and the IoU of each pair of touching (N, 4) boxes."""
    a_indices, b_indices = shapely.STRtree(shapely.box(*b_xyxy.T)).query(shapely.box(*a_xyxy.T))
    a = a_xyxy[a_indices]
    b = b_xyxy[b_indices]
    intersection = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).prod(1)
    area_a, area_b = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (a, b))
    return a_indices, b_indices, intersection / (area_a + area_b - intersection)
