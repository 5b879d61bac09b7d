"""Staggered point grids on a scan's slices (Silvestri and Antiga, section 2)."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from dotseg.core.volumes.geometry import Geometry

UNLABELLED = -1
MISS = 0


class Correction(NamedTuple):
    """A voxel that the user labelled to correct a mask: its indices in storage order, and `MISS` or a class number."""

    x: int
    y: int
    z: int
    label: int


@dataclass(frozen=True, eq=False)
class Section:
    """One slice of a grid.

    Attributes:
        index: The slice's index along the grid's slice axis.
        offset: The (u, v) voxel indices of its first point.
        values: (N,) `UNLABELLED`, `MISS` or a class number for each point, row by row.
        suggested: Whether its labels began as a model's suggestions.
        outline_shown: Whether a filled outline was in view while it was labelled.
    """

    index: int
    offset: tuple[int, int]
    values: np.ndarray
    suggested: bool = False
    outline_shown: bool = False


@dataclass(frozen=True, eq=False)
class Grid:
    """A point grid on every `slice_step`-th slice of a scan, in the scan's storage order.

    Within a slice, u and v are the two axes other than `slice_axis`, in order. Rows run along u.

    Attributes:
        stride_uv: The distance between points in a row, and between rows, in voxels.
        classes: The class numbers that a point may have.
        sections: Empty for a scan that has corrections of a predicted mask, and no grid.
        names: The names of the classes that have one.
        corrections: In the order of their clicks. They are no random sample, so no estimate or score may count them.
    """

    geometry: Geometry
    slice_axis: int
    stride_uv: tuple[int, int]
    slice_step: int
    classes: tuple[int, ...]
    sections: tuple[Section, ...] = ()
    names: dict[int, str] = field(default_factory=dict)
    corrections: tuple[Correction, ...] = ()

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The voxel count of a slice along u and v."""
        u, v = (size for axis, size in enumerate(self.geometry.shape) if axis != self.slice_axis)
        return u, v

    @property
    def point_ml(self) -> float:
        """The volume that one point represents."""
        return self.geometry.voxel_ml * self.stride_uv[0] * self.stride_uv[1] * self.slice_step

    @property
    def spacing_mm(self) -> list[float]:
        """The distance between points in a row, between rows, and between sections."""
        voxel_mm = self.geometry.spacing_mm.tolist()
        slice_mm = voxel_mm.pop(self.slice_axis)
        return [voxel_mm[0] * self.stride_uv[0], voxel_mm[1] * self.stride_uv[1], slice_mm * self.slice_step]

    @property
    def cell_voxels(self) -> np.ndarray:
        """(3,) size of the cell that one point represents: a cube, unless the sections are further apart."""
        spacing_mm = self.geometry.spacing_mm
        point_mm3 = 1000 * self.point_ml
        height_mm = max(np.cbrt(point_mm3), self.slice_step * spacing_mm[self.slice_axis])
        cell_mm = np.full(3, np.sqrt(point_mm3 / height_mm))
        cell_mm[self.slice_axis] = height_mm
        return cell_mm / spacing_mm

    def compute_points_uv(self, offset: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) u and v indices of a section's points. Every second row is shifted by half a stride."""
        width, height = self.plane_shape
        stride_u, stride_v = self.stride_uv
        v = np.arange(offset[1], height, stride_v)[:, None]
        row_shifts = np.arange(len(v))[:, None] % 2 * (stride_u // 2)
        u = (offset[0] + row_shifts) % stride_u + np.arange(0, width, stride_u)
        is_inside = u < width
        return u[is_inside], np.broadcast_to(v, u.shape)[is_inside]

    def compute_point_indices(self) -> np.ndarray:
        """Return the (N, 3) voxel indices of all points, section by section."""
        indices = [np.empty((0, 3), int)]
        for section in self.sections:
            points_uv = np.column_stack(self.compute_points_uv(section.offset))
            indices.append(np.insert(points_uv, self.slice_axis, section.index, axis=1))
        return np.concatenate(indices)

    def concatenate_values(self) -> np.ndarray:
        """Return the (N,) values of all points, in the order of `compute_point_indices`."""
        return np.concatenate([np.empty(0, np.int32), *(section.values for section in self.sections)])

    def count_points(self, value: int) -> int:
        """Return the number of points that have `value`."""
        return sum(int(np.count_nonzero(section.values == value)) for section in self.sections)

    @property
    def suggested(self) -> bool:
        """Whether any section began as a model's suggestions, so that the grid cannot validate that model."""
        return any(section.suggested for section in self.sections)

    @property
    def outline_shown(self) -> bool:
        """Whether any section was labelled with a filled outline in view."""
        return any(section.outline_shown for section in self.sections)

    @property
    def is_blank(self) -> bool:
        """Whether it has neither a labelled point nor a correction."""
        return not (self.labelled_point_count or self.corrections)

    @property
    def is_complete(self) -> bool:
        """Whether it has sections and all of their points are labelled, as the Cavalieri estimate requires."""
        return bool(self.sections) and not self.count_points(UNLABELLED)

    @property
    def hit_count(self) -> int:
        """The number of points in any class."""
        return sum(self.count_points(label) for label in self.classes)

    @property
    def labelled_point_count(self) -> int:
        """The number of hits and misses."""
        return self.hit_count + self.count_points(MISS)

    def fill_from_labels(self, labels: np.ndarray, classes: tuple[int, ...]) -> Self:
        """Return the grid with each point's value taken from `labels`, which are in the geometry's storage order."""
        slices = np.moveaxis(labels, self.slice_axis, 0)
        sections = (
            replace(section, values=slices[section.index][self.compute_points_uv(section.offset)].astype(np.int32))
            for section in self.sections
        )
        return replace(self, classes=classes, sections=tuple(sections))


def generate_grid(
    geometry: Geometry, slice_axis: int, stride_uv: tuple[int, int], slice_step: int, rng: np.random.Generator
) -> Grid:
    """Generate an unlabelled grid. Its first slice and its offsets are uniform, so all voxels are equally likely."""
    grid = Grid(geometry, slice_axis, stride_uv, slice_step, classes=(1,))
    sections = []
    for index in range(int(rng.integers(slice_step)), geometry.shape[slice_axis], slice_step):
        offset = int(rng.integers(stride_uv[0])), int(rng.integers(stride_uv[1]))
        point_count = len(grid.compute_points_uv(offset)[0])
        sections.append(Section(index, offset, np.full(point_count, UNLABELLED, np.int32)))
    return replace(grid, sections=tuple(sections))
