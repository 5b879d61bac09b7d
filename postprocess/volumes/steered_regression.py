"""Gaussian-process regression near an organ's boundary, with a kernel that follows the boundary.

The volume is cut into overlapping blocks, each with a small exact regression. A block's kernel is stretched along the
surfaces of a first estimate and of the image, so that a point informs voxels far along a boundary and few across it.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from dotseg.postprocess.volumes.gaussian_process import convolve_gaussian

# Spatial lengths are in grid cells, and intensity is scaled to [0, 1]. All were chosen on training scans.
_BLOCK_SIZE = 2.2
_BLOCK_OVERLAP = 0.3  # as a fraction of the size
_POINT_RADIUS = 3.3  # around a block's centre
_ORIENTATION_LENGTH = 1.5
_DEPTH_SMOOTHING = 0.3
_MIN_EIGENVALUE = 0.003  # of the structure tensor, which bounds the anisotropy
_ANISOTROPY = 0.55  # the exponent that turns the structure tensor's eigenvalues into scale factors
_NOISE_VARIANCE = 0.35
_DETAIL_LENGTH = 0.3
# Each term's variance, and its lengths in space, intensity, intensity detail and the first estimate.
_KERNEL_TERMS = np.array(
    [
        [1.0, 1.5, 0.14, 0.3, np.inf],
        [0.3, 1.4, np.inf, np.inf, 0.15],
        [0.3, 0.45, np.inf, np.inf, np.inf],
    ],
    np.float32,
)


class Regression(NamedTuple):
    """The results for T sets of targets."""

    means: np.ndarray  # (M, T) at the queried voxels
    residuals: np.ndarray  # (N, T) of predicting each point from the others; 0 for a point far from those voxels


def regress_along_boundary(
    image: np.ndarray,
    estimate: np.ndarray,
    points: np.ndarray,
    targets: np.ndarray,
    voxels: np.ndarray,
    cell_voxels: np.ndarray,
) -> Regression:
    """Regress `targets` on position and appearance, with a prior mean of zero.

    Args:
        image: (X, Y, Z) intensities in [0, 1].
        estimate: (X, Y, Z) a first estimate of the organ, in [0, 1].
        points: (N, 3) voxel indices.
        targets: (N, T) values at `points`.
        voxels: (M, 3) the indices at which to predict.
        cell_voxels: (3,) the unit of the spatial lengths, in voxels.
    """
    depth = ndimage.gaussian_filter(estimate.clip(0.2, 0.8), _DEPTH_SMOOTHING * cell_voxels, truncate=3)
    detail = image - ndimage.gaussian_filter(image, _DETAIL_LENGTH * cell_voxels, truncate=3)
    appearance = np.stack([image, detail, depth], -1)  # (X, Y, Z, 3)
    point_features, voxel_features = (
        np.hstack([indices / cell_voxels, appearance[tuple(indices.T)]], dtype=np.float32)
        for indices in (points, voxels)
    )
    positions = voxel_features[:, :3]
    metrics = _compute_metrics(positions, [_compute_gradients(part, voxels, cell_voxels) for part in (depth, image)])
    point_tree = KDTree(point_features[:, :3])
    means = np.zeros((len(voxels), targets.shape[1]), np.float32)
    residuals = np.zeros_like(targets)
    for block, members in _split_into_blocks(positions, np.arange(len(positions))):
        centre = _BLOCK_SIZE * np.array(block, np.float32)
        nearby = np.array(point_tree.query_ball_point(centre, _POINT_RADIUS), int)
        features = np.vstack([point_features[nearby], voxel_features[members]])
        offsets = features[:, :3] - centre
        point_weights, voxel_weights = np.split(_compute_block_weights(offsets), [len(nearby)])
        features[:, :3] = offsets @ metrics[block]
        kernel = _evaluate_kernel(features, features[: len(nearby)])
        precision = np.linalg.inv(kernel[: len(nearby)] + np.diag(np.full(len(nearby), _NOISE_VARIANCE, np.float32)))
        coefficients = precision @ targets[nearby]
        means[members] += voxel_weights[:, None] * (kernel[len(nearby) :] @ coefficients)
        residuals[nearby] += (point_weights / precision.diagonal())[:, None] * coefficients
    return Regression(means, residuals)


def _compute_gradients(values: np.ndarray, voxels: np.ndarray, cell_voxels: np.ndarray) -> np.ndarray:
    """Return the (M, 3) central differences at `voxels`, per grid cell."""
    steps = np.eye(3, dtype=int)
    after, before = (np.clip(voxels[:, None] + sign * steps, 0, np.array(values.shape) - 1).T for sign in (1, -1))
    return ((values[tuple(after)] - values[tuple(before)]).T * cell_voxels).astype(np.float32)


def _split_into_blocks(
    positions: np.ndarray, members: np.ndarray, block: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield the (3,) index of each occupied block, and its subset of `members`, which index (M, 3) `positions`."""
    if len(block) == 3:
        yield block, members
        return
    coordinates = positions[members, len(block)] / _BLOCK_SIZE
    for index in range(int(coordinates.min()), int(coordinates.max()) + 2):
        subset = members[abs(coordinates - index) < (1 + _BLOCK_OVERLAP) / 2]
        if len(subset):
            yield from _split_into_blocks(positions, subset, (*block, index))


