"""A test of whether clicks lie on nuclei. Mirrored, rotated or wrongly scaled ones often still fit in the image."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import cv2
import numpy as np
import scipy

from dotseg.core.nuclei.outlines import sample_nearest_pixels

_IDENTITY_TRANSFORM = "as given"
_MAX_CLICKS_PER_IMAGE = 1000
_CANDIDATE_SCALE_FACTORS = np.geomspace(1 / 8, 12, 3000)  # from micrometres, or a pyramid level, to pixels
_MIN_CLICKS_FOR_SCALE_SEARCH = 15
_MIN_CLICKS_FOR_MISALIGNMENT = 50  # to reject clicks when no transform explains them
_MIN_MEAN_CONTRAST = 0.25  # in standard deviations
_MIN_CONTRAST_GAIN = 2.5  # of a corrected reading over the clicks as given
_DEFAULT_RADIUS_PX = 9


@dataclass(frozen=True)
class ClickAlignment:
    """Sums of the local contrast at the clicks, in standard deviations over the image. Random points sum to 0."""

    click_count: int = 0
    contrast_sums: dict[str, float] = field(default_factory=dict)  # by the description of a transform that was undone
    scale_correction: float | None = None  # the factor that puts one image's clicks on nuclei

    @classmethod
    def from_image(cls, image: np.ndarray, points_xy: np.ndarray, radius_px: float) -> Self:
        """Measure the clicks on an (H, W, 3) uint8 image with dark nuclei of about `radius_px`."""
        points_xy = points_xy[:: 1 + len(points_xy) // _MAX_CLICKS_PER_IMAGE]
        click_count = len(points_xy)
        contrast = _compute_local_contrast(image, _DEFAULT_RADIUS_PX)
        if radius_px > 1.5 * _DEFAULT_RADIUS_PX:  # misaligned clicks inflate the estimate too, so verify it
            coarse_contrast = _compute_local_contrast(image, radius_px)
            if _is_contrast_significant(_sum_contrast(coarse_contrast, points_xy), click_count, 3):
                contrast = coarse_contrast
        transformed_points = _undo_transforms(points_xy, image.shape)
        sums = {name: _sum_contrast(contrast, xy) for name, xy in transformed_points.items()}
        is_aligned = _is_contrast_significant(sums[_IDENTITY_TRANSFORM], click_count, 4)
        if is_aligned or click_count < _MIN_CLICKS_FOR_SCALE_SEARCH:
            return cls(click_count, sums)
        return cls(click_count, sums, _estimate_scale_correction(contrast, points_xy, sums[_IDENTITY_TRANSFORM]))

    def __add__(self, other: Self) -> Self:
        sums: Counter[str] = Counter()
        sums.update(self.contrast_sums)
        sums.update(other.contrast_sums)
        return type(self)(self.click_count + other.click_count, dict(sums))

    def get_error_message(self) -> str | None:
        """Return the cause if the clicks are significantly misaligned."""
        if not self.click_count:
            return None
        magnitudes = {name: abs(value) for name, value in self.contrast_sums.items()}
        identity_sum = magnitudes[_IDENTITY_TRANSFORM]
        best_transform = max(magnitudes, key=magnitudes.__getitem__)
        best_sum = magnitudes[best_transform]
        if _is_contrast_significant(best_sum, self.click_count, 4) and best_sum > _MIN_CONTRAST_GAIN * identity_sum:
            return f"the clicks do not sit on nuclei: {best_transform}"
        if self.scale_correction:
            return (
                f"the clicks look like microns, not pixels: they sit on nuclei if scaled by {self.scale_correction:.3g}"
            )
        if self.click_count >= _MIN_CLICKS_FOR_MISALIGNMENT and identity_sum < _MIN_MEAN_CONTRAST * self.click_count:
            return "the clicks sit on nuclei no more than random points do; are they in microns, or of another image?"
        return None


def _undo_transforms(points_xy: np.ndarray, shape_hw: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Return the (N, 2) points under each of the eight flips and rotations, keyed by the mistake that it corrects."""
    x, y = points_xy.T
    right = shape_hw[1] - 1
    bottom = shape_hw[0] - 1
    coordinates = {
        _IDENTITY_TRANSFORM: (x, y),
        "x and y look swapped": (y, x),
        "y looks counted from the bottom": (x, bottom - y),
        "x looks counted from the right": (right - x, y),
        "they look made on a view that was upside down": (right - x, bottom - y),
        "they look made on a view that was turned to the right": (y, bottom - x),
        "they look made on a view that was turned to the left": (right - y, x),
        "they look made on a view that was turned and mirrored": (right - y, bottom - x),
    }
    return {name: np.column_stack(xy) for name, xy in coordinates.items()}


def _sum_contrast(contrast: np.ndarray, points_xy: np.ndarray) -> float:
    return float(sample_nearest_pixels(contrast, points_xy).sum())


def _compute_local_contrast(image: np.ndarray, radius_px: float) -> np.ndarray:
    """Return (H, W) how much darker each pixel is than its surroundings, in standard deviations over the image."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    centre_px = 2 * round(0.4 * radius_px) + 1
    surround_px = 2 * round(3.5 * radius_px) + 1
    centre = cv2.blur(grey, (centre_px, centre_px))
    surround = cv2.blur(grey, (surround_px, surround_px))
    contrast = cv2.subtract(surround, centre, dtype=cv2.CV_32F)
    return contrast / (float(contrast[::3, ::3].std()) + 1)


def _is_contrast_significant(contrast_sum: float, click_count: int, min_z_score: float) -> bool:
    # Either sign counts, since nuclei are bright in fluorescence.
    return bool(abs(contrast_sum) > max(_MIN_MEAN_CONTRAST * click_count, min_z_score * np.sqrt(click_count)))


def _estimate_scale_correction(contrast: np.ndarray, points_xy: np.ndarray, identity_sum: float) -> float | None:
    sums = np.abs(sample_nearest_pixels(contrast, points_xy * _CANDIDATE_SCALE_FACTORS[:, None, None]).sum(1))
    # A small factor concentrates the clicks on one spot, so each sum is compared with those of similar factors.
    noise_floors = 4 * scipy.ndimage.median_filter(sums, 301)
    best_index = int((sums - noise_floors).argmax())
    best_sum = sums[best_index]
    is_prominent = best_sum > max(noise_floors[best_index], _MIN_CONTRAST_GAIN * abs(identity_sum))
    if is_prominent and _is_contrast_significant(best_sum, len(points_xy), 5):
        return float(_CANDIDATE_SCALE_FACTORS[best_index])
    return None
