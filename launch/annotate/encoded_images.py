"""Encoding images for the page, compactly enough for a slow SSH tunnel."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

_MAX_LOSSLESS_VALUES = 100_000


class EncodedImage(NamedTuple):
    """The bytes of an image file, and their media type."""

    content: bytes
    content_type: str


def encode_image(pixels: np.ndarray) -> EncodedImage:
    """Encode (H, W) or (H, W, 3) uint8 pixels as PNG if they are few, and otherwise as JPEG."""
    buffer = io.BytesIO()
    if pixels.size <= _MAX_LOSSLESS_VALUES:
        Image.fromarray(pixels).save(buffer, "png", compress_level=1)
        return EncodedImage(buffer.getvalue(), "image/png")
    Image.fromarray(pixels).save(buffer, "jpeg", quality=93, subsampling=0)
    return EncodedImage(buffer.getvalue(), "image/jpeg")
