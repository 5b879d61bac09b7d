"""Instance masks from an entropy map and its clicks (Willoughby and Voiculescu, section 3.3)."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Annotated

import cv2
import numpy as np
import scipy
import skimage
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import Instance, extract_instances
from dotseg.core.settings import Settings
from dotseg.postprocess.nuclei.tiling import map_in_tiles
from dotseg.postprocess.nuclei.voronoi import compute_voronoi_edges

_WATERSHED_GROUP_PX = 256
_TILE_PX = 512
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class InstancingSettings(Settings):
    """The parameters of `extract_instances_from_entropy`."""

    blur_sd_px: PositiveFloat = 1.0
    threshold_sd_px: PositiveFloat = 14.0  # of the Gaussian neighbourhood that sets the threshold
    threshold_offset: float = 0.1  # above that mean, as a fraction of the map's contrast
    opening_px: NonNegativeInt = 3  # radius of the erosion that removes artefacts
    marker_depth: Annotated[float, Field(ge=0, lt=1)] = 0.3  # as a fraction of a region's maximum distance
    growth_px: NonNegativeFloat = 1.5  # how far outside its region the watershed may put a boundary
    image_sd_px: PositiveFloat = 1.0
    smoothing_px: NonNegativeInt = 2  # radius of the median filter that smooths the masks
    min_area_px: NonNegativeInt = 10
    click_reach_px: NonNegativeFloat = 8.0  # maximum distance from a click to its mask


def extract_instances_from_entropy(
    entropy: np.ndarray, image: np.ndarray, clicks: Clicks, settings: InstancingSettings
) -> list[Instance]:
    """Extract at most one instance per distinct click, with that click's class. The instances do not overlap.

    Args:
        entropy: (H, W).
        image: (H, W, 3) uint8.
    """
    points_xy, click_indices = np.unique(clicks.points_xy, axis=0, return_index=True)
    if not len(points_xy):
        return []
    edges = compute_voronoi_edges(points_xy, entropy.shape)
    binary = _threshold_entropy(entropy, edges, points_xy, settings)
    regions = _label_regions_of_interest(binary, edges, settings.opening_px)
    masks = _segment_by_watershed(regions, binary, image, settings)
    masks = _smooth_masks(masks, settings.smoothing_px)
    areas_px = np.bincount(masks.ravel())
    masks[areas_px[masks] < settings.min_area_px] = 0
    labels = assign_masks_to_clicks(masks, points_xy, settings.click_reach_px)
    matched_points = np.flatnonzero(np.bincount(labels.ravel())[1:])
    classes = [clicks.classes[index] for index in click_indices[matched_points]]
    return [replace(instance, category=name) for instance, name in zip(extract_instances(labels), classes, strict=True)]


def _apply_gaussian_blur(array: np.ndarray, sd_px: float) -> np.ndarray:
    return cv2.GaussianBlur(array.astype(np.float32, copy=False), (0, 0), sd_px)


def _threshold_entropy(
    entropy: np.ndarray, edges: np.ndarray, points_xy: np.ndarray, settings: InstancingSettings
) -> np.ndarray:
    blurred = _apply_gaussian_blur(entropy, settings.blur_sd_px)
    background = np.quantile(blurred[::4, ::4], 0.1)
    # The map's level and range depend on the dots and the objective, so the offset is relative.
    contrast = max(np.median(blurred[points_xy[:, 1], points_xy[:, 0]]) - background, 1e-4)
    separated = np.where(edges, background, blurred)
    local_mean = _apply_gaussian_blur(separated, settings.threshold_sd_px)
    return separated > local_mean + settings.threshold_offset * contrast


def _label_regions_of_interest(binary: np.ndarray, edges: np.ndarray, opening_px: int) -> np.ndarray:
    """Fill the external contours, cut them at the Voronoi edges, open them, and label the connected components."""
    contours, _ = cv2.findContours(binary.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = cv2.drawContours(np.zeros(binary.shape, np.uint8), contours, -1, (1,), cv2.FILLED)
    filled[edges] = 0
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * opening_px + 1,) * 2)
    opened = cv2.morphologyEx(filled, cv2.MORPH_OPEN, disc)
    return cv2.connectedComponents(opened, connectivity=4)[1]


def _segment_by_watershed(
    regions: np.ndarray, binary: np.ndarray, image: np.ndarray, settings: InstancingSettings
) -> np.ndarray:
    """Run a marker-controlled watershed on the image gradient, from the regions' cores and from the background."""
    inside = regions > 0
    depth = _compute_distance_transform(inside)
    # The marker threshold is relative to each region's maximum, so that a large cluster cannot erase a small nucleus.
    max_depths = np.zeros(regions.max() + 1, np.float32)
    np.maximum.at(max_depths, regions[inside], depth[inside])
    cores = depth > settings.marker_depth * max_depths[regions]
    background_label, markers = cv2.connectedComponents(cores.view(np.uint8), connectivity=4)
    # Pixels that the opening removed get no marker, so that a part cut off by a Voronoi edge can rejoin its nucleus.
    outside = _compute_distance_transform(~(inside | binary))
    markers[outside > settings.growth_px] = background_label

    # Tiles fit the CPU cache. The margin covers the support of the blur and of the Sobel kernel.
    margin_px = math.ceil(4 * settings.image_sd_px) + 2
    gradient = map_in_tiles(partial(_compute_gradient_magnitude, settings.image_sd_px), image, _TILE_PX, margin_px)
    masks = _run_grouped_watershed(gradient, markers)
    masks[masks == background_label] = 0
    return masks


