"""Rendering a scan's slices in radiological convention: right or anterior on the left, anterior or superior up."""

from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from dotseg.core.volumes.grid import Grid
from dotseg.core.volumes.plan import is_likely_ct
from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.postprocess.volumes.overlays import SOFT_TISSUE_HU

_CT_WINDOWS_HU = {
    "Soft tissue": SOFT_TISSUE_HU,
    "Liver": (-20, 160),
    "Lung": (-1350, 150),
    "Bone": (-500, 1300),
    "Brain": (0, 80),
}
_MRI_WINDOW_PERCENTILES = {"Normal": (0.5, 99.5), "High contrast": (5, 95), "Full range": (0, 100)}
_RAS_DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


class ScanSlices:
    """One decoded scan. Slice indices are those of its grid file.

    Attributes:
        grid: The grid at the time of opening. Use its layout, and not its labels.
        sequences: The (X, Y, Z) intensities, in the grid's axis order.
    """

    def __init__(self, case: Case) -> None:
        self.grid: Grid = case.read_grid()
        self._scan = open_scan(case.scan)
        self._ras_geometry = self.grid.geometry.get_ras_geometry()
        self._normal_axis = self.grid.geometry.get_ras_axis(self.grid.slice_axis)
        self._plane_axes = [axis for axis in range(3) if axis != self._normal_axis]
        self.sequences = [self.grid.geometry.from_ras(voxels) for voxels in case.read_sequences()]
        self._windows = self._build_windows()

    def describe_layout(self) -> dict[str, Any]:
        """Return the window presets, the geometry and the slice index of each section.

        `sides` labels the left and top edges, and `directions` names where lower and higher slice indices lie.
        Both are None if the scan states no orientation. `image_numbers` has DICOM's number for each slice, if any.
        """
        has_orientation = self._scan.geometry.has_orientation
        return {
            "windows": self._windows,
            "pixel_mm": self._ras_geometry.spacing_mm[self._plane_axes].tolist(),
            "sides": ["RAS"[axis] for axis in self._plane_axes] if has_orientation else None,
            "directions": self._get_directions() if has_orientation else None,
            "image_numbers": self._get_image_numbers(),
            "slice_count": self._ras_geometry.shape[self._normal_axis],
            "sections": [section.index for section in self.grid.sections],
        }

    def render_slice(self, slice_index: int, sequence_index: int, low: float, high: float) -> np.ndarray:
        """Return an (H, W) uint8 image in which the intensities `low` and `high` are black and white."""
        values = extract_slice(self.sequences[sequence_index], self.grid, slice_index)
        grey = (values - low) * (255 / (high - low or 1))
        return np.asarray(grey.clip(0, 255).round(), np.uint8)

    def _get_directions(self) -> tuple[str, ...]:
        directions = _RAS_DIRECTIONS[self._normal_axis]
        is_ascending = self.grid.geometry.affine[self._normal_axis, self.grid.slice_axis] > 0
        return directions if is_ascending else directions[::-1]

    def _get_image_numbers(self) -> list[int] | None:
        if not self._scan.image_numbers or self._scan.geometry.get_ras_axis(2) != self._normal_axis:
            return None
        slice_indices = np.arange(self.grid.geometry.shape[self.grid.slice_axis])
        first_voxels = np.outer(slice_indices, np.arange(3) == self.grid.slice_axis)
        scan_voxels = _convert_voxels(first_voxels, self.grid.geometry.affine, self._scan.geometry.affine)
        return [self._scan.image_numbers[index] for index in scan_voxels[:, 2]]

    def _build_windows(self) -> list[dict[str, Any]]:
        windows = []
        for sequence_index, voxels in enumerate(self.sequences):
            prefix = f"Sequence {sequence_index + 1}: " if len(self.sequences) > 1 else ""
            is_ct = is_likely_ct(voxels, self._scan.header_modality)
            ranges = _CT_WINDOWS_HU if is_ct else _compute_mri_windows(voxels)
            for name, (low, high) in ranges.items():
                window = {"name": prefix + name, "sequence": sequence_index, "low": float(low), "high": float(high)}
                windows.append(window | {"is_ct": is_ct})
        return windows


def extract_slice(volume: np.ndarray, grid: Grid, slice_index: int) -> np.ndarray:
    """Return one slice of an (X, Y, Z) volume in the grid's axis order, as the (H, W) pixels that the page shows."""
    slab = np.expand_dims(np.moveaxis(volume, grid.slice_axis, 0)[slice_index], grid.slice_axis)
    return grid.geometry.to_ras(slab).squeeze(grid.geometry.get_ras_axis(grid.slice_axis)).T[::-1, ::-1]


def compute_pixels_xy(grid: Grid, voxels: np.ndarray) -> np.ndarray:
    """Return the (N, 2) pixel indices at which (N, 3) voxels appear in their slices."""
    ras_geometry = grid.geometry.get_ras_geometry()
    ras_voxels = _convert_voxels(voxels, grid.geometry.affine, ras_geometry.affine)
    flipped_voxels = np.subtract(ras_geometry.shape, 1) - ras_voxels
    return np.delete(flipped_voxels, grid.geometry.get_ras_axis(grid.slice_axis), axis=1)


def locate_voxel(grid: Grid, slice_index: int, x: int, y: int) -> list[int]:
    """Return the indices of the voxel at a pixel of a slice.

    Raises:
        IndexError: If the pixel is outside the slice.
    """
    axes = np.indices(grid.geometry.shape, sparse=True)
    return [int(extract_slice(np.broadcast_to(axis, grid.geometry.shape), grid, slice_index)[y, x]) for axis in axes]


def _convert_voxels(voxels: np.ndarray, source_affine: np.ndarray, target_affine: np.ndarray) -> np.ndarray:
    return np.asarray(apply_affine(np.linalg.solve(target_affine, source_affine), voxels).round(), int)


def _compute_mri_windows(voxels: np.ndarray) -> dict[str, Any]:
    sample = voxels[::2, ::2, ::2]
    return {name: np.percentile(sample, percentiles) for name, percentiles in _MRI_WINDOW_PERCENTILES.items()}
