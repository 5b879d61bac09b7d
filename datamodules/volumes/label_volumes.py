"""The reader of users' label volumes, shared by training, grids, evaluation and corrected masks.

A file's voxel values are arbitrary where it names its classes: 3D Slicer numbers segments in the order in which they
were drawn. Classes are therefore matched by name, and only unnamed ones by value.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.core.volumes.organs import OrganNames, format_default_name, normalise_organ_name
from dotseg.datamodules.directories import add_unique_name
from dotseg.datamodules.names import NameIndex
from dotseg.datamodules.volumes.dicom import DicomSeries
from dotseg.datamodules.volumes.dicom_seg import is_dicom_seg
from dotseg.datamodules.volumes.scans import Scan, open_scan
from dotseg.datamodules.volumes.sources import OrganMaskFiles, ScanSource
from dotseg.datamodules.volumes.volume_file import Segment

_MASK_SUBDIRECTORY = "segmentations"  # of each case, in TotalSegmentator's output
_GENERIC_MASK_NAMES = ("label", "labels", "mask", "seg", "segmentation", "gt")


@dataclass(frozen=True)
class LabelVolume:
    """The classes of one scan's voxels.

    Attributes:
        labels: (X, Y, Z) unsigned class numbers in RAS order, on all voxels of the scan. 0 is background.
        classes: The class numbers that occur in `labels`, sorted.
        names: The names that the file gives to classes, whether or not they occur.
        flags: Reasons to check the file, such as overlapping segments.
    """

    labels: np.ndarray
    classes: tuple[int, ...]
    names: OrganNames
    flags: tuple[str, ...] = ()


def group_organ_masks(volumes: Mapping[str, ScanSource], scan_names: Collection[str]) -> dict[str, ScanSource]:
    """Combine the masks in a directory that is named after a scan, such as `a/liver` and `a/spleen`, into `a`.

    Args:
        volumes: The result of `find_label_volumes`.
        scan_names: Every name by which a scan may be called.
    """
    index = NameIndex(scan_names)
    names_by_directory = defaultdict(list)
    for name in volumes:
        directory = PurePosixPath(name).parent
        names_by_directory[str(directory.parent if directory.name == _MASK_SUBDIRECTORY else directory)].append(name)
    grouped = dict(volumes)
    for directory_name, names in names_by_directory.items():
        if (
            directory_name in (".", *volumes)
            or not index.find_match(directory_name)
            or any(map(index.find_match, names))
        ):
            continue
        files = tuple(source for name in names if isinstance(source := grouped.pop(name), Path))
        organ_names = tuple(PurePosixPath(name).name for name in names)
        is_label_map = organ_names[0].lower() in _GENERIC_MASK_NAMES or ".seg." in files[0].name.lower()
        grouped[directory_name] = files[0] if len(files) == 1 and is_label_map else OrganMaskFiles(files, organ_names)
    return grouped


def match_class_names(sources: Iterable[ScanSource], known_names: OrganNames | None = None) -> OrganNames:
    """Assign one class number to each class name in the headers of some label volumes.

    A name keeps the voxel value that it has in the largest number of files, or else takes the lowest free number.
    An unreadable file is skipped, so that it fails alone when it is read.

    Args:
        known_names: Numbers that are already fixed, by `--classes`, a grid or a model.

    Raises:
        DotsegError: If two names have the same value and never occur in one file. They may be two spellings of one
            organ, or two organs.
    """
    known_names = known_names or {}
    segments_by_source: dict[object, list[Segment]] = {}
    for source in sources:
        with suppress(DotsegError):
            segments_by_source[source] = _read_segments(source, open_scan(source))
    votes = Counter(
        (normalise_organ_name(segment.name), segment.value)
        for source, segments in segments_by_source.items()
        for segment in segments
        if segment.name and not isinstance(source, OrganMaskFiles)
    )
    spellings: dict[str, str] = {}
    for segments in segments_by_source.values():
        for segment in segments:
            spellings.setdefault(normalise_organ_name(segment.name), segment.name)
    spellings.pop("", None)

    numbers = {normalise_organ_name(name): number for number, name in known_names.items()}
    names = dict(known_names)
    for (key, value), _ in votes.most_common():
        if key not in numbers and value not in names:
            numbers[key] = value
            names[value] = spellings[key]
    for key, value in votes:
        if key not in numbers:
            _check_distinct_organs(spellings[key], value, names[value], segments_by_source)
    unnamed_values = {
        segment.stated_class or segment.value
        for segments in segments_by_source.values()
        for segment in segments
        if not segment.name
    }
    free_numbers = (number for number in count(1) if number not in names and number not in unnamed_values)
    for key in sorted(spellings.keys() - numbers.keys()):
        names[next(free_numbers)] = spellings[key]
    return dict(sorted(names.items()))


def _check_distinct_organs(
    name: str, value: int, rival_name: str, segments_by_source: Mapping[object, list[Segment]]
) -> None:
    """Raise unless some file has both names, which shows that they are two organs."""
    keys_by_source = {
        source: {normalise_organ_name(segment.name) for segment in segments}
        for source, segments in segments_by_source.items()
    }
    key = normalise_organ_name(name)
    rival_key = normalise_organ_name(rival_name)
    if any({key, rival_key} <= keys for keys in keys_by_source.values()):
        return
    source = next(source for source, keys in keys_by_source.items() if key in keys)
    rival = next((source for source, keys in keys_by_source.items() if rival_key in keys), "--classes or the model")
    raise DotsegError(
        f"{source}: calls class {value} '{name}', and {rival} calls it '{rival_name}'; "
        f"rename one if they are the same organ, or list both in --classes"
    )


def read_label_volume(
    source: ScanSource, scan: Scan, class_names: OrganNames | None = None, merge_labels: bool = False
) -> LabelVolume:
    """Read a label volume, a .seg.nrrd, a DICOM SEG or a directory of organ masks onto the voxels of `scan`.

    Where segments overlap, the smaller one takes the voxels, so that a lesion within an organ is kept.

    Args:
        class_names: The result of `match_class_names` for a set of files that includes `source`.
        merge_labels: Whether all classes become the unnamed class 1.

    Raises:
        DotsegError: If it is unreadable, does not lie on `scan`, or uses one class number for two classes.
    """
    file = open_scan(source)
    is_layered = file.file.is_segmentation or isinstance(source, OrganMaskFiles)
    layers = [replace(layer, additional_sequences=()) for layer in file.sequences] if is_layered else [file]
    if merge_labels:
        labels = layers[0].read_aligned_labels(scan, merge_labels=True)
        for layer in layers[1:]:
            labels = labels | layer.read_aligned_labels(scan, merge_labels=True)
        return LabelVolume(labels, (1,) if labels.any() else (), {})

    segments = _read_segments(source, file)
    class_names = (
        match_class_names([source], class_names) if _has_new_names(segments, class_names) else class_names or {}
    )
    numbers = {normalise_organ_name(name): number for number, name in class_names.items()}
    named_numbers = {(s.layer, s.value): numbers[normalise_organ_name(s.name)] for s in segments if s.name}
    stated_numbers = {(s.layer, s.value): s.stated_class for s in segments if s.stated_class} | named_numbers
    painter = _LayerPainter()
    for index, layer in enumerate(layers):
        values = layer.read_aligned_labels(scan)
        voxel_counts = _count_voxels(values)
        if isinstance(source, OrganMaskFiles):
            if len(voxel_counts) > 1:
                raise DotsegError(
                    f"{layer.source}: holds the values {format_truncated_list(list(voxel_counts))}, but a mask in a "
                    "scan's directory must be binary; name a label volume of several classes after its scan"
                )
            mapping = dict.fromkeys(voxel_counts, named_numbers[index, 1])
        else:
            mapping = {value: stated_numbers.get((index, value), value) for value in voxel_counts}
            unnamed_values = [value for value in mapping if (index, value) not in stated_numbers]
            _check_unnamed_values(source, unnamed_values, stated_numbers, class_names)
        painter.add_layer(values, mapping, voxel_counts)
    names = {number: class_names[number] for number in sorted(named_numbers.values())}
    return LabelVolume(
        painter.labels, painter.list_classes(), names, (*painter.get_flags(), *_get_source_flags(file, scan))
    )


def _get_source_flags(file: Scan, scan: Scan) -> list[str]:
    instance_uids = file.file.source_instance_uids
    if instance_uids and isinstance(scan.source, DicomSeries) and not scan.source.has_any_instance(instance_uids):
        return ["its DICOM SEG refers to the images of another series"]
    return []


def rename_by_source_series(
    volumes: Mapping[str, ScanSource], scans: Mapping[str, ScanSource]
) -> dict[str, ScanSource]:
    """Give each DICOM SEG that is not named after a scan the name of the scan that it refers to, if that is unique."""
    series_by_name = {name: source for name, source in scans.items() if isinstance(source, DicomSeries)}
    renamed: dict[str, ScanSource] = {}
    for name, source in volumes.items():
        matches = []
        if name not in scans and isinstance(source, Path) and is_dicom_seg(source):
            instance_uids = open_scan(source).file.source_instance_uids
            matches = [match for match, series in series_by_name.items() if series.has_any_instance(instance_uids)]
        add_unique_name(renamed, matches[0] if len(matches) == 1 else name, source)
    return renamed


def _has_new_names(segments: Iterable[Segment], class_names: OrganNames | None) -> bool:
    keys = set(map(normalise_organ_name, (class_names or {}).values()))
    return any(segment.name and normalise_organ_name(segment.name) not in keys for segment in segments)


def _read_segments(source: ScanSource, file: Scan) -> list[Segment]:
    if isinstance(source, OrganMaskFiles):
        return [Segment(name, 1, layer) for layer, name in enumerate(source.organ_names)]
    return list(file.read_segments())


def _count_voxels(labels: np.ndarray) -> dict[int, int]:
    """Return the voxel count of each non-zero value."""
    values, counts = np.unique(labels[labels > 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _check_unnamed_values(
    source: ScanSource, values: Iterable[int], named_numbers: Mapping[tuple[int, int], int], class_names: OrganNames
) -> None:
    for value in values:
        if value in named_numbers.values():
            raise DotsegError(
                f"{source}: has an unnamed segment of value {value}, which is the class number of its segment "
                f"'{class_names.get(value) or format_default_name(value)}'; name every segment"
            )


class _LayerPainter:
    """Combines layers into one label volume, holding only one of them in memory."""

    def __init__(self) -> None:
        self.labels = np.zeros((0, 0, 0), np.uint8)
        self.voxel_counts: Counter[int] = Counter()  # by class, before overlaps are resolved
        self.overlap_count = 0

    def add_layer(self, values: np.ndarray, mapping: Mapping[int, int], voxel_counts: Mapping[int, int]) -> None:
        """Add a layer, given the class number and the voxel count of each of its non-zero values."""
        for value, number in mapping.items():
            self.voxel_counts[number] += voxel_counts[value]
        max_number = max(self.voxel_counts, default=0)
        dtype = np.min_scalar_type(max_number)
        if any(value != number for value, number in mapping.items()):
            table = np.zeros(max(mapping) + 1, dtype)
            table[list(mapping)] = list(mapping.values())
            values = table[values]
        if not self.labels.size:
            self.labels = values
            return
        sizes = np.full(max_number + 1, np.inf)
        sizes[list(self.voxel_counts)] = list(self.voxel_counts.values())
        is_foreground = values > 0
        old = self.labels[is_foreground]
        new = values[is_foreground]
        self.overlap_count += int(np.count_nonzero((old > 0) & (old != new)))
        self.labels = self.labels.astype(dtype, copy=False)
        self.labels[is_foreground] = np.where(sizes[new] < sizes[old], new, old)

    def list_classes(self) -> tuple[int, ...]:
        """Return the sorted class numbers that have a voxel."""
        return tuple(sorted(_count_voxels(self.labels) if self.overlap_count else self.voxel_counts))

    def get_flags(self) -> tuple[str, ...]:
        """Return a flag if layers overlapped."""
        if not self.overlap_count:
            return ()
        return (f"its segments overlap in {self.overlap_count:,} voxels, which count for the smaller segment only",)


def check_foreground_values(classes_by_source: Mapping[object, Collection[int]], class_names: OrganNames) -> None:
    """Refuse binary annotations that store their foreground as different values, such as 1 and 255.

    Args:
        classes_by_source: The class numbers that occur in each mask or grid.
        class_names: Named classes are taken to be different organs.

    Raises:
        DotsegError: If no annotation has two classes, and together they have several of which one is unnamed.
    """
    if any(len(classes) > 1 for classes in classes_by_source.values()):
        return
    sources_by_class = {label: source for source, classes in classes_by_source.items() for label in classes}
    unnamed = sorted(label for label in sources_by_class if label not in class_names)
    if unnamed and len(sources_by_class) > 1:
        label = unnamed[-1]
        other = min(sources_by_class.keys() - {label})
        raise DotsegError(
            f"{sources_by_class[label]}: has only the value {label}, {sources_by_class[other]} has only {other}, and "
            "no scan has both; pass --merge-labels if they are one organ, or name both, as in "
            f"--classes {other}=liver,{label}=spleen"
        )


def check_mask_values(sources: Iterable[ScanSource], class_names: OrganNames) -> None:
    """Apply `check_foreground_values` to label volumes. An unreadable one is skipped, and fails when it is used."""
    classes_by_source: dict[object, Collection[int]] = {}
    for source in sources:
        with suppress(DotsegError):
            classes_by_source[source] = read_label_volume(source, open_scan(source), class_names).classes
            if len(classes_by_source[source]) > 1:
                return
    check_foreground_values(classes_by_source, class_names)
