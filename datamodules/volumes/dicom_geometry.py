"""The geometry of a stack of parallel DICOM frames."""

from collections.abc import Iterable, Sequence

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.volumes.geometry import Geometry, make_missing_spacing_error
from dotseg.datamodules.volumes.dicom_headers import Frame

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MAX_DRIFT_FRACTION = 0.1  # of the slice step
_POSITION_ROUNDING_MM = 0.1  # some scanners and anonymisers store one decimal


def compute_normal(frame: Frame) -> np.ndarray:
    """Return the (3,) normal of a frame's plane in LPS. It has unit length if the direction cosines are valid."""
    return np.cross(frame.orientation[:3], frame.orientation[3:])


def compute_offsets_mm(frames: Sequence[Frame]) -> np.ndarray:
    """Return the (N,) positions of parallel frames along the first frame's normal."""
    return np.array([frame.position for frame in frames]) @ compute_normal(frames[0])


def is_positioned(frame: Frame) -> bool:
    """Return whether a frame has a finite position and orientation."""
    lengths = len(frame.position), len(frame.orientation)
    return lengths == (3, 6) and bool(np.isfinite([*frame.position, *frame.orientation]).all())


def sort_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Sort parallel frames along their normal. Frames at one position keep their order."""
    frames = list(frames)
    return [frames[index] for index in compute_offsets_mm(frames).argsort(kind="stable")]


def fit_even_spacing(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the (3,) origin and step in LPS millimetres of two or more sorted frames, or None if they are uneven."""
    positions_mm = np.array([frame.position for frame in frames])
    step_mm = (positions_mm[-1] - positions_mm[0]) / (len(frames) - 1)
    step_length_mm = np.linalg.norm(step_mm)
    drift_mm = positions_mm - np.linspace(positions_mm[0], positions_mm[-1], len(frames))
    if np.linalg.norm(drift_mm, axis=1).max() < _MAX_DRIFT_FRACTION * step_length_mm:
        return positions_mm[0], step_mm
    # Rounding leaves a bounded drift. A missing or repeated slice also changes one gap by a whole step.
    gap_errors_mm = np.abs(_compute_gaps_mm(frames) - step_length_mm)
    if np.abs(drift_mm).max() <= _POSITION_ROUNDING_MM + 1e-6 and gap_errors_mm.max() < 0.45 * step_length_mm:
        fitted_step_mm, displacement_mm = np.polyfit(np.arange(len(frames)), positions_mm - positions_mm[0], 1)
        return positions_mm[0] + displacement_mm, fitted_step_mm
    return None


def compute_stack_geometry(frames: Sequence[Frame], source: object) -> Geometry:
    """Return the geometry of sorted frames, with the axes (columns, rows, frames).

    The affine follows the frames' positions, so a tilted gantry gives a sheared one.

    Args:
        source: The name of the scan in error messages.

    Raises:
        DotsegError: If the frames do not form a regular grid, or a header has no valid geometry.
    """
    if len(frames) < 2 or not all(map(is_positioned, frames)):
        raise DotsegError(f"{source}: its frames have no ImagePositionPatient; convert this kind of DICOM to NIfTI")
    if not all(len(frame.pixel_spacing_mm) == 2 and min(frame.pixel_spacing_mm) > 0 for frame in frames):
        raise make_missing_spacing_error(source)
    cosines = np.reshape(frames[0].orientation, (2, 3))
    if not np.allclose(cosines @ cosines.T, np.eye(2), atol=0.02):
        raise DotsegError(
            f"{source}: its ImageOrientationPatient {list(frames[0].orientation)} is not two orthogonal unit vectors; "
            "export the series again"
        )
    pixel_steps_mm = np.array([_compute_pixel_steps_mm(frame) for frame in frames])
    if not np.allclose(pixel_steps_mm, pixel_steps_mm[0], atol=1e-3):
        raise DotsegError(f"{source}: its slices differ in size, pixel spacing or orientation")
    spacing = fit_even_spacing(frames)
    if spacing is None:
        gaps_mm = _compute_gaps_mm(frames)
        raise DotsegError(
            f"{source}: its slices are unevenly spaced, from {gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm apart; "
            "some may be missing or repeated"
        )
    origin_mm, step_mm = spacing
    affine = np.eye(4)
    affine[:3] = np.column_stack([*pixel_steps_mm[0], step_mm, origin_mm])
    row_count, column_count = frames[0].size
    return Geometry((column_count, row_count, len(frames)), LPS_TO_RAS @ affine)


def _compute_gaps_mm(frames: Sequence[Frame]) -> np.ndarray:
    return np.linalg.norm(np.diff([frame.position for frame in frames], axis=0), axis=1)


def _compute_pixel_steps_mm(frame: Frame) -> np.ndarray:
    """Return the (2, 3) displacements to the next column and the next row, orthogonalised as ITK does."""
    normal = compute_normal(frame)
    normal /= np.linalg.norm(normal)
    along_row = np.cross(frame.orientation[3:], normal)
    along_row /= np.linalg.norm(along_row)
    along_column = np.cross(normal, along_row)
    row_spacing_mm, column_spacing_mm = frame.pixel_spacing_mm
    return np.array([along_row * column_spacing_mm, along_column * row_spacing_mm])
