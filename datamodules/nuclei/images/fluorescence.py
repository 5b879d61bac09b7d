"""Recognising fluorescence that was exported in pseudo-colour, and the colour that shows its nuclei."""

import numpy as np

_BLUE = 2  # the conventional colour of DAPI and Hoechst
_BRIGHT_PERCENTILE = 99.9
_MAX_BACKGROUND_FRACTION = 0.4  # of the bright level
_MAX_SATURATED_RATIO = 0.25  # of a pixel's weakest channel to its strongest
_MAX_INDEPENDENT_CORRELATION = 0.5
_MIN_SAME_STAIN_CORRELATION = 0.95
_MIN_SIGNAL_FRACTION = 0.1  # of the strongest channel's range


def find_nuclear_colour(pixels: np.ndarray) -> int | None:
    """Return the index of the RGB channel that shows the nuclei of a fluorescence image.

    This is the strongest channel if the image shows one stain, and blue if it is a merge of several.

    Args:
        pixels: An (N, 3) float sample of the image, on any scale.

    Returns:
        None for a brightfield or grey image, and for a merge without blue.
    """
    if not _is_pseudo_colour(pixels):
        return None
    brightness = pixels.max(1)
    is_white_overlay = pixels.min(1) > 0.8 * np.percentile(brightness, _BRIGHT_PERCENTILE)  # such as a scale bar
    pixels = pixels[~is_white_overlay]
    ranges = np.ptp(np.percentile(pixels, [1, _BRIGHT_PERCENTILE], axis=0), axis=0)
    has_signal = ranges > _MIN_SIGNAL_FRACTION * ranges.max()
    if has_signal.any() and is_single_stain(pixels[:, has_signal]):
        return int(ranges.argmax())
    return _BLUE if has_signal[_BLUE] else None


def is_single_stain(pixels: np.ndarray) -> bool:
    """Return whether the non-constant channels of (N, channels) pixels are proportional to each other."""
    return compute_min_correlation(pixels) > _MIN_SAME_STAIN_CORRELATION


def compute_min_correlation(pixels: np.ndarray) -> float:
    """Return the lowest correlation between two non-constant channels of (N, channels) pixels, or 1."""
    varying = pixels[:, np.ptp(pixels, axis=0) > 0]
    return float(np.corrcoef(varying.T).min()) if varying.shape[1] > 1 else 1.0


def _is_pseudo_colour(pixels: np.ndarray) -> bool:
    """In brightfield, even beside a black unscanned area, the brightest pixels are pale and the channels correlate."""
    background, bright = np.percentile(pixels.max(1), [25, _BRIGHT_PERCENTILE])
    if background >= _MAX_BACKGROUND_FRACTION * bright:
        return False
    totals = pixels.sum(1)
    brightest_colour = np.median(pixels[totals >= np.percentile(totals, _BRIGHT_PERCENTILE)], axis=0)
    is_saturated = brightest_colour.min() < _MAX_SATURATED_RATIO * brightest_colour.max()
    return bool(is_saturated or compute_min_correlation(pixels) < _MAX_INDEPENDENT_CORRELATION)
