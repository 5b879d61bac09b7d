"""Discovery of the scans among DICOM files, in any directory layout."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dotseg.core.errors import DotsegError, format_truncated_list
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.pseudonyms import PatientIdentifiers, make_pseudonym
from dotseg.datamodules.volumes.dicom_geometry import compute_offsets_mm, is_positioned
from dotseg.datamodules.volumes.dicom_headers import (
    DICOM_SUFFIXES,
    DicomHeader,
    Frame,
    count_indexed_images,
    is_dicom,
    read_header,
)
from dotseg.datamodules.volumes.dicom_stacks import MIN_VOLUME_SLICE_COUNT, Stack, split_into_stacks

_SCOUT_PATTERN = re.compile(r"locali[sz]er|scout|topogram|surview|^survey", re.IGNORECASE)
_MIN_SHARED_WORD_LENGTH = 3  # one patient's id "7" does not redact the 7 in the paths of all others


@dataclass(frozen=True, repr=False)
class DicomSeries:
    """One volume of a DICOM series. Its `str` contains no patient name or id.

    Attributes:
        directory: The deepest directory that holds all of `files`.
        pseudonym: A code that depends on the series UID alone, such as `ct-1f3a9c20b7`.
        label: What distinguishes it from the other volumes of its series, such as `echo2`, or "".
        description: The series number and description, redacted.
        patient_digest: Equal for the series of one patient. It must not be shown, since an id can be guessed from it.
        identifiers: The names and ids to redact in its paths.
        frames: Its slices, sorted along their normal.
        flags: Reasons to check it, such as signs of missing first or last slices.
        error: Why it cannot be opened, if discovery already shows that.
        former_name: The name that it would have without pseudonymisation, if that differs. It must not be shown.
        has_uids: Whether each of its images has a UID, which an anonymiser may have removed.
    """

    directory: Path
    files: tuple[Path, ...]
    pseudonym: str
    label: str = ""
    description: str = ""
    modality: str = ""
    patient_digest: str = ""
    identifiers: PatientIdentifiers = field(default=PatientIdentifiers(), compare=False)
    frames: Sequence[Frame] = field(default=(), compare=False)
    flags: tuple[str, ...] = ()
    error: str | None = None
    former_name: str | None = field(default=None, compare=False)
    has_uids: bool = False

    def __str__(self) -> str:
        directory = self.identifiers.redact_path(self.directory)
        details = [self.description, self.pseudonym if directory != self.directory else ""]
        return f"{directory} ({', '.join(filter(None, details))})" if any(details) else str(directory)

    def __repr__(self) -> str:
        return f"DicomSeries({self})"

    def has_any_instance(self, instance_uids: Collection[str]) -> bool:
        """Return whether one of its frames belongs to an image with one of these SOP instance UIDs."""
        return any(frame.instance_uid in instance_uids for frame in self.frames)

    @property
    def has_scout_description(self) -> bool:
        """Whether its description contains a word such as "localizer"."""
        return _SCOUT_PATTERN.search(self.description) is not None


class DicomSearchResult(NamedTuple):
    """The scans among some files, the identifiers of all their patients, and the files that are not DICOM."""

    series: list[DicomSeries]
    identifiers: PatientIdentifiers
    other_files: list[Path]


def find_series(paths: Iterable[Path]) -> DicomSearchResult:
    """Group files into scans, and log a warning that names each unused DICOM file with the reason.

    A damaged file raises nothing here. The series that it appears to belong to fails when it is opened.
    """
    paths = sorted(paths)
    headers = [read_header(path) for path in paths if is_dicom(path)]
    identifiers = PatientIdentifiers.merge((header.identifiers for header in headers), _MIN_SHARED_WORD_LENGTH)
    dicom_paths = {header.path for header in headers}
    other_files = [path for path in paths if path not in dicom_paths]
    suspects = defaultdict(list)
    for header in [*(header for header in headers if header.is_damaged), *map(DicomHeader, other_files)]:
        suspects[header.path.parent].append(header)
    indexed_counts = _read_indexed_counts(paths)
    rejected_counts = Counter(header.series_uid for header in headers if header.series_uid and not header.frames)

    reasons = {header.path: header.rejection_reason or "it is empty, cut short or damaged" for header in headers}
    series: list[DicomSeries] = []
    damaged_paths: set[Path] = set()
    for members in _group_by_series(header for header in headers if header.frames):
        stacks = split_into_stacks([frame for header in members for frame in header.frames], members[0].modality)
        damaged = _find_damaged_files(members, suspects)
        reason = _get_unused_file_reason(members, stacks)
        reasons |= {header.path: reason for header in members}
        if _is_scout(members, stacks):
            continue
        if damaged and not stacks:
            stacks = [Stack(members[0].frames)]
        series_uid = members[0].series_uid
        flags = _get_missing_image_flags(members, rejected_counts[series_uid], indexed_counts.get(series_uid, 0))
        series += _build_series(members, stacks, damaged, identifiers, flags)
        damaged_paths.update(damaged)
    series += _build_unreadable_series(headers, series, identifiers)

    used_paths = damaged_paths.union(*(volume.files for volume in series))
    _warn_unused_files([header for header in headers if header.path not in used_paths], reasons, identifiers)
    return DicomSearchResult(series, identifiers, [path for path in other_files if path not in used_paths])


def _read_indexed_counts(paths: Iterable[Path]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for path in paths:
        if path.name.upper() == "DICOMDIR":
            with suppress(DotsegError):  # the index is not needed to read the scans
                counts |= count_indexed_images(path)
    return counts


def _group_by_series(headers: Iterable[DicomHeader]) -> list[list[DicomHeader]]:
    """Group files by series UID and patient.

    Some exports divide a series among directories, which are then joined. Directories that repeat a position hold
    copies, or series to which an anonymiser has given one UID, and stay separate.
    """
    directories_by_series: dict[tuple[str, str], dict[Path, list[DicomHeader]]] = defaultdict(dict)
    for header in headers:
        directories = directories_by_series[header.series_uid, header.patient_digest]
        directories.setdefault(header.path.parent, []).append(header)
    groups = []
    for (series_uid, _), directories in directories_by_series.items():
        parts = list(directories.values())
        positions = [{frame.position for header in part for frame in header.frames} for part in parts]
        are_disjoint = len(set().union(*positions)) == sum(map(len, positions))
        if series_uid and are_disjoint:
            groups.append([header for part in parts for header in part])
        else:
            groups += parts
    return groups


def _is_scout(members: Sequence[DicomHeader], stacks: Sequence[Stack]) -> bool:
    """Return whether a series is described as a scout and is shaped like one: few slices, or several planes."""
    if not _SCOUT_PATTERN.search(members[0].description):
        return False
    has_several_planes = all(stack.labels and stack.labels[0].startswith("plane") for stack in stacks)
    return has_several_planes or all(len(stack.frames) < MIN_VOLUME_SLICE_COUNT for stack in stacks)


def _get_unused_file_reason(members: Sequence[DicomHeader], stacks: Sequence[Stack]) -> str:
    if _is_scout(members, stacks):
        return "it is a scout"
    if not stacks:
        return "its series has too few slices that are alike"
    return "it repeats a slice, or is unlike the rest of its series"


def _find_damaged_files(members: Sequence[DicomHeader], suspects: Mapping[Path, list[DicomHeader]]) -> list[Path]:
    """Return the damaged files of a series.

    Args:
        suspects: By directory, the damaged DICOM files and the files that are not DICOM. One whose header does not
            give its series is attributed to this one if it is named like the slices.
    """
    series_uid = members[0].series_uid
    name_patterns = {_get_name_pattern(header.path) for header in members}
    damaged = {header.path for header in members if header.is_damaged}
    for directory in {header.path.parent for header in members}:
        for suspect in suspects.get(directory, ()):
            # A file that ends within its header has no UID, or a part of one.
            is_same_series = series_uid.startswith(suspect.series_uid) and not suspect.frames
            if is_same_series and _get_name_pattern(suspect.path) in name_patterns:
                damaged.add(suspect.path)
    return sorted(damaged)


def _get_name_pattern(path: Path) -> str:
    """Return what the files of one export have in common: a DICOM suffix, or else the name without its numbers."""
    if path.suffix.lower() in DICOM_SUFFIXES:
        return path.suffix.lower()
    return re.sub(r"[0-9A-Fa-f-]{8,}|\d+", "#", path.name)


def _format_damage_error(damaged: Sequence[Path], identifiers: PatientIdentifiers) -> str:
    names = format_truncated_list([identifiers.redact_path(Path(path.name)) for path in damaged])
    return f"is incomplete: {len(damaged)} of its files are empty, cut short or damaged ({names}); copy them again"


def _build_series(
    members: Sequence[DicomHeader],
    stacks: Sequence[Stack],
    damaged: Sequence[Path],
    shared_identifiers: PatientIdentifiers,
    series_flags: Sequence[str],
) -> list[DicomSeries]:
    first = members[0]
    identifiers = PatientIdentifiers.merge([shared_identifiers, *(header.identifiers for header in members)])
    number = f"series {first.series_number}" if first.series_number else ""
    volumes = []
    for stack in stacks:
        files = tuple(sorted({frame.path for frame in stack.frames}))
        label = "-".join(stack.labels)
        volume = DicomSeries(
            directory=next(parent for parent in files[0].parents if all(file.is_relative_to(parent) for file in files)),
            files=files,
            pseudonym=make_pseudonym(first.modality.lower() or "scan", first.series_uid),
            label=label,
            description=" ".join(filter(None, [number, identifiers.redact_text(first.description), label])),
            modality=first.modality,
            patient_digest=first.patient_digest,
            identifiers=identifiers,
            frames=tuple(stack.frames),
            flags=(*stack.flags, *series_flags, *_get_stack_flags(stack, stacks, first.modality)),
            error=_format_damage_error(damaged, identifiers) if damaged else None,
            has_uids=all(frame.instance_uid != str(frame.path) for frame in stack.frames),
        )
        volumes.append(volume)
    return volumes


def _get_missing_image_flags(members: Sequence[DicomHeader], rejected_count: int, indexed_count: int) -> list[str]:
    """Flag a series that appears to lack its first or last slices. A gap in the middle is an error instead.

    Args:
        rejected_count: The number of its files that are not slices, such as a reference image.
        indexed_count: The number of files that a DICOMDIR lists for it, or 0.
    """
    frames = [frame for header in members for frame in header.frames]
    declared_count = max(header.declared_image_count for header in members)
    if declared_count > len(frames) + rejected_count:
        return [f"its headers count {declared_count} images and {len(frames)} were read, so slices may be missing"]
    if indexed_count > len(members) + rejected_count:
        return [f"its DICOMDIR lists {indexed_count} files and {len(members)} were read, so slices may be missing"]
    first_number = min((frame.image_number for frame in frames if frame.image_number is not None), default=1)
    if first_number > 1 + rejected_count:
        return [f"its image numbers start at {first_number}, so its first slices may be missing"]
    return []


def _get_stack_flags(stack: Stack, stacks: Sequence[Stack], modality: str) -> list[str]:
    """Flag a stack that contradicts its stated slice spacing, or that is shorter than another echo of it."""
    if len(stack.frames) < 2 or not all(map(is_positioned, stack.frames)):
        return []
    flags = []
    step_mm = np.ptp(compute_offsets_mm(stack.frames)) / (len(stack.frames) - 1)
    stated_mm = abs(stack.frames[0].slice_spacing_mm or 0)
    # CT scanners also store the table feed in this attribute.
    if modality == "MR" and stated_mm and not np.isclose(step_mm, stated_mm, rtol=0.05):
        flags.append(f"its slices lie {step_mm:.3g} mm apart, but its SpacingBetweenSlices is {stated_mm:.3g} mm")
    positions = {frame.position for frame in stack.frames}
    if stack.labels and not any(label.startswith(("plane", "acquisition", "start")) for label in stack.labels):
        longer = [other for other in stacks if positions < {frame.position for frame in other.frames}]
        if longer:
            flags.append(f"it has {len(positions)} slices and another volume of its series has {len(longer[0].frames)}")
    return flags


def _build_unreadable_series(
    headers: Iterable[DicomHeader], series: Iterable[DicomSeries], identifiers: PatientIdentifiers
) -> list[DicomSeries]:
    """Return a failing input for each directory in which no DICOM file is readable."""
    headers_by_directory = defaultdict(list)
    for header in headers:
        headers_by_directory[header.path.parent].append(header)
    scan_directories = {path.parent for volume in series for path in volume.files}
    unreadable = []
    for directory, members in headers_by_directory.items():
        if directory not in scan_directories and all(header.is_damaged for header in members):
            files = tuple(header.path for header in members)
            pseudonym = make_pseudonym("scan", members[0].series_uid)
            error = _format_damage_error(files, identifiers)
            unreadable.append(DicomSeries(directory, files, pseudonym, identifiers=identifiers, error=error))
    return unreadable


def _warn_unused_files(
    headers: Iterable[DicomHeader], reasons: Mapping[Path, str], shared_identifiers: PatientIdentifiers
) -> None:
    paths_by_reason = defaultdict(list)
    for header in headers:
        path = shared_identifiers.redact_path(header.identifiers.redact_path(header.path))
        paths_by_reason[reasons[header.path]].append(path)
    for reason, paths in paths_by_reason.items():
        warn_skipped_files(paths, reason)
