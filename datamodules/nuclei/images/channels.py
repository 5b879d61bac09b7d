"""Selecting the channel that shows the nuclei."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.images.fluorescence import find_nuclear_colour, is_single_stain
from dotseg.datamodules.nuclei.images.levels import to_opencv_dtype
from dotseg.datamodules.nuclei.images.raster import RGB_CHANNEL_NAMES, Raster

RGB = "rgb"  # the value of --channel that reads three channels as colour
_NUCLEAR_STAIN_PATTERN = re.compile(
    r"dapi|hoechst|h33(342|258)|draq.?[57]|sytox|to.?pro.?\d|propidium|nucblue|h2b|ha?ematoxylin"
    r"|(?<![a-z])(dna|nuclei|nucleus|nuclear)(?![a-z])",
    re.IGNORECASE,
)
_CENTRE_CROP_PX = 2048
_COLOUR_SAMPLE_PIXELS = 20_000


@dataclass(frozen=True)
class ChannelSelection:
    """The channels that the networks see.

    Attributes:
        indices: One zero-based channel index, or the three of a colour image.
        label: The channel's name, or its one-based number, for a model to store. None if there was no choice to store.
        is_inferred: Whether the channel is the nuclear colour of pseudo-colour fluorescence, chosen from the pixels.
        flags: Reasons to doubt the selection.
    """

    indices: tuple[int, ...]
    label: str | None = None
    is_inferred: bool = False
    flags: tuple[str, ...] = ()


_RGB_SELECTION = ChannelSelection((0, 1, 2))
_SINGLE_CHANNEL_SELECTION = ChannelSelection((0,))


def choose_channel(
    raster: Raster, requested_channel: str | None = None, training_channel: str | None = None, keep_rgb: bool = False
) -> ChannelSelection:
    """Select the requested channel, or else the training channel, or else the only nuclear stain, or else colour.

    Args:
        requested_channel: The user's choice: a name, a one-based number or `RGB`.
        training_channel: The label of the channel that the model was trained on.
        keep_rgb: Read pseudo-colour fluorescence as RGB, for a model that was trained on it so.

    Raises:
        DotsegError: If the channel does not exist, or the choice is ambiguous. The message lists the channels.
    """
    names = raster.channels
    if len(names) == 1 and not (requested_channel and names[0]):
        return _SINGLE_CHANNEL_SELECTION
    if requested_channel:
        selection = _select_by_name(raster, requested_channel) or _select_by_number(raster, requested_channel)
        if not selection:
            raise _make_channel_error(raster, f"has no channel '{requested_channel}'")
        return selection
    if training_channel:
        return _select_training_channel(raster, training_channel)

    stain_indices = _find_nuclear_stains(raster)
    if len(stain_indices) == 1:
        return _select_by_index(raster, stain_indices[0])
    if _is_rgb(raster):
        return _RGB_SELECTION if keep_rgb else _select_nuclear_colour(raster) or _RGB_SELECTION
    if _is_brightfield(raster):
        return _RGB_SELECTION
    if raster.has_ambiguous_pages:
        raise _make_channel_error(raster, f"is a stack of {len(names)} pages, which may or may not be channels")
    raise _make_channel_error(
        raster, f"has {len(names)} channels, and {len(stain_indices) or 'none'} named as a nuclear stain"
    )


def get_common_channel(labels: Collection[str]) -> str | None:
    """Reduce the channel labels of the training images to the one that the model stores.

    Raises:
        DotsegError: If the labels name different markers, other than nuclear stains.
    """
    names = {label.casefold(): label for label in sorted(labels) if not label.isdigit()}
    if len(names) > 1 and not all(map(_NUCLEAR_STAIN_PATTERN.search, names)):
        raise DotsegError(f"--channel selects {' in some images and '.join(names.values())} in others; give a name")
    return min(names.values() or labels, default=None)


def _select_training_channel(raster: Raster, label: str) -> ChannelSelection:
    if selection := _select_by_name(raster, label):
        return selection
    if label.isdigit() or _NUCLEAR_STAIN_PATTERN.search(label):
        stain_indices = _find_nuclear_stains(raster)
        if len(stain_indices) == 1:
            return _select_by_index(raster, stain_indices[0])
        if raster.channels == RGB_CHANNEL_NAMES and (selection := _select_nuclear_colour(raster)):
            return selection
    has_numbered_channels = raster.channels != RGB_CHANNEL_NAMES and not raster.has_ambiguous_pages
    if has_numbered_channels and (selection := _select_by_number(raster, label)):
        return selection
    raise _make_channel_error(raster, f"has no channel '{label}', which the model was trained on")


def _find_nuclear_stains(raster: Raster) -> list[int]:
    return [index for index, name in enumerate(raster.channels) if _NUCLEAR_STAIN_PATTERN.search(name)]


def _select_by_index(raster: Raster, index: int) -> ChannelSelection:
    return ChannelSelection((index,), raster.channels[index] or str(index + 1))


def _select_by_name(raster: Raster, name: str) -> ChannelSelection | None:
    if name.casefold() == RGB and len(raster.channels) == 3:
        return _RGB_SELECTION if raster.channels == RGB_CHANNEL_NAMES else ChannelSelection(_RGB_SELECTION.indices, RGB)
    indices = [index for index, channel in enumerate(raster.channels) if channel.casefold() == name.casefold()]
    if len(indices) > 1:
        raise _make_channel_error(raster, f"has {len(indices)} channels called '{name}'")
    return _select_by_index(raster, indices[0]) if indices else None


def _select_by_number(raster: Raster, number: str) -> ChannelSelection | None:
    if number.isdecimal() and 1 <= int(number) <= len(raster.channels):
        return _select_by_index(raster, int(number) - 1)
    return None


def _select_nuclear_colour(raster: Raster) -> ChannelSelection | None:
    """Return None unless the RGB `raster` is pseudo-colour fluorescence."""
    values = _read_preview(raster)
    stride = math.isqrt(values.shape[0] * values.shape[1] // _COLOUR_SAMPLE_PIXELS) or 1
    pixels = to_opencv_dtype(values[::stride, ::stride]).reshape(-1, 3).astype(np.float32)
    index = find_nuclear_colour(pixels)
    if index is None:
        return None
    if values.dtype == np.uint8 or is_single_stain(pixels):
        return ChannelSelection((index,), is_inferred=True)
    # Three raw channels in any order are stored in the same way as a merge.
    flag = f"its 3 channels are unnamed stains, and channel {index + 1} is assumed to be nuclear: pass --channel"
    return ChannelSelection((index,), is_inferred=True, flags=(flag,))


def _make_channel_error(raster: Raster, cause: str) -> DotsegError:
    choices = [f"{number} ({name})" if name else str(number) for number, name in enumerate(raster.channels, 1)]
    if len(raster.channels) == 3:
        choices.append(RGB)
    return DotsegError(f"{raster.source}: {cause}; pass --channel with one of: {', '.join(choices)}")


def _is_rgb(raster: Raster) -> bool:
    return tuple(name.casefold() for name in raster.channels) == RGB_CHANNEL_NAMES


def _is_brightfield(raster: Raster) -> bool:
    """Return whether three unnamed channels are colour, as ImageJ stores 48-bit RGB: mostly light, and correlated."""
    if raster.channels != ("",) * 3 or raster.has_ambiguous_pages:
        return False
    pixels = _read_centre_crop(raster).reshape(-1, 3).astype(np.float32)
    dark, median, light = np.percentile(pixels, [1, 50, 99], axis=0)
    return bool((median - dark > 0.3 * (light - dark)).all() and np.corrcoef(pixels.T).min() > 0.5)


def _read_preview(raster: Raster) -> np.ndarray:
    """Read the whole coarsest level as (h, w, 3) if it is small, and otherwise the centre at full resolution."""
    height, width = raster.shape_hw
    level = len(raster.downsamples) - 1
    if height * width > (2 * _CENTRE_CROP_PX * raster.downsamples[level]) ** 2:
        return _read_centre_crop(raster)
    return raster.read(np.s_[0:height, 0:width], level, _RGB_SELECTION.indices)


def _read_centre_crop(raster: Raster) -> np.ndarray:
    rows, columns = (
        slice(max((side - _CENTRE_CROP_PX) // 2, 0), min((side + _CENTRE_CROP_PX) // 2, side))
        for side in raster.shape_hw
    )
    return raster.read((rows, columns), 0, _RGB_SELECTION.indices)
