"""Flags that ask a user to review an image's result. Each function returns a message, or an empty string."""

from collections.abc import Mapping

import numpy as np

from dotseg.postprocess.nuclei.tissue_map import EXCLUSION_CAUSES

_MAX_EXCLUDED_FRACTION = 0.1
_MAX_SOFT_FRACTION = 0.4
_MAX_UM_PER_PX = 0.75  # between 20x and 10x
_MIN_NUCLEI = 5
_MAX_UNCERTAINTY = 0.7
_MIN_EXPECTED_ERRORS = 20
# Limits on the ratio of the detected to the training nuclei's width, by which pixel sizes are known. A model biases
# outlines towards its training size, so twice the magnification gives less than twice the width.
_MAX_RATIO_BOTH_PIXEL_SIZES = 1.7
_MAX_RATIO_NO_PIXEL_SIZE = 1.45
_MAX_RATIO_ONE_PIXEL_SIZE = 1.2  # the image then comes from another source than the training images


def get_exclusion_flag(excluded_fractions: Mapping[str, float]) -> str:
    """Flag an image of which much was excluded, given the fraction of its area for each of `EXCLUSION_CAUSES`."""
    total_fraction = sum(excluded_fractions.values())
    if total_fraction <= _MAX_EXCLUDED_FRACTION:
        return ""
    main_causes = [cause for cause, fraction in excluded_fractions.items() if fraction >= total_fraction / 10]
    descriptions = ", ".join(EXCLUSION_CAUSES[cause] for cause in main_causes)
    return f"{total_fraction:.0%} of its area is excluded ({descriptions}), which --keep-artefacts would count"


def get_focus_flag(soft_fraction: float) -> str:
    """Flag an image whose analysed area is largely out of focus, though not enough to be excluded."""
    if soft_fraction <= _MAX_SOFT_FRACTION:
        return ""
    return f"{soft_fraction:.0%} of its tissue is slightly out of focus, which biases classes and sizes"


def get_resolution_flag(um_per_px: float | None, model_um_per_px: float | None) -> str:
    """Flag a brightfield image whose pixels are too coarse to show chromatin, unless the model was trained on such."""
    if um_per_px is None or um_per_px <= max(_MAX_UM_PER_PX, 1.5 * (model_um_per_px or 0)):
        return ""
    return f"its resolution of {um_per_px:.3g} µm per pixel is too low for reliable counts and classes: scan at 20x"


def get_uncertainty_flag(expected_errors: float, uncertainty: float) -> str:
    """Flag an image with a high uncertainty and many expected errors."""
    is_uncertain = uncertainty > _MAX_UNCERTAINTY and expected_errors >= _MIN_EXPECTED_ERRORS
    return "the model is unsure of most of what it sees; click some nuclei here" if is_uncertain else ""


def get_size_flag(
    areas_px: np.ndarray, radius_px: float | None, image_has_pixel_size: bool, model_has_pixel_size: bool
) -> str:
    """Flag an image whose nuclei differ in size from the training nuclei, which suggests another magnification.

    Args:
        areas_px: (N,) areas of the detected nuclei, at the model's pixel size.
        radius_px: Of a typical training nucleus, or None if it is unknown.
    """
    advice = _get_pixel_size_advice(image_has_pixel_size, model_has_pixel_size)
    has_one_pixel_size = image_has_pixel_size != model_has_pixel_size
    if radius_px is None or len(areas_px) < _MIN_NUCLEI:
        return f"its magnification may not be the model's; {advice}" if has_one_pixel_size else ""
    if has_one_pixel_size:
        max_ratio = _MAX_RATIO_ONE_PIXEL_SIZE
    else:
        max_ratio = _MAX_RATIO_BOTH_PIXEL_SIZES if image_has_pixel_size else _MAX_RATIO_NO_PIXEL_SIZE
    ratio = np.sqrt(np.median(areas_px) / np.pi) / radius_px
    if 1 / max_ratio < ratio < max_ratio:
        return ""
    return f"its nuclei are {ratio:.1f} times as wide as those that the model knows; {advice}"


def _get_pixel_size_advice(image_has_pixel_size: bool, model_has_pixel_size: bool) -> str:
    steps = []
    if not image_has_pixel_size:
        steps.append("pass --um-per-px")
    if not model_has_pixel_size:
        steps.append("set um_per_px in the run's config.yaml")
    return f"to have it resampled, {' and '.join(steps)}" if steps else "check its pixel size"
