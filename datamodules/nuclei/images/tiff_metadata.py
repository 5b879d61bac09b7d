"""Channel names and pixel sizes in OME-TIFF, ImageJ and QPTIFF metadata."""

from xml.etree import ElementTree

from tifffile import TiffFile, TiffPageSeries

from dotseg.core.units import get_um_per_unit
from dotseg.datamodules.nuclei.images.pixel_size import (
    RESOLUTION_UNITS_UM,
    CheckedPixelSize,
    PixelSize,
    check_pixel_size,
    convert_resolution_to_pixel_size,
)


def read_channel_names(file: TiffFile, series: TiffPageSeries, channel_count: int) -> tuple[str, ...]:
    """Read one name per channel, or empty strings if the metadata does not name `channel_count` channels."""
    if (pixels := _find_ome_pixels_element(file, series)) is not None:
        names = [channel.get("Name") or channel.get("Fluor", "") for channel in pixels.findall("{*}Channel")]
    elif file.is_qpi:
        descriptions = [ElementTree.fromstring(page.aspage().description) for page in series.pages if page]
        names = [_read_qptiff_channel_name(description) for description in descriptions]
    else:
        names = (file.imagej_metadata or {}).get("Labels", [])
    if len(names) != channel_count or isinstance(names, str):
        return ("",) * channel_count
    return tuple(name.strip().partition("\n")[0] for name in names)


def read_pixel_size(file: TiffFile, series: TiffPageSeries) -> CheckedPixelSize:
    """Read the OME or ImageJ pixel size, and check it against the resolution tags."""
    page = series.keyframe
    metadata_um = _read_ome_pixel_size(file, series) or _read_imagej_pixel_size(file, series)
    tags_um = convert_resolution_to_pixel_size(page.resolution, RESOLUTION_UNITS_UM.get(page.resolutionunit))
    return check_pixel_size(metadata_um, tags_um)


def _read_qptiff_channel_name(description: ElementTree.Element) -> str:
    """Prefer the biomarker: `Name` is only the filter's, and repeats in each staining cycle."""
    return (description.findtext("Biomarker") or "").strip() or description.findtext("Name", "")


def _read_imagej_pixel_size(file: TiffFile, series: TiffPageSeries) -> PixelSize | None:
    unit_um = get_um_per_unit(str((file.imagej_metadata or {}).get("unit", "")))
    pixels_per_unit_x, pixels_per_unit_y = series.keyframe.resolution
    if not (unit_um and pixels_per_unit_x and pixels_per_unit_y):
        return None
    return unit_um / pixels_per_unit_x, unit_um / pixels_per_unit_y


def _read_ome_pixel_size(file: TiffFile, series: TiffPageSeries) -> PixelSize | None:
    pixels = _find_ome_pixels_element(file, series)
    if pixels is None:
        return None
    width_um = _read_ome_length_um(pixels, "PhysicalSizeX")
    height_um = _read_ome_length_um(pixels, "PhysicalSizeY")
    return (width_um, height_um or width_um) if width_um else None


def _read_ome_length_um(pixels: ElementTree.Element, attribute: str) -> float:
    """Return 0 if the attribute is absent, or its unit is not a length."""
    unit_um = get_um_per_unit(pixels.get(f"{attribute}Unit", "µm")) or 0
    return float(pixels.get(attribute) or 0) * unit_um


def _find_ome_pixels_element(file: TiffFile, series: TiffPageSeries) -> ElementTree.Element | None:
    if series.kind != "ome" or not file.ome_metadata:
        return None
    return ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")[file.series.index(series)]
