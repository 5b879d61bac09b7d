"""One colour per class, the same in every figure, file and page."""

import colorsys
from collections.abc import Hashable, Sequence
from itertools import count
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
Colour = tuple[int, int, int]  # RGB, from 0 to 255

HIGHLIGHT_COLOUR: Colour = (255, 240, 0)  # for errors; no class has it
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
# These contrast with the pink and purple of H&E.
_BASE_PALETTE = ((0, 255, 60), (0, 200, 255), (255, 130, 0), (255, 0, 0), (0, 0, 255), _WHITE, _BLACK, (0, 130, 90))
_GOLDEN_HUE_STEP = 0.381966


def assign_class_colours(classes: Sequence[K]) -> dict[K, Colour]:
    """Assign each nucleus class a colour that depends only on its index."""
    return {name: _get_palette_colour(index) for index, name in enumerate(classes)}


def assign_organ_colours(labels: Sequence[K]) -> dict[K, Colour]:
    """Assign each organ a colour by its index, omitting black and white, which occur in a grey scan."""
    colours = (colour for colour in map(_get_palette_colour, count()) if colour not in (_BLACK, _WHITE))
    return dict(zip(labels, colours, strict=False))


def _get_palette_colour(index: int) -> Colour:
    if index < len(_BASE_PALETTE):
        return _BASE_PALETTE[index]
    hue = 0.78 + _GOLDEN_HUE_STEP * index
    saturation = 0.45 + 0.3 * (index % 2)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)
