"""Reading a DICOM Segmentation (SEG) as a label volume: binary, fractional or a label map."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.organs import parse_default_name
from dotseg.datamodules.volumes.dicom_geometry import (
    compute_normal,
    compute_offsets_mm,
    compute_stack_geometry,
    is_positioned,
)
from dotseg.datamodules.volumes.dicom_headers import Frame, is_dicom, parse_frames, read_header
from dotseg.datamodules.volumes.dicom_pixels import read_stored_values
from dotseg.datamodules.volumes.volume_file import Segment, VolumeFile, clear_default_names

DICOM_SEG_SUFFIX = ".seg.dcm"
_POSITION_TOLERANCE_MM = 0.01  # within which the frames of several segments lie on one slice


def is_dicom_seg(path: Path) -> bool:
    """Return whether `path` is named as a SEG or, under any other name, has a SEG's header."""
    return path.name.lower().endswith(DICOM_SEG_SUFFIX) or (is_dicom(path) and read_header(path).modality == "SEG")


def open_dicom_seg(path: Path) -> VolumeFile:
    """Parse the header of a SEG. Its geometry spans the slices from its first frame to its last.

    Raises:
        DotsegError: If it is unreadable, or its frames do not lie on evenly spaced, parallel slices.
    """
    import pydicom  # slow to import

    with wrap_read_errors(path, "a DICOM SEG"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most exports have values that violate the standard
        header = pydicom.dcmread(path, stop_before_pixels=True)
        frames = parse_frames(path, header)
        segments = _parse_segments(header)
        frame_segment_numbers = _list_frame_segment_numbers(header)
        source_instance_uids = frozenset(
            str(instance.ReferencedSOPInstanceUID)
            for series in header.get("ReferencedSeriesSequence") or ()
            for instance in series.get("ReferencedInstanceSequence") or ()
        )
    if not all(map(is_positioned, frames)):
        raise DotsegError(f"{path}: its frames have no ImagePositionPatient; export the segmentation as .seg.nrrd")
    slice_indices = _compute_slice_indices(frames)
    geometry = _compute_geometry(path, frames, slice_indices)
    read_frames = cache(partial(read_stored_values, path))
    max_value = header.get("MaximumFractionalValue") or 1

    def read_layer(layer: int) -> np.ndarray:
        values = {number: segment.value for number, segment in segments.items() if segment.layer == layer}
        voxels = np.zeros(geometry.shape[::-1], np.min_scalar_type(max(values.values())))
        for pixels, slice_index, frame_number in zip(read_frames(), slice_indices, frame_segment_numbers, strict=True):
            for number, value in values.items():
                if frame_number in (number, None):
                    voxels[slice_index][pixels > max_value // 2 if frame_number else pixels == number] = value
        return voxels.T

    layers = sorted({segment.layer for segment in segments.values()})
    return VolumeFile(
        geometry,
        readers=[partial(read_layer, layer) for layer in layers],
        read_segments=lambda: clear_default_names(list(segments.values())),
        is_segmentation=True,
        source_instance_uids=source_instance_uids,
    )


def _parse_segments(header: Any) -> dict[int, Segment]:
    """Return the segments by segment number. Each has a layer of its own if they may overlap."""
    items = {int(item.SegmentNumber): item for item in header.SegmentSequence if item.SegmentNumber}
    values = [parse_default_name(item.get("SegmentDescription") or "") or number for number, item in items.items()]
    if len(set(values)) < len(values):
        values = list(items)
    may_overlap = header.SegmentationType != "LABELMAP" and header.get("SegmentsOverlap") != "NO"
    return {
        number: Segment(str(item.get("SegmentLabel") or "").strip(), value, index if may_overlap else 0)
        for index, ((number, item), value) in enumerate(zip(items.items(), values, strict=True))
    }


def _list_frame_segment_numbers(header: Any) -> list[int | None]:
    """Return the segment number of each frame, or None for the frames of a label map."""
    if header.SegmentationType == "LABELMAP":
        return [None] * int(header.NumberOfFrames)
    shared_items = header.SharedFunctionalGroupsSequence[0].get("SegmentIdentificationSequence")
    return [
        int((groups.get("SegmentIdentificationSequence") or shared_items)[0].ReferencedSegmentNumber)
        for groups in header.PerFrameFunctionalGroupsSequence
    ]


def _compute_slice_indices(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's slice index, from 0. A SEG omits empty slices, so a gap may span several."""
    offsets_mm = compute_offsets_mm(frames)
    order = offsets_mm.argsort()
    gaps_mm = np.diff(offsets_mm[order], prepend=offsets_mm.min())
    min_gap_mm = gaps_mm.min(where=gaps_mm > _POSITION_TOLERANCE_MM, initial=np.inf)
    stated_mm = abs(frames[0].slice_spacing_mm or 0)
    # CT scanners also store the table feed in SpacingBetweenSlices, and other writers copy it.
    spacing_mm = stated_mm if 0 < stated_mm < 1.2 * min_gap_mm else min_gap_mm
    slice_indices = np.empty(len(frames), int)
    slice_indices[order] = (gaps_mm / spacing_mm).round().cumsum()
    return slice_indices


def _compute_geometry(path: Path, frames: Sequence[Frame], slice_indices: np.ndarray) -> Geometry:
    first = frames[int(slice_indices.argmin())]
    last = frames[int(slice_indices.argmax())]
    last_index = int(slice_indices.max())
    if last_index:
        step_mm = np.subtract(last.position, first.position) / last_index
    else:
        step_mm = compute_normal(first) * abs(first.slice_spacing_mm or first.thickness_mm or 1)
    residuals_mm = [frame.position for frame in frames] - np.outer(slice_indices, step_mm) - first.position
    if np.linalg.norm(residuals_mm, axis=1).max() > 0.25 * np.linalg.norm(step_mm):
        raise DotsegError(f"{path}: its frames do not lie on evenly spaced slices; export it as .seg.nrrd")
    geometry = compute_stack_geometry([first, replace(last, position=tuple(first.position + step_mm))], path)
    return replace(geometry, shape=(*geometry.shape[:2], last_index + 1))
