"""Tissue detection on a downsampled overview of an image."""

from dataclasses import dataclass
from functools import cached_property, reduce

import cv2
import numpy as np

from dotseg.core.nuclei.stains import DARK_BACKGROUND_THRESHOLD
from dotseg.postprocess.nuclei.illumination import Field, estimate_glass
from dotseg.postprocess.nuclei.tiling import Window

LIGHT_LEVEL = 245  # of an image's light parts, after intensity normalisation
_STAIN_THRESHOLD = 16  # of 255: the difference from the glass, in any channel
_MAX_UNSCANNED_FRACTION = 0.05  # of the light level; scanners fill skipped areas with black
_MIN_COLOURED_FRACTION, _MIN_PALE_FRACTION = 0.02, 0.25  # of the scanned pixels of a brightfield image
# Gaps of up to this many nucleus radii count as tissue. Fluorescence shows nothing between the nuclei.
_GAP_RADII = 8
_DARK_BACKGROUND_GAP_RADII = 40


@dataclass(frozen=True)
class Overview:
    """A downsampled copy of an image, for telling tissue from background.

    Attributes:
        image: (h, w, 3) uint8, normalised as `gain * values + bias`.
        values: The (h, w, 1 or 3) stored values.
        shape_hw: Of the full-resolution image.
    """

    image: np.ndarray
    values: np.ndarray
    gain: float
    bias: float
    shape_hw: tuple[int, int]

    @property
    def scale_factor(self) -> float:
        """Overview pixels per full-resolution pixel."""
        return max(self.image.shape[:2]) / max(self.shape_hw)

    @property
    def light_level(self) -> float:
        """The stored value of the image's light parts."""
        return (LIGHT_LEVEL - self.bias) / self.gain

    def get_pixel_window(self, window: Window) -> Window:
        """Return the overview's pixels of a full-resolution `window`. Adjacent windows share no pixel."""
        rows, columns = (
            slice(span.start * side // full_side, span.stop * side // full_side)
            for span, side, full_side in zip(window, self.image.shape, self.shape_hw, strict=False)
        )
        return rows, columns

    @cached_property
    def is_dark(self) -> bool:
        """Whether the background is dark, as in fluorescence microscopy."""
        sample = self.image[::2, ::2]
        brightest = _compute_channel_maximum(sample)
        scanned = brightest[brightest > 0]
        if len(scanned) and np.median(scanned) >= DARK_BACKGROUND_THRESHOLD:
            return False
        # Unscanned black or pen may cover most of a brightfield image, whose rest is coloured and pale.
        if self.values.shape[2] == 1 or not self.scanned_mask[::2, ::2].any():
            return True
        colours = sample[self.scanned_mask[::2, ::2]]
        is_coloured = np.mean(np.ptp(colours, axis=1) > _STAIN_THRESHOLD) > _MIN_COLOURED_FRACTION
        return not (is_coloured and np.mean(colours.min(1) > DARK_BACKGROUND_THRESHOLD) > _MIN_PALE_FRACTION)

    @cached_property
    def scanned_mask(self) -> np.ndarray:
        """The (h, w) mask of a brightfield image's pixels that are not black, nor next to a black area."""
        is_black = _compute_channel_maximum(self.values) <= _MAX_UNSCANNED_FRACTION * self.light_level
        black_areas = cv2.erode(is_black.view(np.uint8), np.ones((9, 9)))  # a DAB-positive nucleus is smaller
        return np.asarray(cv2.dilate(black_areas, np.ones((13, 13))) == 0)

    @cached_property
    def _fitted_glass(self) -> Field | None:
        return estimate_glass(self.values, self.light_level, self.shape_hw) if self.light_level > 0 else None

    def get_glass(self, default_level: float) -> Field:
        """Return the stored value of bare glass across a brightfield image, or `default_level` if it shows none."""
        default_values = np.full((1, 1, self.values.shape[2]), default_level, np.float32)
        return self._fitted_glass or Field(default_values, self.shape_hw)

    @cached_property
    def stained_mask(self) -> np.ndarray:
        """The (h, w) mask of the pixels that differ from the background. It includes pen and other artefacts."""
        blurred = cv2.blur(self.image, (3, 3))
        if self.is_dark:
            brightest = _compute_channel_maximum(blurred)
            return np.asarray(brightest > np.percentile(brightest[::2, ::2], 10) + _STAIN_THRESHOLD)
        glass = (self.gain * self.get_glass(self.light_level).values + self.bias).clip(0, 255).round()
        glass_rgb = np.broadcast_to(glass, (*glass.shape[:2], 3)).astype(np.uint8)
        darkening = cv2.subtract(cv2.resize(glass_rgb, blurred.shape[1::-1]), blurred)
        return (_compute_channel_maximum(darkening) > _STAIN_THRESHOLD) & self.scanned_mask

    def compute_tissue_mask(self, radius_px: float, excluded_mask: np.ndarray | None = None) -> np.ndarray:
        """Return the (h, w) morphological closing of `stained_mask`, for nuclei of `radius_px` at full resolution.

        Args:
            excluded_mask: (h, w) pixels that are not tissue, and that enclose no gap.
        """
        stained_mask = self.stained_mask if excluded_mask is None else self.stained_mask & ~excluded_mask
        gap_radii = _DARK_BACKGROUND_GAP_RADII if self.is_dark else _GAP_RADII
        closing_px = max(radius_px * self.scale_factor * gap_radii / 2, 1)
        dilated = cv2.distanceTransform((~stained_mask).view(np.uint8), cv2.DIST_L2, 5) <= closing_px
        closed = cv2.distanceTransform(dilated.view(np.uint8), cv2.DIST_L2, 5) > closing_px
        return stained_mask | (closed if excluded_mask is None else closed & ~excluded_mask)

    @cached_property
    def _stained_gradient(self) -> np.ndarray:
        grey = cv2.cvtColor(self.image, cv2.COLOR_RGB2GRAY)
        gradient = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3)))
        return np.asarray(gradient.clip(max=60) * self.stained_mask)  # or pen ink would rank first

    def select_textured_positions(
        self, count: int, side_px: float, allowed_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Select up to `count` squares from the more textured half of the tissue.

        Args:
            side_px: Of a square, at full resolution.
            allowed_mask: (h, w); restricts the selection.

        Returns:
            (N, 2) centres as x, y at full resolution.
        """
        cells_xy = np.maximum(np.rint(np.array(self.shape_hw[::-1]) / side_px), 1).astype(int)
        cells_xy = np.minimum(cells_xy, self.image.shape[1::-1])
        gradient = self._stained_gradient if allowed_mask is None else self._stained_gradient * allowed_mask
        texture = cv2.resize(gradient.astype(np.float32), cells_xy.tolist(), interpolation=cv2.INTER_AREA)
        cells = np.flatnonzero(texture > 0.3 * texture.max())
        if len(cells):
            ranked_cells = cells[np.argsort(-texture.ravel()[cells], kind="stable")]
            ranks = (np.linspace(0.05, 0.45, count) * len(cells)).astype(int)
            cells = ranked_cells[np.unique(ranks)]
        rows, columns = np.unravel_index(cells, texture.shape)
        return (np.column_stack([columns, rows]) + 0.5) * self.shape_hw[::-1] / cells_xy


def _compute_channel_maximum(image: np.ndarray) -> np.ndarray:
    return reduce(np.maximum, cv2.split(image))
