"""Rasters of whole-slide images in scanner formats, read through OpenSlide."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import openslide
from PIL import Image
from tifffile import TiffFile

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.nuclei.images.pixel_size import (
    INCH_UM,
    CheckedPixelSize,
    check_pixel_size,
    convert_resolution_to_pixel_size,
)
from dotseg.datamodules.nuclei.images.raster import RGB_CHANNEL_NAMES, Raster
from dotseg.datamodules.nuclei.images.truncation import is_tiff
from dotseg.postprocess.nuclei.tiling import Window

_RESOLUTION_UNITS_UM = {"inch": INCH_UM, "centimeter": 1e4}
_PLANE_COUNT_PROPERTIES = ("dicom.TotalPixelMatrixFocalPlanes", "hamamatsu.NoLayers")
_PAGE_PER_PLANE_VENDORS = ("aperio", "hamamatsu")


def is_scanner_format(path: Path) -> bool:
    """Return whether OpenSlide recognises a vendor's format in the file's content.

    A generic tiled TIFF does not count, since OpenSlide ignores its channels, scenes and bit depth.
    """
    return openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")


def open_slide_raster(path: Path) -> Raster:
    """Open a slide. The origin is the corner of the scanned area, as in QuPath.

    Raises:
        DotsegError: If the slide is a focal stack, of which OpenSlide would return one plane without a warning.
    """
    slide = openslide.OpenSlide(path)
    properties = dict(slide.properties)
    if (plane_count := _count_focal_planes(path, properties)) > 1:
        raise DotsegError(f"{path}: is a stack of {plane_count} focal planes; save one plane or a projection")
    left = int(properties.get("openslide.bounds-x", 0))
    top = int(properties.get("openslide.bounds-y", 0))
    width = int(properties.get("openslide.bounds-width", slide.dimensions[0]))
    height = int(properties.get("openslide.bounds-height", slide.dimensions[1]))
    background_colour = "#" + properties.get("openslide.background-color", "FFFFFF")

    def read_window(window: Window, level: int, channels: Sequence[int]) -> np.ndarray:
        rows, columns = window
        downsample = slide.level_downsamples[level]
        level_height, level_width = (max(round((span.stop - span.start) / downsample), 1) for span in window)
        with wrap_read_errors(path, "a slide"):
            region = slide.read_region((left + columns.start, top + rows.start), level, (level_width, level_height))
        composite = Image.new("RGB", region.size, background_colour)
        composite.paste(region, mask=region)  # unscanned pixels are transparent
        return np.asarray(composite)[..., channels[0] : channels[-1] + 1]

    return Raster(
        path,
        (height, width),
        RGB_CHANNEL_NAMES,
        read_window,
        _read_pixel_size(properties),
        downsamples=slide.level_downsamples,
        is_slide=True,
    )


def _read_pixel_size(properties: Mapping[str, str]) -> CheckedPixelSize:
    width_um, height_um = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
    if not (width_um and height_um):
        return CheckedPixelSize()
    pixels_per_unit_xy = [float(properties.get(f"tiff.{axis}Resolution", 0)) for axis in "XY"]
    unit_um = _RESOLUTION_UNITS_UM.get(properties.get("tiff.ResolutionUnit", ""))
    tags_um = convert_resolution_to_pixel_size(pixels_per_unit_xy, unit_um)
    objective_power = float(properties.get("openslide.objective-power", 0))
    return check_pixel_size((width_um, height_um), tags_um, objective_power)


def _count_focal_planes(path: Path, properties: Mapping[str, str]) -> int:
    for name in _PLANE_COUNT_PROPERTIES:
        if name in properties:
            return int(properties[name])
    if not is_tiff(path):
        return 1
    with TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        depth = max(page.imagedepth for page in pages)
        if properties["openslide.vendor"] in _PAGE_PER_PLANE_VENDORS:
            # These formats start with the full-resolution level, and repeat it for each plane.
            first = pages[0]
            return depth * sum(page.shape == first.shape and page.is_tiled == first.is_tiled for page in pages)
        if file.is_scn:
            return max((series.sizes.get("depth", 1) for series in file.series), default=1)
        return depth
