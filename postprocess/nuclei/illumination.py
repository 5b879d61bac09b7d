"""Flat-field estimation from an image itself: the colour of its glass, or the brightness of its fluorescent nuclei."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from dotseg.postprocess.nuclei.tiling import Window

_MAX_SAMPLES = 60_000
_FIELD_PX = 64  # the side of the glass field
# These five are fractions of the light level.
_MAX_GLASS_GRADIENT = 0.03
_MIN_GLASS_LEVEL = 0.55
_GLASS_TOLERANCE = 0.02
_MAX_GREEN_DEFICIT, _MAX_GREEN_EXCESS = 0.04, 0.08  # eosin and haematoxylin absorb green; a lamp's tint does not
_MAX_LAMP_TINT = 0.35  # the difference between red and blue, relative to the brightest channel
_MIN_GLASS_FRACTION = 0.01
_MIN_UNPADDED_GLASS_FRACTION = 0.15
_MAX_LIGHTER_FRACTION = 0.03
_FIT_ITERATIONS = 8
_MIN_GLASS_GAIN = 1.12  # the detector copes with less

_ENVELOPE_RADII = 24  # the side of the window whose brightest nuclei set the local contrast
_MIN_CONTRAST_TO_TEXTURE = 5  # nuclei stand out from the dimmer half of the window; autofluorescence does not
_BRIGHT_PERCENTILE = 90
_MIN_GAIN, _MAX_GAIN = 3, 20  # the detector copes with less dimming, and more is no signal


@dataclass(frozen=True)
class Field:
    """(h, w) or (h, w, channels) `values` that span an image of `shape_hw` at a lower resolution."""

    values: np.ndarray
    shape_hw: tuple[int, ...]

    def sample_points(self, points_xy: np.ndarray) -> np.ndarray:
        """Return the N values nearest to (N, 2) pixel indices of the image."""
        columns, rows = (points_xy * self.values.shape[1::-1] / self.shape_hw[::-1]).astype(int).T
        return self.values[rows, columns]

    def sample_window(self, window: Window, output_hw: tuple[int, ...]) -> np.ndarray:
        """Interpolate the field over a window of the image, as (*output_hw, channels)."""
        field_per_image_xy = np.divide(self.values.shape[1::-1], self.shape_hw[::-1])
        start_xy, stop_xy = np.array([(span.start, span.stop) for span in window[::-1]]).T * field_per_image_xy
        step_xy = (stop_xy - start_xy) / output_hw[1::-1]
        matrix = np.column_stack([np.diag(step_xy), start_xy + (step_xy - 1) / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.atleast_3d(cv2.warpAffine(self.values, matrix, output_hw[1::-1], None, flags, cv2.BORDER_REPLICATE))


def estimate_glass(values: np.ndarray, light_level: float, shape_hw: tuple[int, int]) -> Field | None:
    """Fit a quadratic surface to the brightest smooth pixels that have a lamp's colour.

    Args:
        values: The (h, w, 1 or 3) stored values of an overview of an image of `shape_hw`.
        light_level: The stored value of the image's light parts.

    Returns:
        The stored value of bare glass in each channel, or None if the image shows none.
    """
    stride = max(math.isqrt(values[..., 0].size // _MAX_SAMPLES), 1)
    blurred = np.atleast_3d(cv2.blur(values, (3, 3)))[::stride, ::stride].astype(np.float32)
    is_candidate = _find_glass_candidates(blurred / light_level)
    if is_candidate.mean() < _MIN_GLASS_FRACTION:
        return None
    colours = blurred[is_candidate]
    terms = _compute_quadratic_terms(is_candidate.shape)[is_candidate]
    brightness = colours.mean(1)
    tolerance = _GLASS_TOLERANCE * light_level
    is_inlier = np.abs(brightness - np.percentile(brightness, 97, method="nearest")) < tolerance
    for _ in range(_FIT_ITERATIONS):  # the inliers spread from the brightest glass into dark corners
        fitted_terms, fitted_colours = terms[is_inlier], colours[is_inlier]
        mean_terms, median_colour = fitted_terms.mean(0), np.median(fitted_colours, axis=0)
        centred = fitted_terms - mean_terms
        covariance = centred.T @ centred / len(centred) + 1e-3 * np.eye(len(mean_terms))  # ridge regression
        slopes = np.linalg.solve(covariance, centred.T @ (fitted_colours - median_colour) / len(centred))
        is_close = np.abs(median_colour + (terms - mean_terms) @ slopes - colours).max(1) < tolerance
        is_inlier = is_close if is_close.any() else is_inlier
    surface = median_colour + (_compute_quadratic_terms((_FIELD_PX, _FIELD_PX)) - mean_terms) @ slopes
    surface = surface.clip(fitted_colours.min(0), fitted_colours.max(0))  # no extrapolation beneath the tissue
    return Field(surface.astype(np.float32), shape_hw)


def _find_glass_candidates(relative_values: np.ndarray) -> np.ndarray:
    """Find smooth, light, lamp-coloured pixels, in (h, w, 1 or 3) values relative to the light level."""
    red, green, blue = np.broadcast_to(relative_values, (*relative_values.shape[:2], 3)).transpose(2, 0, 1)
    gradient = cv2.morphologyEx(np.ascontiguousarray(green), cv2.MORPH_GRADIENT, np.ones((3, 3)))
    lower, higher = np.minimum(red, blue), np.maximum(red, blue)
    is_candidate = (gradient < _MAX_GLASS_GRADIENT) & (green > _MIN_GLASS_LEVEL)
    is_candidate &= (green > lower + 0.3 * (higher - lower) - _MAX_GREEN_DEFICIT) & (green < higher + _MAX_GREEN_EXCESS)
    is_candidate &= higher - lower < _MAX_LAMP_TINT * higher
    # A scanner may fill the unscanned area with a white that is brighter than its glass.
    is_padding = lower >= min(relative_values.max(), 2) - 1e-6
    is_unpadded = is_candidate & ~is_padding
    has_unpadded_glass = is_unpadded.sum() > _MIN_UNPADDED_GLASS_FRACTION * np.count_nonzero(~is_padding)
    is_candidate, is_scanned = (is_unpadded, ~is_padding) if has_unpadded_glass else (is_candidate, green >= 0)
    # Glass is the lightest part. Smooth tissue, such as mucus, has lighter gaps beside it.
    is_lighter = green[is_scanned] > green.max(where=is_candidate, initial=0) + 2 * _GLASS_TOLERANCE
    return np.asarray(is_candidate & (is_lighter.sum() <= _MAX_LIGHTER_FRACTION * is_lighter.size))


def _compute_quadratic_terms(shape_hw: tuple[int, ...]) -> np.ndarray:
    """Return the (h, w, 5) terms x, y, x², y² and xy, with coordinates from -1 to 1."""
    y, x = np.meshgrid(*((2 * np.arange(side) + 1) / side - 1 for side in shape_hw), indexing="ij")
    return np.dstack([x, y, x * x, y * y, x * y])


def compute_glass_correction(glass: Field, neutralise_tint: bool) -> Field | None:
    """Return the gain and offset of each channel that make `glass` uniform, or None if it nearly is.

    Args:
        neutralise_tint: Whether to make it grey too.
    """
    target = glass.values.max() if neutralise_tint else glass.values.max((0, 1))
    gain = target / glass.values
    return Field(np.dstack([gain, 0 * gain]), glass.shape_hw) if gain.max() > _MIN_GLASS_GAIN else None


def estimate_dim_correction(grey: np.ndarray, radius_px: float, shape_hw: tuple[int, int]) -> Field | None:
    """Find the parts of a fluorescence image whose nuclei are several times dimmer than the rest.

    Args:
        grey: The (h, w) float32 stored values of an overview of an image of `shape_hw`.
        radius_px: Of a typical nucleus, in the overview's pixels.

    Returns:
        Two channels, the gain and the offset that give these parts the contrast of the rest. None if there is none.
    """
    factor = min(1.5 / radius_px, 1)
    size_xy = [math.ceil(side * factor) for side in grey.shape[::-1]]
    grey = cv2.resize(grey, size_xy, interpolation=cv2.INTER_AREA)
    window = np.ones((2 * round(_ENVELOPE_RADII * radius_px * factor / 2) + 1,) * 2, np.uint8)
    # Unlike a blur, a closing and an opening keep the step between two fields of a mosaic sharp.
    background = cv2.morphologyEx(grey, cv2.MORPH_OPEN, window)
    signal = grey - background
    contrast = cv2.morphologyEx(signal, cv2.MORPH_CLOSE, window)
    reference = np.percentile(contrast, _BRIGHT_PERCENTILE)
    is_dim = (contrast * _MIN_GAIN < reference) & (contrast * _MAX_GAIN > reference)
    _, components, stats, _ = cv2.connectedComponentsWithStats(is_dim.view(np.uint8))
    gain = np.ones_like(grey)
    for index in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] > 2 * window.size) + 1:
        is_part = components == index
        low, median, high = np.percentile(signal[is_part], [10, 50, 99])
        if high - median > _MIN_CONTRAST_TO_TEXTURE * (median - low):
            gain[is_part] = reference / np.percentile(contrast[is_part], _BRIGHT_PERCENTILE)
    if (gain == 1).all():
        return None
    offset = np.where(gain > 1, np.median(background[gain == 1]) - gain * background, 0)
    return Field(np.dstack([gain, offset]).astype(np.float32), shape_hw)
