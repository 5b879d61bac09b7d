"""The format-independent view of an image file: its stored pixel values and its metadata."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.pixel_size import CheckedPixelSize, PixelSize
from dotseg.postprocess.nuclei.tiling import Window

SMALL_PIXELS = 25_000_000  # an image with more pixels is processed window by window
MAX_PIXELS = 150_000_000  # the largest image that is held in memory
MAX_SLIDE_PIXELS = 100_000_000_000
RGB_CHANNEL_NAMES = ("red", "green", "blue")
ReadFunction = Callable[[Window, int, Sequence[int]], np.ndarray]


@dataclass(frozen=True)
class Raster:
    """One 2-D image with one or more channels.

    Attributes:
        source: What messages call the image, usually its path.
        channels: The channel names: `RGB_CHANNEL_NAMES` for colour, and "" for an unnamed channel.
        read: Maps a window in full-resolution pixels, a pyramid level and consecutive channel indices to an
            (h, w, channels) array of stored values at that level.
        resolution: The pixel size that the file states, and any doubts about it.
        downsamples: The downsampling factor of each pyramid level.
        is_slide: Whether the image is read window by window, and may exceed `MAX_PIXELS`.
        has_exif_orientation: Whether viewers rotate or mirror the image. dotseg does not.
        has_ambiguous_pages: Whether the "channels" are unlabelled pages, which may also be planes or time points.
        flags: Reasons to doubt the file, other than its pixel size.
        reopen: Opens the same file again. Pickling stores only this function.

    Raises:
        DotsegError: If `shape_hw` exceeds the size limit.
    """

    source: object
    shape_hw: tuple[int, int]
    channels: tuple[str, ...]
    read: ReadFunction
    resolution: CheckedPixelSize = field(default_factory=CheckedPixelSize)
    downsamples: Sequence[float] = (1.0,)
    is_slide: bool = False
    has_exif_orientation: bool = False
    has_ambiguous_pages: bool = False
    flags: tuple[str, ...] = ()
    reopen: Callable[[], "Raster"] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()

    def __post_init__(self) -> None:
        check_size(self.source, self.shape_hw, self.is_slide)

    @property
    def pixel_size(self) -> PixelSize | None:
        """The width and height of a pixel in µm, if the file states them."""
        return self.resolution.size_um


def check_size(source: object, shape_hw: Sequence[int], is_slide: bool = False) -> None:
    """Raise a `DotsegError` if an image exceeds `MAX_PIXELS`, or a slide `MAX_SLIDE_PIXELS`."""
    height, width = shape_hw
    max_pixels = MAX_SLIDE_PIXELS if is_slide else MAX_PIXELS
    if width * height > max_pixels:
        advice = "" if is_slide else "; save it as a tiled TIFF"
        raise DotsegError(f"{source}: is {width}x{height}, past the limit of {max_pixels:,} pixels{advice}")


def create_cached_reader(decode: Callable[[], np.ndarray]) -> ReadFunction:
    """Build a `Raster.read` that calls `decode` once, on first use, for the whole (H, W, channels) array."""
    get_pixels = cache(decode)

    def read_window(window: Window, level: int, channels: Sequence[int]) -> np.ndarray:
        return get_pixels()[window][..., channels[0] : channels[-1] + 1]

    return read_window


def is_transparency(plane: np.ndarray) -> bool:
    """Return whether an (H, W) plane in the alpha position is opacity, rather than a further stain."""
    sample = plane[::4, ::4]
    is_opaque = sample == sample.max()
    return bool(np.mean(is_opaque | (sample == 0)) > 0.5 and np.mean(is_opaque) > 0.05)
