"""Cross-checking the pixel sizes that an image's metadata states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

PixelSize = tuple[float, float]  # width and height, in µm
INCH_UM = 25_400.0
RESOLUTION_UNITS_UM = {2: INCH_UM, 3: 1e4, 4: 1e3, 5: 1.0}  # by the value of the ResolutionUnit tag
_TAG_RANGE_UM = (0.05, 5.0)
_METADATA_RANGE_UM = (0.01, 20.0)
_RELATIVE_TOLERANCE = 0.05
# Pixel size times objective power is the pitch of the scanner's sensor, typically 10 µm.
_SENSOR_PITCH_RANGE_UM = (2.0, 25.0)
_ADVICE = "pass --um-per-px with the true size"


@dataclass(frozen=True)
class CheckedPixelSize:
    """The pixel size to use, if any, and the reasons to doubt it."""

    size_um: PixelSize | None = None
    flags: tuple[str, ...] = ()


def convert_resolution_to_pixel_size(pixels_per_unit_xy: Sequence[float], unit_um: float | None) -> PixelSize | None:
    """Convert resolution tags to a pixel size.

    Returns:
        None unless the size is in a microscope's range, since most programs write 72, 96 or 300 dpi by default.
    """
    if not unit_um or not all(float(count) > 0 for count in pixels_per_unit_xy):
        return None
    width_um, height_um = (unit_um / float(count) for count in pixels_per_unit_xy)
    return (width_um, height_um) if _TAG_RANGE_UM[0] <= width_um <= _TAG_RANGE_UM[1] else None


def check_pixel_size(
    metadata_um: PixelSize | None, tags_um: PixelSize | None, objective_power: float | None = None
) -> CheckedPixelSize:
    """Choose between the pixel sizes of a file, and flag placeholders and contradictions.

    Args:
        metadata_um: The size in the format's own metadata (vendor, OME or ImageJ), which takes precedence.
        tags_um: The size in the generic resolution tags, from `convert_resolution_to_pixel_size`.
        objective_power: A slide scanner's magnification, such as 20 or 40.
    """
    reasons = []
    if metadata_um and not all(_METADATA_RANGE_UM[0] <= side <= _METADATA_RANGE_UM[1] for side in metadata_um):
        reasons.append(f"its metadata's pixel size of {_format_size(metadata_um)} is a placeholder, and is ignored")
        metadata_um = None
    if metadata_um and tags_um and not _is_same_size(metadata_um, tags_um):
        reasons.append(
            f"its metadata's pixel size of {_format_size(metadata_um)}, which is used, "
            f"contradicts the {_format_size(tags_um)} of its resolution tags"
        )
    size_um = metadata_um or tags_um
    if size_um and math.isclose(size_um[0], 1, rel_tol=1e-5):
        reasons.append("its pixel size is exactly 1 µm, which is often a placeholder")
    if size_um and objective_power:
        min_pitch_um, max_pitch_um = _SENSOR_PITCH_RANGE_UM
        if not min_pitch_um <= size_um[0] * objective_power <= max_pitch_um:
            reasons.append(f"its pixel size of {_format_size(size_um)} contradicts its {objective_power:g}x objective")
    flags = (f"{', and '.join(reasons)}: {_ADVICE}",) if reasons else ()
    return CheckedPixelSize(size_um, flags)


def _is_same_size(first_um: PixelSize, second_um: PixelSize) -> bool:
    sides = zip(first_um, second_um, strict=True)
    return all(math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE) for first, second in sides)


def _format_size(size_um: PixelSize) -> str:
    width, height = (f"{side:.4g}" for side in size_um)
    return f"{width} µm" if width == height else f"{width} by {height} µm"
