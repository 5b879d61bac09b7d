"""An organ's probability map from its hits and misses: a coarse regression, then a steered one at the boundary."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from dotseg.postprocess.volumes.diffusion import diffuse_within_edges
from dotseg.postprocess.volumes.gaussian_process import compute_posterior_mean
from dotseg.postprocess.volumes.steered_regression import regress_along_boundary

# Lengths are in grid cells. All values were chosen on training scans.
_NEIGHBOURHOOD_RADIUS = 1.5  # around the hits; its points set the intensity range
_IMAGE_SMOOTHING = 0.072
_SCORE_SMOOTHING = 0.085
_ESTIMATE_SMOOTHING = 0.12
_BOUNDARY_RANGE = (0.17, 0.85)  # of the first estimate
_DIFFUSION_LENGTH = 0.52
_DIFFUSION_STEP_COUNT = 16
_EDGE_CONTRAST = 0.042  # of the intensity range; diffusion stops at edges above it
_TYPICAL_PRIOR_WEIGHT = 0.65
_RIDGE_PENALTY = 2.0


def regress_organ_fractions(
    sequences: list[np.ndarray],
    points: np.ndarray,
    is_hit: np.ndarray,
    prior: np.ndarray | None,
    cell_voxels: np.ndarray,
) -> np.ndarray:
    """Return (X, Y, Z) float32 values that are near 1 in the organ and near 0 outside it.

    Args:
        sequences: (X, Y, Z) float32 intensities, in any unit.
        points: (N, 3) voxel indices, of which at least one is a hit.
        prior: (X, Y, Z) a model's probabilities.
        cell_voxels: (3,) the size of a grid cell.
    """
    image = _normalise_image(sequences, points, is_hit, cell_voxels)
    fractions = compute_posterior_mean(image, points, is_hit, cell_voxels)
    estimate = ndimage.gaussian_filter(fractions, _ESTIMATE_SMOOTHING * cell_voxels, truncate=3)
    is_boundary = (estimate > _BOUNDARY_RANGE[0]) & (estimate < _BOUNDARY_RANGE[1])
    targets = is_hit[:, None].astype(np.float32)
    if prior is not None:
        is_boundary |= abs(prior - estimate) > 0.5
        targets = np.column_stack([targets, prior[tuple(points.T)]])
    if not is_boundary.any():
        return fractions
    means, residuals = regress_along_boundary(image, estimate, points, targets, np.argwhere(is_boundary), cell_voxels)
    fractions[is_boundary] = means[:, 0]
    fractions = _smooth_within_edges(fractions, image, cell_voxels)
    if prior is not None:
        recovered = prior.copy()
        recovered[is_boundary] = means[:, 1]
        fractions += _fit_prior_weight(residuals) * (prior - _smooth_within_edges(recovered, image, cell_voxels))
    return fractions


def _fit_prior_weight(residuals: np.ndarray) -> float:
    """Return the weight, from 0 to 1, that minimises the leave-one-out error at the points.

    The prior adds only what the same regression fails to recover of it from its values at the points. That helps as
    far as the (N, 2) leave-one-out residuals of the labels and of the prior agree. With a few dozen hits, the
    least-squares weight would vary much by chance, so it is shrunk towards a typical value (ridge regression).
    """
    of_labels, of_prior = residuals.T
    weight = (of_labels @ of_prior + _RIDGE_PENALTY * _TYPICAL_PRIOR_WEIGHT) / (of_prior @ of_prior + _RIDGE_PENALTY)
    return float(np.clip(weight, 0, 1))


def _normalise_image(
    sequences: list[np.ndarray], points: np.ndarray, is_hit: np.ndarray, cell_voxels: np.ndarray
) -> np.ndarray:
    """Smooth the sequence that best separates hits from nearby misses, and map the range there to [0, 1]."""
    distances, _ = KDTree(points[is_hit] / cell_voxels).query(points / cell_voxels)
    is_near = distances < _NEIGHBOURHOOD_RADIUS

    def measure_contrast(sequence: np.ndarray) -> float:
        values = sequence[tuple(points.T)].astype(float)
        return float(abs(values[is_hit].mean() - values[is_near].mean()) / (values[is_near].std() or 1))

    image = ndimage.gaussian_filter(max(sequences, key=measure_contrast), _IMAGE_SMOOTHING * cell_voxels, truncate=3)
    values = image[tuple(points.T)]
    percentiles = np.concatenate([np.percentile(values[subset], [2, 98]) for subset in (is_near, is_hit)])
    low, high = float(percentiles.min()), float(percentiles.max())
    return ((image - low) / (high - low or 1)).clip(0, 1)


def _smooth_within_edges(values: np.ndarray, image: np.ndarray, cell_voxels: np.ndarray) -> np.ndarray:
    """Diffuse `values` between neighbouring voxels of similar intensity, and then blur them slightly."""
    values = values.clip(-0.1, 1.1)
    diffuse_within_edges(values, image, _DIFFUSION_LENGTH * cell_voxels, _EDGE_CONTRAST, _DIFFUSION_STEP_COUNT)
    return ndimage.gaussian_filter(values, _SCORE_SMOOTHING * cell_voxels, truncate=3)
