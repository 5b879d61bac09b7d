"""The scan: one interface to the voxels and geometry of every supported format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.volumes.geometry import Box, Geometry
from dotseg.core.volumes.organs import MAX_LABEL, OrganNames
from dotseg.datamodules.volumes.dicom import DicomSeries
from dotseg.datamodules.volumes.dicom_geometry import compute_stack_geometry
from dotseg.datamodules.volumes.dicom_headers import is_dicom
from dotseg.datamodules.volumes.dicom_pixels import read_frames
from dotseg.datamodules.volumes.dicom_seg import is_dicom_seg, open_dicom_seg
from dotseg.datamodules.volumes.nifti import NIFTI_SUFFIXES, open_nifti, write_nifti_labels
from dotseg.datamodules.volumes.sources import (
    OrganMaskFiles,
    RedactedFile,
    ScanSource,
    SequenceFiles,
    find_single_series,
    redact_source_errors,
)
from dotseg.datamodules.volumes.volume_file import Segment, VolumeFile

MAX_VOXELS = 1_100_000_000  # a little over 1024 cubed
_MAX_EXTENT_MM = 3000  # beyond this, the spacing is in another unit than the header states


@dataclass(frozen=True)
class Scan:
    """A scan or label volume whose header has been validated. Its voxels are decoded on request.

    Attributes:
        source: Where it is stored. Its `str` is safe to show.
        volume_index: Which 3-D volume of `file` this is.
        additional_sequences: The other sequences of a scan, or the other layers of a segmentation.
    """

    source: ScanSource
    file: VolumeFile
    volume_index: int = 0
    additional_sequences: tuple["Scan", ...] = ()

    @property
    def geometry(self) -> Geometry:
        """The shape and affine, in storage order."""
        return self.file.geometry

    @property
    def sequences(self) -> tuple["Scan", ...]:
        """This scan, followed by its additional sequences."""
        return self, *self.additional_sequences

    @property
    def flags(self) -> tuple[str, ...]:
        """Reasons to check any result of this scan, such as a contradictory header or signs of missing slices."""
        return tuple(dict.fromkeys(flag for sequence in self.sequences for flag in sequence.file.flags))

    @property
    def header_modality(self) -> str:
        """The DICOM Modality code, such as "CT" or "MR", or "" for other formats."""
        return self.file.modality

    @property
    def image_numbers(self) -> tuple[int, ...]:
        """The DICOM image number for each index of storage axis 2, or () if there are none."""
        return self.file.image_numbers

    @property
    def names(self) -> OrganNames:
        """The class names that a label volume's header gives to its voxel values."""
        return {segment.value: segment.name for segment in self.read_segments() if segment.name}

    def read_segments(self) -> Sequence[Segment]:
        """Return the classes that a label volume's header declares."""
        with wrap_read_errors(self.source, "a label volume with names"):
            return self.file.read_segments()

    def read_intensities(self) -> np.ndarray:
        """Return the first sequence as float32 in RAS order.

        Non-finite values, which some tools write outside the body, become the minimum value or 0, whichever is lower.
        """
        stored = self._read_voxels("a scan")
        voxels = stored.astype(np.float32, copy=False)
        if stored.dtype.kind == "f" and not np.isfinite(voxels.sum(dtype=float)):
            is_finite = np.isfinite(voxels)
            if not is_finite.any():
                raise DotsegError(f"{self.source}: holds no finite value")
            voxels = np.where(is_finite, voxels, voxels.min(where=is_finite, initial=0))
        return self.geometry.to_ras(voxels)

    def read_labels(self, merge_labels: bool = False) -> np.ndarray:
        """Return the stored label values, unsigned and in RAS order.

        Use `label_volumes.read_label_volume` for a user's masks: it also matches classes by name.

        Args:
            merge_labels: Whether every non-zero value becomes 1.
        """
        if self.additional_sequences:
            raise DotsegError(f"{self.source}: holds {len(self.sequences)} volumes; save the classes as numbers in one")
        voxels = self._read_voxels("a label volume")
        # Labels that were saved with a scale factor are decoded slightly off their integers.
        rounded = voxels if voxels.dtype.kind in "iu" else voxels.round()
        is_integral = rounded is voxels or abs(rounded - voxels).max() < 0.01
        if not (is_integral and rounded.min() >= 0 and rounded.max() <= MAX_LABEL):
            raise DotsegError(
                f"{self.source}: is not a label volume: it should hold whole numbers from 0 to {MAX_LABEL}"
            )
        if merge_labels:
            return self.geometry.to_ras((rounded > 0).view(np.uint8))
        return self.geometry.to_ras(rounded.astype(np.min_scalar_type(int(rounded.max()))))

    def read_aligned_labels(self, scan: "Scan", merge_labels: bool = False) -> np.ndarray:
        """Return `read_labels` on all voxels of `scan`, padding a volume that was cropped to its labels.

        Raises:
            DotsegError: If the labels do not lie on the voxels of `scan`.
        """
        labels = self.read_labels(merge_labels)
        shape = scan.geometry.get_ras_geometry().shape
        box = self.geometry.find_aligned_box(scan.geometry)
        if box is not None and self.file.is_segmentation:
            aligned = _paste_labels(labels, box, shape)
            if np.count_nonzero(aligned) < np.count_nonzero(labels):
                raise DotsegError(f"{self.source}: does not lie on {scan.source}: its segments extend beyond the scan")
            return aligned
        if box is not None and _is_cropped(labels, box, shape):
            return _paste_labels(labels, box, shape)
        scan.check_same_geometry(self.source, self.geometry)
        return labels

    def check_same_geometry(self, path: object, geometry: Geometry) -> None:
        """Raise a `DotsegError` that names `path` unless `geometry` has the voxels of this scan."""
        if cause := geometry.describe_mismatch(self.geometry):
            raise DotsegError(f"{path}: does not lie on {self.source}: {cause}")

    def write_labels(self, path: Path, ras_labels: np.ndarray, names: OrganNames | None = None) -> None:
        """Write labels in RAS order as NIfTI, in this scan's storage order and with its affine."""
        write_nifti_labels(path, self.geometry.from_ras(ras_labels), self.file, names or {})

    def _read_voxels(self, kind: str) -> np.ndarray:
        with redact_source_errors(self.source), wrap_read_errors(self.source, kind):
            return self.file.readers[self.volume_index]()


