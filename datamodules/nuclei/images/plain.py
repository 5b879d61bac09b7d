"""Rasters of NumPy arrays, and of PNG, JPEG and the other formats that Pillow reads."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.nuclei.images.palettes import has_dark_background, is_colour_ramp
from dotseg.datamodules.nuclei.images.pixel_size import INCH_UM, check_pixel_size, convert_resolution_to_pixel_size
from dotseg.datamodules.nuclei.images.raster import (
    RGB_CHANNEL_NAMES,
    Raster,
    check_size,
    create_cached_reader,
    is_transparency,
)
from dotseg.datamodules.nuclei.images.truncation import make_truncation_error

Image.MAX_IMAGE_PIXELS = None  # `check_size` applies instead
# Pillow keeps only the high byte of 16-bit colour, which leaves 4 bits of a 12-bit camera's values.
_HIGH_BIT_DEPTH_DECODERS = {"PNG": "png_decode", "JPEG2000": "jpeg2k_decode"}


def open_pillow_raster(path: Path) -> Raster:
    """Open a single-frame image with Pillow."""
    with Image.open(path) as image:
        check_size(path, (image.height, image.width))
        frame_count = getattr(image, "n_frames", 1)
        if frame_count > 1 and image.format != "MPO":  # a camera's JPEG with previews
            raise DotsegError(f"{path}: is a stack of {frame_count} frames; save each as a separate image")
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I") or _has_display_lut(image, path)
        # Without this condition, Pillow decodes a whole PNG in search of an EXIF chunk.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
        tags_um = convert_resolution_to_pixel_size(image.info.get("dpi", (0, 0)), INCH_UM)
        return Raster(
            path,
            (image.height, image.width),
            ("",) if is_grey else RGB_CHANNEL_NAMES,
            create_cached_reader(lambda: decode_with_pillow(path, is_grey)),
            check_pixel_size(None, tags_um),
            has_exif_orientation=orientation > 1,
        )


def decode_with_pillow(path: Path, is_grey: bool) -> np.ndarray:
    """Decode an image to (H, W, channels). Any alpha channel comes last.

    Args:
        is_grey: Return the stored values or palette indices, instead of converting to RGB.
    """
    with wrap_read_errors(path, "an image"), Image.open(path) as image:
        if image.format in _HIGH_BIT_DEPTH_DECODERS and image.mode in ("RGB", "RGBA"):
            pixels = getattr(imagecodecs, _HIGH_BIT_DEPTH_DECODERS[image.format])(path.read_bytes())
            return pixels if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]  # 16-bit grey with alpha
        _load_pixels(image, path)
        return np.atleast_3d(np.asarray(image if is_grey else image.convert("RGB")))


def create_array_raster(array: np.ndarray) -> Raster:
    """Wrap an (H, W), (H, W, channels) or (channels, H, W) array.

    The channel axis is the last, unless that is longer than both 4 and the first. Three channels, or four of which
    the last is opacity, are RGB.
    """
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise DotsegError(f"an array of shape {array.shape} and dtype {array.dtype} is not one 2-D image")
    pixels = np.atleast_3d(array)
    if pixels.shape[2] > max(pixels.shape[0], 4):
        pixels = np.moveaxis(pixels, 0, -1)
    height, width, channel_count = pixels.shape
    if channel_count in (2, 4) and is_transparency(pixels[..., -1]):
        channel_count -= 1
    channel_names = RGB_CHANNEL_NAMES if channel_count == 3 else ("",) * channel_count
    return Raster("the array", (height, width), channel_names, create_cached_reader(lambda: pixels))


def _has_display_lut(image: Image.Image, path: Path) -> bool:
    if image.mode != "P":
        return False
    _load_pixels(image, path)
    colours = np.array(image.getpalette("RGB")).reshape(-1, 3)
    return is_colour_ramp(colours) and has_dark_background(np.asarray(image))


def _load_pixels(image: Image.Image, path: Path) -> None:
    try:
        image.load()
    except OSError as error:
        if "truncated" in str(error):  # as for BMP and GIF, which `check_file_complete` does not cover
            raise make_truncation_error(path) from error
        raise
