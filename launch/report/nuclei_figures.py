"""Figures of nuclei for the report and for tracking. Input images are uint8 RGB of shape (H, W, 3)."""

from collections.abc import Mapping, Sequence

import numpy as np

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance, build_label_image, compute_centroids
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.launch.report.artifacts import Figure, select_worst_cases
from dotseg.launch.report.tracking import Tracker
from dotseg.postprocess.figures import ErrorPoints, draw_error_markers, find_inner_boundaries
from dotseg.postprocess.nuclei.figures import render_heat_map, render_overlay
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores
from dotseg.postprocess.nuclei.tiling import Window
from dotseg.postprocess.nuclei.voronoi import compute_voronoi_edges

_DETAIL_CROP_PX = 320
_CASE_CROP_PX = 540
_MIN_DISPLAYED_RADIUS_PX = 7  # smaller nuclei are shown at twice their size
_DEFAULT_AREA_PX = 200  # of a nucleus, if none was predicted
_FRAME_COLOUR = (255, 255, 255)
_OVERLAY_CROP_PX = 1024
_ENTROPY_LEVEL_COUNT = 4
_INSTANCE_COLOUR_COUNT = 16


def select_detail_window(shape_hw: Sequence[int], points_xy: np.ndarray, side_px: int = _DETAIL_CROP_PX) -> Window:
    """Return a square crop, centred on the point nearest to the median of the (N, 2) `points_xy`.

    Without points it is centred on the image. It is shifted to lie inside the image where it fits.
    """
    size_xy = np.array(shape_hw[1::-1])
    centre_xy = size_xy // 2
    if len(points_xy):
        squared_distances = np.square(points_xy - np.median(points_xy, 0)).sum(1)
        centre_xy = points_xy[squared_distances.argmin()]
    corner_xy = np.minimum(centre_xy - side_px // 2, size_xy - side_px).clip(0)
    x, y = corner_xy.astype(int).tolist()
    return np.s_[y : y + side_px, x : x + side_px]


def draw_labelling_figure(
    name: str,
    image: np.ndarray,
    clicks: Clicks | None,
    entropy: np.ndarray | None,
    nuclei: Sequence[Instance],
    classes: Sequence[str],
) -> Figure:
    """Draw the clicks, the entropy map and the pseudo-labels side by side, as in the paper's Figures 2 and 3.

    Args:
        clicks: None if `nuclei` come from full masks.
        entropy: The (H, W) map of the entropy labeller, or None for other label sources.
    """
    window = select_detail_window(image.shape, compute_centroids(nuclei))
    panels = {"clicks": render_overlay(image, (), clicks, classes)} if clicks is not None else {"image": image}
    if entropy is not None and clicks:
        edges = compute_voronoi_edges(clicks.points_xy, entropy.shape)
        heat_map = np.where(edges[..., None], np.uint8(255), render_heat_map(entropy))
        panels["entropy, with the clicks' Voronoi edges"] = heat_map
    panels["full masks" if clicks is None else "their outlines"] = render_overlay(image, nuclei, classes=classes)
    return Figure("method", name, {caption: panel[window].copy() for caption, panel in panels.items()})


def select_worst_images(scores: ClickScores) -> list[str]:
    """Return the names of the images with the most errors of any kind, the worst first."""
    return select_worst_cases({name: -sum(map(len, errors)) for name, errors in scores.error_points.items()})


def draw_error_figure(
    annotated_image: AnnotatedImage,
    image: np.ndarray,
    clicks: Clicks,
    predictions: Sequence[Instance],
    scores: ClickScores,
    classes: Sequence[str],
) -> Figure:
    """Draw a crop around an image's errors: as it is, and with the predictions, the clicks and a marker for each error.

    The scored area is framed, and the rest is dimmed.

    Args:
        scores: They include this image.
    """
    errors = scores.error_points[annotated_image.name]
    errors_xy = np.concatenate(errors)
    radius_px = np.sqrt(np.median([nucleus.area for nucleus in predictions] or [_DEFAULT_AREA_PX]) / np.pi)
    zoom = 2 if radius_px < _MIN_DISPLAYED_RADIUS_PX else 1
    window = select_detail_window(image.shape, errors_xy if len(errors_xy) else clicks.points_xy, _CASE_CROP_PX // zoom)
    overlay = render_overlay(image, predictions, clicks, classes)[window]
    is_scored = annotated_image.get_annotated_mask(image.shape)[window]
    plain, overlay, is_scored = (part.repeat(zoom, 0).repeat(zoom, 1) for part in (image[window], overlay, is_scored))
    overlay[~is_scored] //= 2
    overlay[find_inner_boundaries(is_scored)] = _FRAME_COLOUR
    corner_xy = window[1].start, window[0].start
    shifted_errors = ErrorPoints(*((points_xy - corner_xy + 0.5) * zoom - 0.5 for points_xy in errors))
    draw_error_markers(overlay, shifted_errors, radius_px * zoom)
    title = f"{format_tile_name(annotated_image)}: {_describe_errors(annotated_image.name, scores, classes)}"
    return Figure("worst", title, {"the image": plain, "predicted outlines, and clicks": overlay})


def format_tile_name(annotated_image: AnnotatedImage) -> str:
    """Return an image's name, with the tile's position if it is a part of a slide."""
    if not annotated_image.box_xyxy:
        return annotated_image.name
    left, top, _, _ = annotated_image.box_xyxy
    return f"{annotated_image.image_name}, tile at x {left:,}, y {top:,}"


def _describe_errors(name: str, scores: ClickScores, classes: Sequence[str]) -> str:
    missed_count, extra_count, misclassified_count = map(len, scores.error_points[name])
    text = f"{missed_count:,} missed, {extra_count:,} extra"
    if len(classes) == 1:
        return f"{text}; held-out F1 {scores.per_image[name]['f1']:.3f}"
    image_index = list(scores.per_image).index(name)
    class_texts = []
    for class_name, counts_by_image in scores.get_class_counts(classes).items():
        click_count, prediction_count, matched_count = counts_by_image[image_index]
        if click_count + prediction_count:
            f1 = 2 * matched_count / (click_count + prediction_count)
            class_texts.append(f"{class_name} {prediction_count:,} for {click_count:,} clicked (F1 {f1:.2f})")
    return "; ".join([f"{text}, {misclassified_count:,} in another class", *class_texts])


def draw_case_figure(
    title: str, image: np.ndarray, truth: Sequence[Instance], predictions: Sequence[Instance], classes: Sequence[str]
) -> Figure:
    """Draw the ground-truth outlines beside the predicted ones, as in the paper's Figure 1."""
    window = select_detail_window(image.shape, compute_centroids(truth))
    panels = {
        "truth": render_overlay(image, truth, classes=classes)[window].copy(),
        "prediction": render_overlay(image, predictions, classes=classes)[window].copy(),
    }
    return Figure("worst", title, panels)


def log_overlay(
    tracker: Tracker, name: str, image: np.ndarray, layers: Mapping[str, Sequence[Instance] | np.ndarray]
) -> None:
    """Log a central crop of `image` with mask overlays, if `share_images` is true.

    Args:
        layers: By name, instances, or an (H, W) entropy map, which is quantised.
    """
    if not tracker.settings.share_images:
        return  # the gate would discard the masks
    window = select_detail_window(image.shape, np.empty((0, 2)), _OVERLAY_CROP_PX)
    masks = {}
    for layer_name, layer in layers.items():
        if isinstance(layer, np.ndarray):
            thresholds = np.linspace(layer.min(), layer.max(), _ENTROPY_LEVEL_COUNT + 1)[1:-1]
            masks[layer_name] = np.digitize(layer[window], thresholds)
        else:
            labels = build_label_image(layer, image.shape[:2])[window]
            masks[layer_name] = np.where(labels > 0, 1 + labels % _INSTANCE_COLOUR_COUNT, 0)
    tracker.log_image(name, image[window], masks)
