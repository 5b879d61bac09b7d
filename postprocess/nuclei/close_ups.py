"""Close-ups of a slide at full resolution: which windows to show, and their nuclei."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dotseg.postprocess.nuclei.figures import render_overlay
from dotseg.postprocess.nuclei.formats.bands import BandStore

CLOSE_UP_PX = 352  # three fit across a report without scaling


def select_close_up_boxes(
    centroids_xy: np.ndarray, shape_hw: Sequence[int], other_centres_xy: Mapping[str, Sequence[float]]
) -> dict[str, list[int]]:
    """Return distinct boxes (x1, y1, x2, y2) inside the image, by caption.

    Args:
        centroids_xy: (N, 2). The boxes show a typical and the highest density of these nuclei.
        other_centres_xy: The centres of further boxes, by caption.
    """
    centres_xy = dict(other_centres_xy)
    if len(centroids_xy):
        columns, rows = (centroids_xy // CLOSE_UP_PX).astype(int).T
        cell_indices = rows * (columns.max() + 1) + columns
        cell_indices_by_density = cell_indices[np.argsort(np.bincount(cell_indices)[cell_indices], kind="stable")]
        ranks = {"typical density": len(cell_indices) // 3, "highest density": -1}
        for caption, rank in ranks.items():
            centres_xy[caption] = centroids_xy[cell_indices == cell_indices_by_density[rank]].mean(0)
    size_xy = np.minimum(shape_hw[::-1], CLOSE_UP_PX)
    captions_by_box = {}
    for caption, centre_xy in centres_xy.items():
        corner_xy = np.clip(centre_xy - size_xy / 2, 0, shape_hw[::-1] - size_xy).astype(int)
        captions_by_box[*corner_xy.tolist(), *(corner_xy + size_xy).tolist()] = caption
    return {caption: list(box_xyxy) for box_xyxy, caption in captions_by_box.items()}


def render_close_up(
    pixels: np.ndarray, box_xyxy: Sequence[int], bands: BandStore, classes: Sequence[str]
) -> np.ndarray:
    """Outline the nuclei of `bands` on the (h, w, 3) uint8 `pixels` of a box. Only bands that reach it are loaded."""
    left, top, right, bottom = box_xyxy
    nuclei = []
    dab_positive = []
    for band_index, table in enumerate(bands.iterate_tables()):
        is_visible = (table["box_x"] < right) & (table["box_x"] + table["box_width"] > left)
        is_visible &= (table["box_y"] < bottom) & (table["box_y"] + table["box_height"] > top)
        band_nuclei = bands.load_nuclei(band_index) if is_visible.any() else []
        for index in np.flatnonzero(is_visible):
            nucleus = band_nuclei[index]
            nuclei.append(replace(nucleus, x=nucleus.x - left, y=nucleus.y - top))
            dab_positive.append(table["dab_positive"][index] if "dab_positive" in table else 0)
    return render_overlay(pixels, nuclei, classes=classes, dab_positive=np.array(dab_positive))
