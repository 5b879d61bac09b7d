"""Classification of a scan as CT in Hounsfield units (HU) or as MRI."""

from typing import Literal

import numpy as np

_FAT_MAX_HU = -50
_AIR_HU = (-1100, -900)
_SOFT_TISSUE_HU = (-150, 150)
_NON_AIR_MIN_HU = -500
_BONE_MIN_HU = 400
_MAX_CLIP_LEVEL_HU = -100
_MIN_NEGATIVE_FRACTION = 0.005
_MIN_BACKGROUND_FRACTION = 0.02
_MAX_SAMPLE_SIZE = 200_000


def infer_modality(intensities: np.ndarray, header_modality: str = "") -> Literal["ct", "mri"] | None:
    """Classify a scan by its header and its intensity histogram.

    Negative values alone do not imply CT: interpolation, subtraction, centring and phase-sensitive reconstruction
    produce them in MRI. CT also has a soft-tissue peak near 0 HU, and a peak of air unless it is cropped.

    Args:
        intensities: (X, Y, Z) voxel values.
        header_modality: The DICOM Modality code, or "" for a format that has none.

    Returns:
        "ct"; "mri", which includes every other scan that is not in HU; or None if the histogram fits both.
    """
    subsampled = intensities[::2, ::2, ::2]
    if header_modality == "MR" or np.mean(subsampled < _FAT_MAX_HU) <= _MIN_NEGATIVE_FRACTION:
        return "mri"
    if header_modality == "CT":
        return "ct"
    sample = subsampled.ravel()[:: 1 + subsampled.size // _MAX_SAMPLE_SIZE]
    is_minimum = sample == sample.min()
    tissue = sample[(sample > _NON_AIR_MIN_HU) & ~is_minimum]
    if not tissue.size:
        return None
    soft_tissue_fraction = _compute_fraction_in_range(tissue, _SOFT_TISSUE_HU)
    if _has_air_peak(sample):
        return "ct" if soft_tissue_fraction > 0.5 else None
    # Without air, the scan is CT only if it is cropped or clipped, and then it is mainly soft tissue.
    if soft_tissue_fraction < 0.3 or np.mean(tissue > _BONE_MIN_HU) > 0.4:
        return "mri"
    is_clipped = sample.min() <= _MAX_CLIP_LEVEL_HU and np.mean(is_minimum) > _MIN_BACKGROUND_FRACTION
    return "ct" if is_clipped and soft_tissue_fraction > 0.75 else None


def _has_air_peak(sample: np.ndarray) -> bool:
    """Return whether many values lie near -1000 HU and few just below, where CT has no material."""
    air_fraction = _compute_fraction_in_range(sample, _AIR_HU)
    below_air_fraction = _compute_fraction_in_range(sample, (_AIR_HU[0] - 250, _AIR_HU[0] - 50))
    return air_fraction > _MIN_NEGATIVE_FRACTION and below_air_fraction < 0.1 * air_fraction


def _compute_fraction_in_range(values: np.ndarray, limits: tuple[float, float]) -> float:
    return float(np.mean((values >= limits[0]) & (values <= limits[1])))
