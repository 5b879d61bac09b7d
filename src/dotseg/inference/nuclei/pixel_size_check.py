"""Cross-checking an image's pixel size against the measured size of its nuclei."""

import numpy as np

# Of the median nucleus. Public H&E sets give 3.4 to 11 µm, and cultured cells reach about 18 µm.
_MIN_DIAMETER_UM, _MAX_DIAMETER_UM = 3.0, 18.0
_MIN_NUCLEUS_COUNT = 15


def get_pixel_size_flag(areas_px: np.ndarray, um_per_px: float | None) -> str:
    """Return a flag if nuclei of these areas would be implausibly large or small at `um_per_px`, else ""."""
    if um_per_px is None or len(areas_px) < _MIN_NUCLEUS_COUNT:
        return ""
    diameter_um = 2 * np.sqrt(np.median(areas_px) / np.pi) * um_per_px
    if _MIN_DIAMETER_UM <= diameter_um <= _MAX_DIAMETER_UM:
        return ""
    return (
        f"its nuclei measure {diameter_um:.3g} µm across, so its pixel size of {um_per_px:.3g} µm is probably wrong; "
        "pass the true one as --um-per-px"
    )
