"""Gaussian-process regression from labelled voxels to all voxels, over position and intensity.

The kernel is evaluated on a coarse lattice and interpolated linearly (structured kernel interpolation), so
time and memory are linear in the number of points.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

# Spatial lengths are in grid cells, and intensity is scaled to [0, 1]. All were chosen on training scans.
_BILATERAL_LENGTH = 1.4
_INTENSITY_LENGTH = 0.125
_SPATIAL_LENGTHS = (0.45, 1.1)  # two further terms, which ignore intensity
_SPATIAL_WEIGHT = 0.3
_NOISE_VARIANCE = 0.6
_NODES_PER_CELL = 2
_INTENSITY_NODE_COUNT = 12
_SOLVER_TOLERANCE = 1e-2


def compute_posterior_mean(
    image: np.ndarray, points: np.ndarray, targets: np.ndarray, cell_voxels: np.ndarray
) -> np.ndarray:
    """Regress `targets` on position and intensity, with a prior mean of zero.

    Args:
        image: (X, Y, Z) intensities in [0, 1].
        points: (N, 3) voxel indices.
        targets: (N,) values at `points`.
        cell_voxels: (3,) the unit of the kernel's spatial lengths, in voxels.

    Returns:
        (X, Y, Z) float32.
    """
    nodes_per_voxel = np.minimum(_NODES_PER_CELL / cell_voxels, 1)
    node_counts = ((np.array(image.shape) - 1) * nodes_per_voxel).astype(int) + 2
    lattice_shape = (_INTENSITY_NODE_COUNT, *node_counts)
    levels = image * np.float32(_INTENSITY_NODE_COUNT - 1)
    coordinates = np.column_stack([levels[tuple(points.T)], points * nodes_per_voxel])  # (N, 4), in nodes
    interpolation = _build_interpolation_matrix(coordinates, lattice_shape)  # (N, nodes)

    def spread_to_lattice(weights: np.ndarray) -> np.ndarray:
        lattice = (interpolation.T @ weights.astype(np.float32)).reshape(lattice_shape)
        return _apply_kernel(lattice, nodes_per_voxel * cell_voxels)

    def multiply_by_covariance(weights: np.ndarray) -> np.ndarray:
        return interpolation @ spread_to_lattice(weights).ravel() + _NOISE_VARIANCE * weights

    covariance = LinearOperator((len(points), len(points)), multiply_by_covariance, dtype=np.float32)
    weights, _ = cg(covariance, targets, rtol=_SOLVER_TOLERANCE)
    return _interpolate_at_voxels(spread_to_lattice(weights), levels, nodes_per_voxel)


def _build_interpolation_matrix(coordinates: np.ndarray, lattice_shape: Sequence[int]) -> sparse.csr_array:
    """Return the (N, nodes) weights of multilinear interpolation at (N, D) coordinates."""
    lower = np.minimum(coordinates.astype(int), np.array(lattice_shape) - 2)
    fractions = (coordinates - lower)[:, None]  # (N, 1, D)
    corners = np.array(list(product((0, 1), repeat=len(lattice_shape))))  # (2^D, D)
    weights = np.where(corners, fractions, 1 - fractions).prod(2)  # (N, 2^D)
    columns = np.ravel_multi_index(tuple(np.moveaxis(lower[:, None] + corners, 2, 0)), lattice_shape)
    row_starts = np.arange(len(coordinates) + 1) * len(corners)
    shape = (len(coordinates), int(np.prod(lattice_shape)))
    return sparse.csr_array((weights.ravel().astype(np.float32), columns.ravel(), row_starts), shape=shape)


def _apply_kernel(lattice: np.ndarray, nodes_per_cell: np.ndarray) -> np.ndarray:
    """Multiply (levels, X, Y, Z) node values by the kernel matrix."""
    intensity_length = _INTENSITY_LENGTH * (_INTENSITY_NODE_COUNT - 1)
    result = convolve_gaussian(lattice, [intensity_length, *(_BILATERAL_LENGTH * nodes_per_cell)])
    spatial_lattice = lattice.sum(0)
    for length in _SPATIAL_LENGTHS:
        result += _SPATIAL_WEIGHT * convolve_gaussian(spatial_lattice, length * nodes_per_cell)
    return result


def convolve_gaussian(values: np.ndarray, lengths: Sequence[float] | np.ndarray) -> np.ndarray:
    """Convolve with a Gaussian of peak 1, whose standard deviation along each axis is `lengths`, in indices.

    Matrix products are several times faster than `scipy.ndimage` for kernels this wide.
    """
    for length in lengths:
        indices = np.arange(len(values), dtype=np.float32)
        distances = np.abs(indices[:, None] - indices) / np.float32(length)
        kernel = np.exp(-0.5 * distances**2) * (distances < 5)  # the cut-off avoids slow subnormal numbers
        values = np.tensordot(values, kernel, (0, 0))  # moves the first axis to the end
    return values


def _interpolate_at_voxels(lattice: np.ndarray, levels: np.ndarray, nodes_per_voxel: np.ndarray) -> np.ndarray:
    """Interpolate (levels, x, y, z) node values at each voxel's position and at its level in (X, Y, Z) `levels`."""
    along_x, along_y, along_z = (
        _build_interpolation_matrix(np.arange(size)[:, None] * scale, [node_count]).toarray()
        for size, scale, node_count in zip(levels.shape, nodes_per_voxel, lattice.shape[1:], strict=True)
    )
    result = np.empty(levels.shape, np.float32)
    for index, weights in enumerate(along_x):
        nodes = np.flatnonzero(weights)
        planes = along_y @ np.tensordot(weights[nodes], lattice[:, nodes], (0, 1)) @ along_z.T  # (levels, Y, Z)
        lower = np.minimum(levels[index].astype(np.intp), _INTENSITY_NODE_COUNT - 2)[None]
        below = np.take_along_axis(planes, lower, 0)
        above = np.take_along_axis(planes, lower + 1, 0)
        result[index] = below + (above - below) * (levels[index] - lower)
    return result
