"""Telling a display lookup table (LUT) from a colour palette.

Under a LUT, the stored indices are the measured intensities and the colours are irrelevant. Under the palette of a
quantised colour image, the indices are arbitrary and the colours are the data.
"""

import numpy as np

from dotseg.core.nuclei.stains import DARK_BACKGROUND_THRESHOLD

_LUT_LENGTH = 256
_MAX_SECOND_DIFFERENCE = 3  # of 255: rounding, along a piecewise linear curve
_MIN_SMOOTH_FRACTION = 0.8  # admits the steps of ImageJ's "16 colors", and the end markers of "HiLo"
_MAX_BLACK_TAIL = 3  # a longer run of black entries at the end is the padding of a shorter palette


def is_colour_ramp(colours: np.ndarray) -> bool:
    """Return whether (N, 3) colours from 0 to 255 vary smoothly with their index, as those of a LUT do."""
    if len(colours) < _LUT_LENGTH or not colours[-_MAX_BLACK_TAIL - 1 :].any():
        return False
    second_differences = np.abs(np.diff(colours.astype(float), n=2, axis=0)).max(1)
    return bool(np.mean(second_differences <= _MAX_SECOND_DIFFERENCE) >= _MIN_SMOOTH_FRACTION)


def has_dark_background(indices: np.ndarray) -> bool:
    """Return whether (H, W) 8-bit palette indices look like fluorescence intensities."""
    return bool(np.median(indices[::4, ::4]) < DARK_BACKGROUND_THRESHOLD)
