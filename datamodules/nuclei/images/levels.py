"""Intensity normalisation to 8 bits, invariant to gain, offset, bit depth and outliers.

The dark and light levels are percentiles over small cells with contrast. Background therefore has no weight, whatever
its area. A hot pixel is too small a fraction of its cell to matter, and debris affects too few cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

_CELL_PX = 64
_MAX_CELLS = 1024
_FOREGROUND_RANGE_TO_NOISE = 8  # a foreground cell's intensity range exceeds this multiple of the noise
# The output values of the dark and light levels, as in well-exposed 8-bit images.
_COLOUR_TARGETS = (40.0, 245.0)
_GREY_TARGETS = (8.0, 170.0)
# Minimum intensity ranges, which keep noise and pale tissue from being amplified into nuclei.
_EMPTY_RANGE_TO_NOISE = 40
_PALE_RANGE_TO_NOISE = 120


@dataclass(frozen=True)
class IntensityLevels:
    """The linear map `gain * value + bias` from stored values to the range 0 to 255."""

    gain: float
    bias: float

    @classmethod
    def from_samples(cls, samples: Sequence[np.ndarray]) -> Self:
        """Fit the levels to full-resolution (h, w, 1 or 3) windows of one image."""
        dark, light = _estimate_intensity_range(samples)
        low, high = _COLOUR_TARGETS if samples[0].shape[2] == 3 else _GREY_TARGETS
        gain = (high - low) / (light - dark)
        return cls(gain, low - gain * dark)

    @classmethod
    def from_format_1_samples(cls, samples: Sequence[np.ndarray]) -> Self:
        """Fit the levels for a model of run format 1, which was trained on unnormalised 8-bit values.

        An image that fills a common bit depth is only shifted to 8 bits. Any other is treated as in `from_samples`.
        """
        if samples[0].dtype == np.uint8:
            return cls(1, 0)
        dark, light = _estimate_intensity_range(samples)
        bit_depths = (8, 10, 12, 14, 16) if samples[0].dtype == np.uint16 else ()
        for bit_depth in bit_depths:
            if 0.7 <= light / 2**bit_depth < 1 and (light - dark) / 2**bit_depth >= 0.35:
                gain = 2.0 ** (8 - bit_depth)
                return cls(gain, (gain - 1) / 2)  # this bias rounds down, as a bit shift does
        return cls.from_samples(samples)

    def normalise_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Map (h, w, 1 or 3) stored values to (h, w, 3) uint8."""
        pixels = to_opencv_dtype(pixels)
        normalised = cv2.addWeighted(pixels, self.gain, pixels, 0, self.bias, dtype=cv2.CV_8U)
        return normalised if pixels.shape[2] == 3 else cv2.cvtColor(normalised, cv2.COLOR_GRAY2RGB)


def to_opencv_dtype(pixels: np.ndarray) -> np.ndarray:
    """Return a contiguous array of a dtype that OpenCV supports, with non-finite values replaced by 0."""
    if pixels.dtype in (np.uint8, np.uint16, np.int16):
        return np.ascontiguousarray(pixels)
    return np.nan_to_num(pixels.astype(np.float32, order="C"), copy=False, posinf=0, neginf=0)


def _estimate_intensity_range(samples: Sequence[np.ndarray]) -> tuple[float, float]:
    cells = np.concatenate([_extract_cells(sample) for sample in samples])  # (N, h, w, channels)
    noise = _estimate_noise(cells, is_integer=samples[0].dtype.kind in "iu")
    sorted_values = np.sort(cells.reshape(len(cells), -1, cells.shape[3]).transpose(0, 2, 1))  # (N, channels, h * w)
    one_percent = sorted_values.shape[2] // 100
    darks = sorted_values[..., one_percent]
    lights = sorted_values[..., -1 - one_percent]
    is_foreground = (lights - darks).max(1) > _FOREGROUND_RANGE_TO_NOISE * noise
    is_used = is_foreground if is_foreground.any() else ~is_foreground
    dark = float(np.percentile(darks[is_used].min(1), 25))
    light = float(np.percentile(lights[is_used].max(1), 75))
    if cells.shape[3] == 3:
        dark = min(dark, light - min(light / 2, _PALE_RANGE_TO_NOISE * noise))
    if not is_foreground.any():
        light = max(light, dark + _EMPTY_RANGE_TO_NOISE * noise)
    return dark, light


def _extract_cells(sample: np.ndarray) -> np.ndarray:
    """Return evenly spaced cells that cover `sample`, with every second row of each."""
    height, width = (min(side, _CELL_PX) for side in sample.shape[:2])
    tops = np.linspace(0, sample.shape[0] - height, -(-sample.shape[0] // height)).astype(int)
    lefts = np.linspace(0, sample.shape[1] - width, -(-sample.shape[1] // width)).astype(int)
    corners = [(top, left) for top in tops for left in lefts]
    if len(corners) > _MAX_CELLS:
        corners = [corners[index] for index in np.random.RandomState(0).permutation(len(corners))[:_MAX_CELLS]]
    cells = np.array([sample[top : top + height : 2, left : left + width] for top, left in corners])
    return to_opencv_dtype(cells.astype(np.float32))


def _estimate_noise(cells: np.ndarray, is_integer: bool) -> float:
    """Return the median difference between adjacent pixels in smooth cells, and at least the quantisation step."""
    steps = np.abs(np.diff(cells[:, ::4], axis=2)).reshape(len(cells), -1)
    # In a noiseless synthetic image, the smallest step is the whole contrast.
    max_quantisation_step = max(float(np.abs(cells).max()) / 64, 1.0 if is_integer else 1e-6)
    if not steps.any():
        return max_quantisation_step
    quantisation_step = min(float(steps[steps > 0].min()), max_quantisation_step)
    return max(float(np.percentile(np.median(steps, axis=1), 25)), quantisation_step)
