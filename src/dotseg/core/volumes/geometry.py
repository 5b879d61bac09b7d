"""The voxel grid of a scan in patient space."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes

from dotseg.core.errors import DotsegError

Box = tuple[slice, ...]
_RAS = orientations.axcodes2ornt("RAS")
_ALIGNMENT_TOLERANCE_VOXELS = 0.25
_THICK_AXIS_MIN_RATIO = 1.2


def make_missing_spacing_error(source: object) -> DotsegError:
    """Return the error for a scan whose header has no voxel spacing."""
    return DotsegError(f"{source}: does not state its voxel size, so it has no volume; save it again with its spacing")


@dataclass(frozen=True, eq=False)
class Geometry:
    """The shape of a volume and the positions of its voxels.

    All processing uses RAS order: the axes are permuted and flipped to run closest to right, anterior and superior.
    The axis order of a file therefore cannot change its result.

    Attributes:
        shape: The voxel count along each of the three axes, in storage order.
        affine: (4, 4), from voxel indices in storage order to RAS millimetres.
        has_orientation: False if the header gives only a spacing. The directions in `affine` are then a library's
            default, and anatomical sides must not be shown.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    has_orientation: bool = True

    @property
    def spacing_mm(self) -> np.ndarray:
        """(3,) voxel size, in storage order."""
        return voxel_sizes(self.affine)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel, which is also right for a sheared affine."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.affine)

    def get_ras_axis(self, axis: int) -> int:
        """Return the RAS axis (0 to 2) that corresponds to the storage axis `axis`."""
        return int(self._orientation[axis, 0])

    def get_ras_geometry(self) -> "Geometry":
        """Return the geometry of the same voxels in RAS order."""
        shape = tuple(self.shape[axis] for axis in self._orientation[:, 0].argsort())
        affine = self.affine @ orientations.inv_ornt_aff(self._orientation, self.shape)
        return replace(self, shape=shape, affine=affine)

    def to_ras(self, array: np.ndarray) -> np.ndarray:
        """Return a view in RAS order of an array in storage order."""
        return orientations.apply_orientation(array, self._orientation)

    def from_ras(self, array: np.ndarray) -> np.ndarray:
        """Return a view in storage order of an array in RAS order."""
        return orientations.apply_orientation(array, orientations.ornt_transform(_RAS, self._orientation))

    def describe_mismatch(self, other: "Geometry") -> str | None:
        """Return why the two geometries do not have the same voxels, or None if they do in some axis order."""
        first = self.get_ras_geometry()
        second = other.get_ras_geometry()
        if first.shape != second.shape:
            return f"its shape is {self.shape}, not {other.shape}"
        corners = np.array(list(product(*((0, size - 1) for size in first.shape))))
        offsets_mm = apply_affine(first.affine, corners) - apply_affine(second.affine, corners)
        distance_mm = np.linalg.norm(offsets_mm, axis=1).max()
        if distance_mm > _ALIGNMENT_TOLERANCE_VOXELS * first.spacing_mm.min():
            return f"its voxels lie up to {distance_mm:.2f} mm away"
        return None

    def crop_to_box(self, box: Box) -> "Geometry":
        """Return the geometry of the voxels in `box`, which may extend beyond the volume."""
        shift = from_matvec(np.eye(3), [span.start for span in box])
        return replace(self, shape=tuple(span.stop - span.start for span in box), affine=self.affine @ shift)

    def find_aligned_box(self, reference: "Geometry") -> Box | None:
        """Return the RAS-order indices of these voxels on the lattice of `reference`, or None if they are off it.

        The box may extend beyond `reference`, so a start may be negative.
        """
        ras_geometry = self.get_ras_geometry()
        reference = reference.get_ras_geometry()
        starts = apply_affine(np.linalg.inv(reference.affine), ras_geometry.affine[:3, 3]).round().astype(int)
        stops = starts + ras_geometry.shape
        box = tuple(map(slice, starts.tolist(), stops.tolist()))
        return None if ras_geometry.describe_mismatch(reference.crop_to_box(box)) else box

    def find_box_in(self, reference: "Geometry") -> Box | None:
        """Return the RAS-order indices of these voxels in `reference`, or None if they are not a box within it."""
        box = self.find_aligned_box(reference)
        if box is None:
            return None
        sizes = reference.get_ras_geometry().shape
        is_inside = all(span.start >= 0 and span.stop <= size for span, size in zip(box, sizes, strict=True))
        return box if is_inside else None

    def infer_slice_axis(self) -> int:
        """Return the storage axis of acquisition: the one with clearly the largest spacing, or else the axial one."""
        median_mm, max_mm = np.sort(self.spacing_mm)[1:]
        if max_mm > _THICK_AXIS_MIN_RATIO * median_mm:
            return int(self.spacing_mm.argmax())
        return int(self._orientation[:, 0].argmax())
