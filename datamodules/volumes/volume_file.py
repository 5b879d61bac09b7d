"""What the reader of each volume format returns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.organs import parse_default_name

_EDITOR_NAME_PATTERN = re.compile(r"(Segment|Label)[_ ]\d+")


class Segment(NamedTuple):
    """A class that a label volume's header declares.

    Attributes:
        name: Its name, or "" if it has only an editor's default one.
        value: The voxel value that it has in its layer.
        layer: The index of the 3-D volume that holds it. 3D Slicer puts overlapping segments in separate layers.
        stated_class: The class number that an unnamed segment had when dotseg wrote it. An editor may change `value`.
    """

    name: str
    value: int
    layer: int = 0
    stated_class: int | None = None


def clear_default_names(segments: Sequence[Segment]) -> list[Segment]:
    """Remove the names that only number a segment. An editor's stay if nothing else distinguishes the segments."""
    has_distinct_values = len({segment.value for segment in segments}) == len(segments)
    cleared = []
    for segment in segments:
        stated_class = parse_default_name(segment.name)
        is_unnamed = stated_class or (has_distinct_values and _EDITOR_NAME_PATTERN.fullmatch(segment.name))
        cleared.append(segment._replace(name="", stated_class=stated_class) if is_unnamed else segment)
    return cleared


@dataclass(frozen=True, eq=False)
class VolumeFile:
    """A parsed header, with functions that decode the voxels on request.

    Attributes:
        readers: For each 3-D volume, a function that returns its voxels in storage order.
        flags: Reasons to check the scan, such as a header that contradicts itself.
        read_segments: Returns the classes that the header declares.
        is_segmentation: Whether it is a 3D Slicer segmentation or a DICOM SEG, which may cover any box of its scan.
        modality: The DICOM Modality code, or "".
        image_numbers: The DICOM image number of each slice along the last axis, or ().
        nifti_image: The nibabel image, whose spatial header fields a mask inherits, or None.
        source_instance_uids: The images that a DICOM SEG refers to.
    """

    geometry: Geometry
    readers: Sequence[Callable[[], np.ndarray]]
    flags: tuple[str, ...] = ()
    read_segments: Callable[[], Sequence[Segment]] = tuple
    is_segmentation: bool = False
    modality: str = ""
    image_numbers: tuple[int, ...] = ()
    nifti_image: Any = None
    source_instance_uids: frozenset[str] = frozenset()