def _compute_gradient_magnitude(sd_px: float, image: np.ndarray) -> np.ndarray:
    intensity = np.asarray(np.sum(cv2.split(image), 0, np.float32))
    smoothed = _apply_gaussian_blur(intensity, sd_px)
    return cv2.magnitude(cv2.Sobel(smoothed, cv2.CV_32F, 1, 0), cv2.Sobel(smoothed, cv2.CV_32F, 0, 1))


def _run_grouped_watershed(gradient: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Run the watershed on groups of nearby unlabelled components, since one large priority queue is slow."""
    # Markers that touch no unlabelled pixel have nothing to flood, and would only lengthen the queue.
    flood_mask = cv2.dilate((markers == 0).view(np.uint8), _CROSS_KERNEL)
    _, components, boxes_xywh, _ = cv2.connectedComponentsWithStats(flood_mask, connectivity=4)
    groups = defaultdict(list)  # component labels, by the grid cell of their top left corner
    for label, (x, y) in enumerate(boxes_xywh[1:, :2].tolist(), 1):
        groups[x // _WATERSHED_GROUP_PX, y // _WATERSHED_GROUP_PX].append(label)
    masks = markers.copy()
    for group_labels in groups.values():
        corners_xy = boxes_xywh[group_labels, :2]
        x1, y1 = corners_xy.min(0)
        x2, y2 = (corners_xy + boxes_xywh[group_labels, 2:4]).max(0)
        window = np.s_[y1:y2, x1:x2]
        in_group = np.isin(components[window], group_labels, kind="table")
        flooded = skimage.segmentation.watershed(gradient[window], markers[window], mask=in_group)
        masks[window][in_group] = flooded[in_group]
    return masks


def _smooth_masks(masks: np.ndarray, radius_px: int) -> np.ndarray:
    return masks * cv2.medianBlur((masks > 0).view(np.uint8), 2 * radius_px + 1)


def _compute_distance_transform(binary: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(binary.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


def assign_masks_to_clicks(masks: np.ndarray, points_xy: np.ndarray, max_distance_px: float) -> np.ndarray:
    """Match masks and clicks one-to-one, greedily by distance.

    Args:
        masks: An (H, W) label image.
        points_xy: (N, 2) pixel indices.

    Returns:
        A label image in which the mask of click i has the label i + 1. Unmatched masks are removed.
    """
    # A mask's nearest pixel is on its boundary, or under the click.
    candidates = cv2.morphologyEx(masks.astype(np.float32), cv2.MORPH_GRADIENT, _CROSS_KERNEL) > 0
    candidates[points_xy[:, 1], points_xy[:, 0]] = True
    pixels_xy = np.argwhere(candidates & (masks > 0))[:, ::-1]
    pixel_tree = scipy.spatial.KDTree(pixels_xy, balanced_tree=False)
    pairs = scipy.spatial.KDTree(points_xy).sparse_distance_matrix(pixel_tree, max_distance_px, output_type="ndarray")
    pairs = pairs[np.argsort(pairs["v"], kind="stable")]
    click_indices = pairs["i"]
    mask_labels = masks[pixels_xy[pairs["j"], 1], pixels_xy[pairs["j"], 0]]
    label_count = int(masks.max()) + 1
    _, nearest_pairs = np.unique(click_indices * label_count + mask_labels, return_index=True)
    nearest_pairs.sort()

    new_labels = np.zeros(label_count, np.int32)
    is_matched = np.zeros(len(points_xy), bool)
    for click_index, mask_label in zip(click_indices[nearest_pairs], mask_labels[nearest_pairs], strict=True):
        if not is_matched[click_index] and not new_labels[mask_label]:
            is_matched[click_index] = True
            new_labels[mask_label] = click_index + 1
    return new_labels[masks]
