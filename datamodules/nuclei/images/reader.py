"""Windows of an image or a whole slide as the networks take them: normalised 8-bit RGB."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Protocol

import cv2
import numpy as np
import shapely

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.channels import ChannelSelection
from dotseg.datamodules.nuclei.images.levels import IntensityLevels, to_opencv_dtype
from dotseg.datamodules.nuclei.images.raster import SMALL_PIXELS, Raster
from dotseg.postprocess.nuclei.tiling import Window, is_uniform
from dotseg.postprocess.nuclei.tissue import Overview

_OVERVIEW_PX = 4096
_PREVIEW_DOWNSAMPLE = 8.5  # an isolated nucleus is invisible at a coarser level
_MAX_ANISOTROPY = 0.05
# The windows of a large image from which its levels are fitted.
_SAMPLE_COUNT = 64
_SAMPLE_PX = 256


class FocusArea(Protocol):
    """A region of interest."""

    @property
    def shape(self) -> shapely.Geometry:
        """Its outline, in full-resolution pixels."""


class ImageReader:
    """Reads the selected channels of a raster, with normalised intensities.

    Args:
        levels: The intensity normalisation. By default it is fitted to the image.
        is_format_1: Fit the levels as a model of run format 1 expects.
        focus_areas: If given, the overview of a slide without a pyramid skips the blocks that touch none of them.

    Attributes:
        flags: All reasons to doubt the file.
        pixel_size_flags: The subset of `flags` that does not apply if the user overrides the pixel size.
    """

    def __init__(
        self,
        raster: Raster,
        channel: ChannelSelection,
        levels: IntensityLevels | None = None,
        is_format_1: bool = False,
        focus_areas: Sequence[FocusArea] = (),
    ) -> None:
        self.raster = raster
        self.channel = channel
        self.shape_hw = raster.shape_hw
        self.full_window: Window = np.s_[0 : self.shape_hw[0], 0 : self.shape_hw[1]]
        self.pixel_size_flags = list(raster.resolution.flags)
        self.flags = [*raster.flags, *channel.flags, *self.pixel_size_flags]
        has_focus = focus_areas and raster.is_slide
        self._focus_tree = shapely.STRtree([area.shape for area in focus_areas]) if has_focus else None
        self._is_format_1 = is_format_1
        self.levels = levels or self.fit_levels(self.read_raw_values)

    @property
    def um_per_px(self) -> float | None:
        """The pixel size that the file states. Raises a `DotsegError` if the pixels are not square."""
        if self.raster.pixel_size is None:
            return None
        width_um, height_um = self.raster.pixel_size
        if abs(height_um / width_um - 1) > _MAX_ANISOTROPY:
            raise DotsegError(
                f"{self.raster.source}: has pixels of {width_um:.3g} by {height_um:.3g} µm; resample it to square ones"
            )
        return math.sqrt(width_um * height_um)

    @cached_property
    def overview(self) -> Overview:
        """The downsampled image: by 4 if it is small, and otherwise to at most 4096 pixels a side."""
        is_large = math.prod(self.shape_hw) > SMALL_PIXELS or max(self.shape_hw) > 4 * _OVERVIEW_PX
        values = self._overview_values if is_large else self._read_downsampled(1 / 4)
        return Overview(self.levels.normalise_pixels(values), values, self.levels.gain, self.levels.bias, self.shape_hw)

    def read(self, window: Window | None = None) -> np.ndarray:
        """Read `window`, by default the whole image, as (h, w, 3) uint8."""
        return self.levels.normalise_pixels(self.read_raw_values(window or self.full_window))

    def read_raw_values(self, window: Window, level: int = 0) -> np.ndarray:
        """Read the (h, w, 1 or 3) stored values at a pyramid level. `window` is in full-resolution pixels."""
        return self.raster.read(window, level, self.channel.indices)

    def fit_levels(self, read_values: Callable[[Window], np.ndarray]) -> IntensityLevels:
        """Fit the intensity normalisation to the (h, w, 1 or 3) values that `read_values` gives for sample windows."""
        fit_samples = IntensityLevels.from_format_1_samples if self._is_format_1 else IntensityLevels.from_samples
        return fit_samples([read_values(window) for window in self._select_sample_windows()])

    def is_blank(self, window: Window) -> bool:
        """Return whether a coarse pyramid level shows `window` to be background. False if there is no such level."""
        level = self._select_level(_PREVIEW_DOWNSAMPLE)
        if not level:
            return False
        return is_uniform(self.levels.normalise_pixels(self.read_raw_values(window, level)), cell_px=1)

    def _select_level(self, max_downsample: float) -> int:
        downsamples = enumerate(self.raster.downsamples)
        return max((level for level, downsample in downsamples if downsample <= max_downsample), default=0)

    @cached_property
    def _overview_values(self) -> np.ndarray:
        factor = _OVERVIEW_PX / max(self.shape_hw)
        level = self._select_level(2 / factor)  # up to twice too coarse, since the next level has 16 times the pixels
        return self._read_downsampled(min(factor, 1 / self.raster.downsamples[level]))

    def _read_downsampled(self, factor: float) -> np.ndarray:
        level = self._select_level(1.01 / factor)
        block_px = round(_OVERVIEW_PX * self.raster.downsamples[level])
        height, width = self.shape_hw
        shape_hw = max(round(height * factor), 1), max(round(width * factor), 1)
        dtype = to_opencv_dtype(self.read_raw_values(np.s_[0:1, 0:1])).dtype
        downsampled = np.zeros((*shape_hw, len(self.channel.indices)), dtype)
        is_unread = np.ones(shape_hw, bool)
        for y, x in product(range(0, height, block_px), range(0, width, block_px)):
            window = np.s_[y : min(y + block_px, height), x : min(x + block_px, width)]
            target_window = tuple(slice(round(span.start * factor), round(span.stop * factor)) for span in window)
            target = downsampled[target_window]
            if target.size and (level or self._is_in_focus(shapely.box(x, y, x + block_px, y + block_px))):
                values = to_opencv_dtype(self.read_raw_values(window, level))
                target[:] = np.atleast_3d(cv2.resize(values, target.shape[1::-1], interpolation=cv2.INTER_AREA))
                is_unread[target_window] = False
        if is_unread.any() and not is_unread.all():
            downsampled[is_unread] = np.median(downsampled[~is_unread][::7], axis=0)
        return downsampled

    def _is_in_focus(self, box: shapely.Geometry) -> bool:
        return self._focus_tree is None or len(self._focus_tree.query(box)) > 0

    def _select_sample_windows(self) -> list[Window]:
        """Return a small image whole. Of a large one, return windows: half uniformly, and half on foreground."""
        if math.prod(self.shape_hw) <= SMALL_PIXELS:
            return [self.full_window]
        coarsest_factor = 1 / self.raster.downsamples[-1]
        has_small_level = coarsest_factor * max(self.shape_hw) < _OVERVIEW_PX
        thumbnail = self._read_downsampled(coarsest_factor) if has_small_level else self._overview_values
        grey = np.mean(cv2.split(thumbnail[::2, ::2]), 0, np.float32)
        deviation = np.abs(grey - np.median(grey))
        foreground_indices = np.flatnonzero(deviation > 8 * np.median(deviation))

        rng = np.random.RandomState(0)
        indices = rng.randint(grey.size, size=_SAMPLE_COUNT)
        if len(foreground_indices):
            indices[::2] = rng.choice(foreground_indices, _SAMPLE_COUNT // 2)
        centres_yx = np.column_stack(np.unravel_index(indices, grey.shape)) * np.divide(self.shape_hw, grey.shape)
        height, width = np.minimum(self.shape_hw, _SAMPLE_PX).tolist()
        corners_yx = (centres_yx - _SAMPLE_PX / 2).clip(0, np.subtract(self.shape_hw, (height, width))).astype(int)
        return [np.s_[y : y + height, x : x + width] for y, x in corners_yx.tolist()]
