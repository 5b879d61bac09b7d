"""Rasters of TIFF files, read through tifffile's series."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPageSeries

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.nuclei.images.ome import read_ome_layout
from dotseg.datamodules.nuclei.images.palettes import has_dark_background, is_colour_ramp
from dotseg.datamodules.nuclei.images.plain import decode_with_pillow
from dotseg.datamodules.nuclei.images.raster import (
    RGB_CHANNEL_NAMES,
    SMALL_PIXELS,
    Raster,
    ReadFunction,
    create_cached_reader,
    is_transparency,
)
from dotseg.datamodules.nuclei.images.tiff_metadata import read_channel_names, read_pixel_size
from dotseg.postprocess.nuclei.tiling import Window

_ASSOCIATED_IMAGE_PATTERN = re.compile(r"(label|macro|thumbnail|overview)( image)?", re.IGNORECASE)
_CHANNEL_AXES = "CSE"  # tifffile's codes for channel, sample and emission wavelength
_UNNAMED_AXES = "QI"
_MAX_TRAILING_CHANNELS = 64
_MAX_FULL_DECODE_BYTES = 500_000_000  # of a larger image, only the requested channel is decoded
_UNUSABLE_OME_FLAG = "its OME-XML is missing, invalid or of another image, so its channels and pixel size may be wrong"


@dataclass(frozen=True)
class _Axes:
    """The indices of a series' row and column axes, and the one other axis that may be longer than 1."""

    row: int
    column: int
    channel_count: int
    is_ambiguous: bool

    @classmethod
    def from_series(cls, series: TiffPageSeries, path: Path) -> Self:
        row, column = series.axes.index("Y"), series.axes.index("X")
        others = [index for index, size in enumerate(series.shape) if index not in (row, column) and size > 1]
        if not others:
            return cls(row, column, 1, is_ambiguous=False)
        other = others[0]
        if len(others) > 1 or series.axes[other] not in _CHANNEL_AXES + _UNNAMED_AXES:
            raise DotsegError(
                f"{path}: is a stack of the axes {series.axes} and shape {series.shape}; save one plane or a projection"
            )
        # By default, tifffile stores an (H, W, channels) array as H pages of W rows.
        max_channel_count = min(series.shape[other] // 2, series.shape[row] // 2, _MAX_TRAILING_CHANNELS)
        if other < row and series.shape[column] <= max_channel_count:
            return cls(other, row, series.shape[column], is_ambiguous=False)
        return cls(row, column, series.shape[other], is_ambiguous=series.axes[other] in _UNNAMED_AXES)

    def get_shape_hw(self, series: TiffPageSeries) -> tuple[int, int]:
        return series.shape[self.row], series.shape[self.column]


def open_tiff_file(path: Path) -> TiffFile:
    """Open a TIFF file, with the other files of a multi-file OME-TIFF image. The caller closes it.

    Raises:
        DotsegError: If one of the other files is missing, truncated or outside the directory of `path`.
    """
    layout = read_ome_layout(path)
    layout.check_files_complete(path)
    # tifffile's Micro-Manager readers would open further files, which have not been checked.
    if layout.xml:
        return TiffFile(path, omexml=layout.xml, is_shaped=False, is_mmstack=False, is_ndtiff=False)
    return TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False)


def get_single_scene(file: TiffFile, path: Path) -> TiffPageSeries:
    """Return the file's only series, other than a label, a macro photograph or a thumbnail.

    Raises:
        DotsegError: If there are several, or the series lacks planes that its metadata lists.
    """
    scenes = [series for series in file.series if not _is_associated_image(series)] or file.series
    if len(scenes) != 1:
        raise DotsegError(f"{path}: holds {len(scenes)} scenes; save each as a separate file")
    scene = scenes[0]
    if scene.kind == "ome" and (missing_count := sum(page is None for page in scene)):
        raise DotsegError(
            f"{path}: lacks {missing_count} of the {len(scene)} planes that its OME-XML lists; export it again"
        )
    return scene