def _compute_block_weights(offsets: np.ndarray) -> np.ndarray:
    """Return the (N,) weights of a block at (N, 3) offsets from its centre. They fade linearly across the overlap."""
    return (0.5 + (0.5 - abs(offsets) / _BLOCK_SIZE) / _BLOCK_OVERLAP).clip(0, 1).prod(1)


def _compute_metrics(positions: np.ndarray, gradients: list[np.ndarray]) -> np.ndarray:
    """Return each block's volume-preserving map, (x, y, z, 3, 3), which lengthens distances across nearby surfaces.

    Args:
        gradients: Those of each of several images, (M, 3), at (M, 3) `positions`.
    """
    node_size = _BLOCK_SIZE / 2
    nodes = (positions / node_size).round().astype(int)
    shape = nodes.max(0) + 3
    flat_nodes = np.ravel_multi_index(tuple(nodes.T), shape)
    tensors = _MIN_EIGENVALUE * np.eye(3)
    for vectors in gradients:
        sums = [np.bincount(flat_nodes, a * b, shape.prod()) for a, b in product(vectors.T, repeat=2)]
        moments = convolve_gaussian(np.stack(sums, 1).reshape(*shape, 3, 3), [_ORIENTATION_LENGTH / node_size] * 3)
        moments = moments[..., ::2, ::2, ::2]  # (3, 3, x, y, z)
        tensors = tensors + np.moveaxis(moments / moments.trace().clip(1e-12), (0, 1), (3, 4))
    eigenvalues, directions = np.linalg.eigh(tensors)
    scales = (eigenvalues / np.cbrt(eigenvalues.prod(-1, keepdims=True))) ** _ANISOTROPY
    return (directions * scales[..., None, :]).astype(np.float32)


def _evaluate_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (A, B) covariances of (A, 6) and (B, 6) features."""
    covariances = np.zeros((len(first), len(second)), np.float32)
    for variance, *lengths in _KERNEL_TERMS:
        scales = np.repeat(lengths, [3, 1, 1, 1])
        rows, columns = first / scales, second / scales
        # One matrix product gives log(variance) - |row - column|^2 / 2.
        rows = np.column_stack([rows, np.log(variance) - (rows**2).sum(1) / 2, np.ones_like(rows[:, 0])])
        columns = np.column_stack([columns, np.ones_like(columns[:, 0]), -(columns**2).sum(1) / 2])
        exponents = rows @ columns.T
        covariances += np.exp(np.maximum(exponents, -30, out=exponents), out=exponents)  # avoids slow subnormals
    return covariances
