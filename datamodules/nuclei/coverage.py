"""Detection of tissue with unclicked nuclei, which training would otherwise learn as background."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import scipy

from dotseg.core.nuclei.outlines import resize_image, sample_nearest_pixels, scale_points_xy
from dotseg.datamodules.nuclei.scale import compute_optical_density

_WORKING_RADIUS_PX = 3.0  # images are downsampled until a typical nucleus has this radius
# The distances below are in nuclear radii.
_CLICKED_DISTANCE = 1.3  # a blob nearer than this to a click is the clicked nucleus
_MIN_UNCLICKED_DISTANCE = 8  # a nucleus that was missed among clicked ones has a click nearer than this
_EXCLUSION_DISTANCE = 12  # around an unclicked blob; it reaches the fainter nuclei between the blob and the clicks
_CLICK_PROTECTION_DISTANCE = 3  # around a click, tissue is excluded only if the clicks are sparse
_FEATURE_SCALES = (0.25, 0.6, 1.3, 3)
_MIN_COMPARED_BLOBS = 5  # of either kind, in an image
_MIN_COMPARED_IMAGES = 3
_MIN_SEPARATION_AUC = 0.7  # the lower bound of a one-sided 90% confidence interval


@dataclass(frozen=True)
class BlobDetections:
    """N difference-of-Gaussians blobs of the nuclei's size and colour, in an image's annotated area."""

    points_xy: np.ndarray  # (N, 2)
    strengths: np.ndarray  # (N,)
    click_distances: np.ndarray  # (N,) to the nearest click, in nuclear radii
    features: np.ndarray  # (N, F) colour and texture at several scales
    click_strengths: np.ndarray  # (clicks,) the blob response at each click

    @classmethod
    def from_image(
        cls, image: np.ndarray, clicks_xy: np.ndarray, annotated_mask: np.ndarray, radius_px: float, colour: np.ndarray
    ) -> Self:
        """Detect blobs in an (H, W, 3) uint8 image with dark nuclei.

        Args:
            colour: The (3,) direction in optical density in which the nuclei differ from their surroundings.
        """
        scale = min(_WORKING_RADIUS_PX / radius_px, 1)
        densities = compute_optical_density(resize_image(image, scale))
        stain = densities @ colour.astype(np.float32)
        response = _blur(stain, 0.5) - _blur(stain, 1.3)
        local_max = cv2.dilate(response, np.ones((5, 5), np.uint8))
        click_strengths = sample_nearest_pixels(local_max, scale_points_xy(clicks_xy, scale))

        peaks_yx = np.argwhere((response == local_max) & (response > 0))
        peaks_xy = scale_points_xy(peaks_yx[:, ::-1], 1 / scale)
        is_annotated = sample_nearest_pixels(annotated_mask, peaks_xy) > 0
        peaks_xy = peaks_xy[is_annotated]
        peak_indices = tuple(peaks_yx[is_annotated].T)
        distances_px, _ = scipy.spatial.KDTree(clicks_xy).query(peaks_xy)
        channels = np.dstack([densities, np.abs(stain - _blur(stain, 0.5))])
        features = np.hstack([_blur(channels, sd_radii)[peak_indices] for sd_radii in _FEATURE_SCALES])
        return cls(peaks_xy, response[peak_indices], distances_px / radius_px, features, click_strengths)

    def select_clicked(self, min_strength: float) -> np.ndarray:
        """Return an (N,) mask of the blobs that are at least this strong, and have a click."""
        return (self.strengths >= min_strength) & (self.click_distances <= _CLICKED_DISTANCE)

    def select_unclicked(self, min_strength: float) -> np.ndarray:
        """Return an (N,) mask of the blobs that are at least this strong, and have no click."""
        return (self.strengths >= min_strength) & (self.click_distances > _CLICKED_DISTANCE)

    def select_far_from_clicks(self, min_strength: float) -> np.ndarray:
        """Return an (N,) mask of the blobs that are at least this strong, and lie far from every click."""
        return (self.strengths >= min_strength) & (self.click_distances > _MIN_UNCLICKED_DISTANCE)


def _blur(values: np.ndarray, sd_radii: float) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), sd_radii * _WORKING_RADIUS_PX)


def are_different_kinds(features_by_image: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Return whether unclicked blobs differ from clicked ones in the same way in every image.

    A linear discriminant is fitted to the differences within images, and scored on each image that it left out. If
    only a part of each image was clicked, the differences are inconsistent and it scores at chance level.

    Args:
        features_by_image: The (N, F) features of each image's clicked blobs, and the (M, F) of its unclicked ones.
    """
    pairs = [pair for pair in features_by_image if min(map(len, pair)) >= _MIN_COMPARED_BLOBS]
    if len(pairs) < _MIN_COMPARED_IMAGES:
        return False
    differences = np.array([clicked.mean(0) - unclicked.mean(0) for clicked, unclicked in pairs])
    covariance = np.cov(np.concatenate([group - group.mean(0) for pair in pairs for group in pair]).T)
    regularised = covariance + np.diag(0.01 * covariance.diagonal() + 1e-9)
    directions = np.linalg.solve(regularised, (differences.sum(0) - differences).T).T
    aucs = [
        np.searchsorted(np.sort(unclicked @ direction), clicked @ direction).mean() / len(unclicked)
        for (clicked, unclicked), direction in zip(pairs, directions, strict=True)
    ]
    margin = scipy.special.stdtrit(len(aucs) - 1, 0.9) * np.std(aucs, ddof=1) / np.sqrt(len(aucs))
    return bool(np.mean(aucs) - margin > _MIN_SEPARATION_AUC)


def build_exclusion_mask(
    unclicked_xy: np.ndarray, points_xy: np.ndarray, shape_hw: tuple[int, ...], radius_px: float, is_sparse: bool
) -> np.ndarray:
    """Return a boolean mask of the tissue around unclicked blobs and away from clicks.

    It spans an image of `shape_hw` with about one cell per nuclear radius.

    Args:
        is_sparse: Whether the clicked nuclei's neighbours are unclicked too, so that all else is excluded.
    """
    size_xy = np.array(shape_hw[1::-1])
    grid_size_xy = np.ceil(size_xy / radius_px).astype(int)
    rows, columns = np.indices(grid_size_xy[::-1])
    cell_centres_xy = (np.dstack([columns, rows]) + 0.5) * size_xy / grid_size_xy - 0.5

    def select_cells_near(centres_xy: np.ndarray, distance_radii: float) -> np.ndarray:
        tree = scipy.spatial.KDTree(centres_xy)
        distances_px, _ = tree.query(cell_centres_xy, distance_upper_bound=distance_radii * radius_px)
        return np.asarray(np.isfinite(distances_px))

    if is_sparse:
        return ~select_cells_near(points_xy, _CLICKED_DISTANCE)
    is_near_blob = select_cells_near(unclicked_xy, _EXCLUSION_DISTANCE)
    return np.asarray(is_near_blob & ~select_cells_near(points_xy, _CLICK_PROTECTION_DISTANCE))


def resize_mask(mask: np.ndarray, shape_hw: tuple[int, ...]) -> np.ndarray:
    """Resize a boolean mask by nearest-neighbour interpolation."""
    return cv2.resize(mask.astype(np.uint8), shape_hw[1::-1], interpolation=cv2.INTER_NEAREST_EXACT).astype(bool)