def open_tiff_raster(path: Path) -> Raster:
    """Open a TIFF image. A tiled one with more than `SMALL_PIXELS` is a slide."""
    with open_tiff_file(path) as file:
        series = get_single_scene(file, path)
        page = series.keyframe
        axes = _Axes.from_series(series, path)
        height, width = axes.get_shape_hw(series)
        resolution = read_pixel_size(file, series)
        if _needs_rgb_conversion(file, series):
            read = create_cached_reader(lambda: decode_with_pillow(path, is_grey=False))
            return Raster(path, (height, width), RGB_CHANNEL_NAMES, read, resolution)

        is_slide = page.is_tiled and height * width > SMALL_PIXELS
        if is_slide or series.nbytes > _MAX_FULL_DECODE_BYTES:
            read = _create_window_reader(path, axes)
        else:
            read = create_cached_reader(lambda: _decode_tiff(path, axes))

        channel_count = axes.channel_count
        has_alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        if has_alpha and (is_slide or is_transparency(read(np.s_[0:height, 0:width], 0, [channel_count - 1]))):
            channel_count -= 1
        is_colour = channel_count == 3 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        has_unusable_ome = file.pages.first.is_ome and series.kind != "ome"
        return Raster(
            path,
            (height, width),
            RGB_CHANNEL_NAMES if is_colour else read_channel_names(file, series, channel_count),
            read,
            resolution,
            downsamples=[width / level.shape[axes.column] for level in series.levels] if is_slide else (1.0,),
            is_slide=is_slide,
            has_exif_orientation=page.tags.valueof("Orientation", 1) != 1,
            has_ambiguous_pages=axes.is_ambiguous,
            flags=(_UNUSABLE_OME_FLAG,) if has_unusable_ome else (),
        )


def _is_associated_image(series: TiffPageSeries) -> bool:
    return bool(series.keyframe.is_reduced or _ASSOCIATED_IMAGE_PATTERN.fullmatch(series.name))


def _is_imagej_or_ome(file: TiffFile) -> bool:
    """In these formats the stored values are the data, and the photometric tag only encodes a display LUT."""
    return file.is_imagej or file.is_ome


def _needs_rgb_conversion(file: TiffFile, series: TiffPageSeries) -> bool:
    """Return whether Pillow has to convert a colour palette, CMYK, Lab or YCbCr. A JPEG decoder outputs RGB."""
    page = series.keyframe
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.JPEG
    if page.photometric == PHOTOMETRIC.PALETTE:
        return not _has_display_lut(file, series)
    return page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def _has_display_lut(file: TiffFile, series: TiffPageSeries) -> bool:
    page = series.keyframe
    if page.colormap is None or page.bitspersample > 8 or series.size > page.size:
        return True  # a quantised colour image has one plane of at most 8 bits
    colours = page.colormap.T
    if not is_colour_ramp(colours >> 8 if colours.max() > 255 else colours):
        return False
    is_large = math.prod(series.shape) > SMALL_PIXELS
    return _is_imagej_or_ome(file) or is_large or has_dark_background(series.asarray().reshape(page.shape))


def _decode_tiff(path: Path, axes: _Axes) -> np.ndarray:
    with wrap_read_errors(path, "an image"), open_tiff_file(path) as file:
        series = get_single_scene(file, path)
        return _convert_to_hwc(series.asarray(), file, series, axes)


def _convert_to_hwc(pixels: np.ndarray, file: TiffFile, series: TiffPageSeries, axes: _Axes) -> np.ndarray:
    """Convert from the axes of `series` to (h, w, channels), in which a higher value is more light."""
    rows_first = np.moveaxis(pixels, [axes.row, axes.column], [0, 1])
    pixels = rows_first.reshape(*rows_first.shape[:2], -1)
    if series.keyframe.photometric != PHOTOMETRIC.MINISWHITE or _is_imagej_or_ome(file):
        return pixels
    return -pixels if pixels.dtype.kind == "f" else ~pixels


def _create_window_reader(path: Path, axes: _Axes) -> ReadFunction:
    import zarr  # slow to import

    file = open_tiff_file(path)  # stays open for the lifetime of the raster
    series = get_single_scene(file, path)

    @cache
    def open_level(level: int) -> Any:
        return zarr.open(series.aszarr(level=level), mode="r")

    def read_window(window: Window, level: int, channels: Sequence[int]) -> np.ndarray:
        level_shape = series.levels[level].shape
        index = [slice(channels[0], channels[-1] + 1) if size > 1 else slice(None) for size in series.shape]
        for axis, span in zip((axes.row, axes.column), window, strict=True):
            factor = level_shape[axis] / series.shape[axis]
            start = min(int(span.start * factor), level_shape[axis] - 1)
            index[axis] = slice(start, max(round(span.stop * factor), start + 1))
        with wrap_read_errors(path, "a slide"):
            return _convert_to_hwc(open_level(level)[tuple(index)], file, series, axes)

    return read_window
