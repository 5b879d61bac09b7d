"""Overlays of nuclei and of the analysed tissue, and renderings of entropy maps."""

from collections import Counter
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from dotseg.core.colours import HIGHLIGHT_COLOUR, Colour, assign_class_colours
from dotseg.core.nuclei.clicks import Clicks, deduplicate_class_names
from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance, build_label_image
from dotseg.core.nuclei.table import Table
from dotseg.postprocess.figures import find_inner_boundaries
from dotseg.postprocess.nuclei.tissue_map import TissueMap

DAB_POSITIVE_COLOUR: Colour = (255, 0, 200)
OTHER_NUCLEUS_COLOUR: Colour = (0, 160, 255)
EXCLUDED_COLOUR: Colour = (255, 200, 0)
_HATCH_LINES_PER_SIDE = 90


def render_overlay(
    image: np.ndarray,
    nuclei: Sequence[Instance] = (),
    clicks: Clicks | None = None,
    classes: Sequence[str] = (),
    dab_positive: np.ndarray | None = None,
) -> np.ndarray:
    """Return a copy of an (H, W, 3) uint8 image with outlines and clicks in their classes' colours.

    Args:
        classes: Fixes the colour order. It defaults to the classes that occur.
        dab_positive: (N,) 0 or 1. A positive nucleus gets a thick outline in `DAB_POSITIVE_COLOUR`, whose outer pixel
            keeps the class's colour if there are several classes.
    """
    clicked_classes = clicks.classes if clicks else ()
    if not classes:
        classes = deduplicate_class_names(Counter([*clicked_classes, *(nucleus.category for nucleus in nuclei)]))
    colours = assign_class_colours([name.casefold() for name in classes])
    default_colour = assign_class_colours([DEFAULT_CLASS])[DEFAULT_CLASS]
    nucleus_colours = [colours.get(nucleus.category.casefold(), default_colour) for nucleus in nuclei]
    colour_by_label = np.array([default_colour, *nucleus_colours])

    overlay = image.copy()
    labels = build_label_image(nuclei, image.shape[:2])
    boundaries = find_inner_boundaries(labels)
    overlay[boundaries] = colour_by_label[labels[boundaries]]
    if dab_positive is not None:
        is_positive = np.r_[0, dab_positive].astype(bool)[labels]
        inner_boundaries = find_inner_boundaries(np.where(boundaries, 0, labels))
        overlay[is_positive & (inner_boundaries | (boundaries & (len(classes) == 1)))] = DAB_POSITIVE_COLOUR
    if clicks:
        for (x, y), name in zip(clicks.points_xy, clicks.classes, strict=True):
            overlay[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = colours.get(name.casefold(), default_colour)
    return overlay


def render_centroid_overlay(
    downsampled_image: np.ndarray, tables: Iterable[Table], scale_factor: float, classes: Sequence[str]
) -> np.ndarray:
    """Return a copy of a downsampled RGB image with one coloured pixel per nucleus.

    Args:
        scale_factor: From the tables' full-resolution coordinates to `downsampled_image`.
    """
    overlay = downsampled_image.copy()
    for table in tables:
        rows = (table["y"] * scale_factor).astype(int).clip(max=overlay.shape[0] - 1)
        columns = (table["x"] * scale_factor).astype(int).clip(max=overlay.shape[1] - 1)
        for name, colour in assign_class_colours(classes).items():
            in_class = table["class"] == name
            overlay[rows[in_class], columns[in_class]] = colour
        if "dab_positive" in table:
            is_positive = table["dab_positive"] > 0
            overlay[rows[is_positive], columns[is_positive]] = DAB_POSITIVE_COLOUR
    return overlay


def draw_analysed_boundary(image: np.ndarray, tissue: TissueMap) -> None:
    """Draw in place the boundary of the analysed area."""
    mask = _resize_mask(tissue.analysed_mask, image)
    edge = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0
    is_dark = image[::8, ::8].mean() < 100
    image[edge] = HIGHLIGHT_COLOUR if is_dark else (40, 40, 40)


def draw_excluded_hatching(image: np.ndarray, tissue: TissueMap) -> None:
    """Hatch the excluded area in place. The lines scale with the image, so that a thumbnail still shows them."""
    rows, columns = np.nonzero(_resize_mask(tissue.excluded_mask, image))
    period_px = max(max(image.shape) // _HATCH_LINES_PER_SIDE, 8)
    is_on_line = (rows + columns) % period_px < period_px / 3
    image[rows[is_on_line], columns[is_on_line]] = EXCLUDED_COLOUR


def draw_field(image: np.ndarray, field_xyr: np.ndarray, nuclei_xyr: np.ndarray, is_target: np.ndarray) -> None:
    """Draw in place a circular field, and a ring around each of its nuclei. Circles are x, y and radius in pixels."""
    for (x, y, radius), is_positive in zip(np.rint(nuclei_xyr).astype(int).tolist(), is_target.tolist(), strict=True):
        colour, thickness = (DAB_POSITIVE_COLOUR, 2) if is_positive else (OTHER_NUCLEUS_COLOUR, 1)
        cv2.circle(image, (x, y), radius + 2, colour, thickness, cv2.LINE_AA)
    x, y, radius = np.rint(field_xyr).astype(int).tolist()
    for colour, thickness in (((0, 0, 0), 4), (HIGHLIGHT_COLOUR, 2)):
        cv2.circle(image, (x, y), radius, colour, thickness, cv2.LINE_AA)


def _resize_mask(mask: np.ndarray, image: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.resize(mask.view(np.uint8) * 255, image.shape[1::-1]) > 127)


def render_heat_map(entropy: np.ndarray) -> np.ndarray:
    """Render an (H, W) map as uint8 RGB, with the colour scale stretched over its range of values."""
    low, high = np.quantile(entropy.astype(np.float32), [0.01, 0.999])
    levels = (255 * (entropy - low) / max(high - low, 1e-6)).clip(0, 255).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_MAGMA)[..., ::-1]