def _is_cropped(labels: np.ndarray, box: Box, shape: tuple[int, ...]) -> bool:
    """Return whether `labels` are a crop of a volume of `shape`, and not the labels of a smaller scan.

    A smaller scan may have the same first corner. A crop lies in the interior, or is tight around its labels.
    """
    spans = list(zip(box, shape, strict=True))
    if labels.shape == shape or any(span.start < 0 or span.stop > size for span, size in spans):
        return False
    if any(span.start > 0 and span.stop < size for span, size in spans):
        return True
    cropped_axes = [axis for axis in range(3) if labels.shape[axis] < shape[axis]]
    return all(labels.take(0 if box[axis].start else -1, axis).any() for axis in cropped_axes)


def _paste_labels(labels: np.ndarray, box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Return zeros of `shape` with `labels` at `box`. Whatever lies outside `shape` is dropped."""
    box_starts = np.array([span.start for span in box])
    starts = box_starts.clip(0, shape)
    stops = (box_starts + labels.shape).clip(starts, shape)
    pasted = np.zeros(shape, labels.dtype)
    if (stops > starts).all():
        pasted[*map(slice, starts, stops)] = labels[*map(slice, starts - box_starts, stops - box_starts)]
    return pasted


def open_scan(source: ScanSource) -> Scan:
    """Read and validate the header of a scan or label volume.

    Args:
        source: A value of `find_scans`, a file, or a directory that holds one DICOM scan.

    Raises:
        DotsegError: If it is unreadable, truncated or incomplete, or its geometry is missing or impossible.
    """
    if isinstance(source, SequenceFiles | OrganMaskFiles):
        first, *others = map(open_scan, source.files)
        if isinstance(source, OrganMaskFiles):
            return replace(first, additional_sequences=tuple(others))
        for other in others:
            first.check_same_geometry(other.source, other.geometry)
        additional = (*first.additional_sequences, *(sequence for other in others for sequence in other.sequences))
        return replace(first, additional_sequences=additional)
    if isinstance(source, Path) and (source.is_dir() or (is_dicom(source) and not is_dicom_seg(source))):
        source = find_single_series(source)
    with redact_source_errors(source):
        return _build_scan(source, _open_series(source) if isinstance(source, DicomSeries) else _open_file(source))


def make_scan_from_array(voxels: np.ndarray, affine: np.ndarray) -> Scan:
    """Wrap (X, Y, Z) or (X, Y, Z, sequences) voxels and their (4, 4) affine to RAS millimetres."""
    if voxels.ndim not in (3, 4) or affine.shape != (4, 4):
        raise DotsegError(f"a scan needs 3 axes and a 4x4 affine, not the shapes {voxels.shape} and {affine.shape}")
    volumes = np.moveaxis(voxels, 3, 0) if voxels.ndim == 4 else [voxels]
    file = VolumeFile(Geometry(voxels.shape[:3], affine), [volume.copy for volume in volumes])
    return _build_scan(Path("the array"), file)


def _open_file(source: Path | RedactedFile) -> VolumeFile:
    path = source.path if isinstance(source, RedactedFile) else source
    if path.is_symlink() and not path.exists():
        raise DotsegError(f"{path}: is a link to a missing file")
    if path.name.lower().endswith(NIFTI_SUFFIXES):
        return open_nifti(path)
    if is_dicom_seg(path):
        return open_dicom_seg(path)
    from dotseg.datamodules.volumes.itk import open_itk_volume  # SimpleITK is slow to import

    return open_itk_volume(path)


def _open_series(series: DicomSeries) -> VolumeFile:
    if series.error:
        raise DotsegError(f"{series}: {series.error}")
    numbers = tuple(frame.image_number for frame in series.frames if frame.image_number is not None)
    return VolumeFile(
        compute_stack_geometry(series.frames, series),
        readers=[lambda: read_frames(series.frames).T],
        flags=series.flags,
        modality=series.modality,
        image_numbers=numbers if len(numbers) == len(series.frames) else (),
    )


def _build_scan(source: ScanSource, file: VolumeFile) -> Scan:
    geometry = file.geometry
    if math.prod(geometry.shape) > MAX_VOXELS:
        raise DotsegError(f"{source}: has shape {geometry.shape}, past the limit of {MAX_VOXELS:,} voxels")
    if not np.isfinite(geometry.affine).all() or np.linalg.matrix_rank(geometry.affine[:3, :3]) < 3:
        raise DotsegError(f"{source}: its affine gives the voxels no volume")
    max_extent_mm = max(geometry.spacing_mm * geometry.shape)
    if max_extent_mm > _MAX_EXTENT_MM:
        raise DotsegError(f"{source}: would be {max_extent_mm / 1000:.3g} m across; save it with its spacing in mm")
    additional = tuple(Scan(source, file, index) for index in range(1, len(file.readers)))
    return Scan(source, file, additional_sequences=additional)
