"""Cases: scans paired with their grid files or label volumes, and their training targets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import fingerprint_files
from dotseg.core.volumes.grid import MISS, UNLABELLED, Grid
from dotseg.core.volumes.organs import OrganNames
from dotseg.datamodules.decode_cache import DecodeCache
from dotseg.datamodules.directories import find_files, warn_skipped_files
from dotseg.datamodules.pairing import match_files_by_name
from dotseg.datamodules.pseudonyms import PatientIdentifiers
from dotseg.datamodules.volumes.cropped_scan import CroppedScan
from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES, read_grid
from dotseg.datamodules.volumes.label_volumes import group_organ_masks, read_label_volume, rename_by_source_series
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sequences import group_sequence_files
from dotseg.datamodules.volumes.sources import (
    ScanSource,
    build_scan_aliases,
    find_label_volumes,
    find_scans,
    get_identifiers,
    list_source_files,
    redact_source_errors,
)

log = logging.getLogger("dotseg")

# A target is a uint8 volume of these codes. The class with index i in a model's classes has FIRST_CLASS + i.
UNKNOWN = 0
BACKGROUND = 1
FIRST_CLASS = 2
MAX_CLASSES = 256 - FIRST_CLASS


@dataclass(frozen=True)
class Case:
    """A scan and its annotation. Reading the annotation checks that it lies on the scan's voxels.

    Attributes:
        annotation: A grid file or a label volume. Its path may contain the patient's name: show `annotation_label`.
    """

    name: str
    scan: ScanSource
    annotation: ScanSource
    decode_cache: DecodeCache = field(default_factory=DecodeCache)

    @property
    def grid_file(self) -> Path:
        """The annotation of a case that has a grid."""
        assert isinstance(self.annotation, Path)
        return self.annotation

    @property
    def annotation_label(self) -> str:
        """The annotation's path for messages, with the patient's name and id redacted."""
        path = Path(str(self.annotation))
        redacted = get_identifiers(self.scan).redact_path(path)
        return str(path) if redacted == path else f"{redacted} (of {self.name})"

    def read_sequences(self) -> list[np.ndarray]:
        """Return the (X, Y, Z) float32 intensities of each sequence, in RAS order."""
        files = list_source_files(self.scan)
        return [
            self.decode_cache.get_or_decode(files, index, sequence.read_intensities)
            for index, sequence in enumerate(open_scan(self.scan).sequences)
        ]

    def read_cropped_scan(self) -> CroppedScan:
        """Return the scan without its zero padding."""
        return CroppedScan.from_sequences(self.read_sequences(), open_scan(self.scan).geometry)

    def read_grid(self) -> Grid:
        """Return the grid of a case that has one."""
        with redact_source_errors(self.scan, self.annotation):
            grid = read_grid(self.grid_file)
            open_scan(self.scan).check_same_geometry(self.annotation, grid.geometry)
        return grid

    def read_labels(self, merge_labels: bool, class_names: OrganNames | None = None) -> np.ndarray:
        """Return the (X, Y, Z) class numbers of a case with a label volume, in RAS order.

        Args:
            merge_labels: Whether all classes become 1.
            class_names: The result of `match_class_names` for the whole data set.
        """

        def decode_labels() -> np.ndarray:
            with redact_source_errors(self.scan, self.annotation):
                volume = read_label_volume(self.annotation, open_scan(self.scan), class_names, merge_labels)
            for flag in volume.flags:
                log.warning("%s: %s", self.annotation_label, flag)
            return volume.labels

        files = [*list_source_files(self.scan), *list_source_files(self.annotation)]
        return self.decode_cache.get_or_decode(files, (merge_labels, class_names or {}), decode_labels)


def find_cases(scans: Path, grids: Path | None = None, masks: Path | None = None) -> list[Case]:
    """Return the training cases, with exactly one of `grids` and `masks`. Unlabelled grids are left out."""
    if masks and not grids:
        return find_cases_with_labels(scans, masks)
    if masks or not grids:
        raise DotsegError("give either GRIDS or --masks LABELS")
    cases = find_cases_with_grids(scans, grids)
    grids_by_case = {case: _read_unchecked_grid(case) for case in cases}
    if not any(grid.labelled_point_count for grid in grids_by_case.values()):
        raise DotsegError(f"{grids}: no point has been looked at; label the grids first")
    blank_cases = [case for case in cases if grids_by_case[case].is_blank]
    warn_skipped_files([case.annotation_label for case in blank_cases], "none of its points has been looked at")
    return [case for case in cases if case not in blank_cases]


def _read_unchecked_grid(case: Case) -> Grid:
    with redact_source_errors(case.scan, case.annotation):
        return read_grid(case.grid_file)


def find_cases_with_grids(scans: Path, grids: Path) -> list[Case]:
    """Pair the scans under `scans` with the grid files under `grids`, by name."""
    return match_grids(find_scans([scans]), grids)


def match_grids(scans: Mapping[str, ScanSource], grids: Path) -> list[Case]:
    """Return the cases of those `scans` that have a grid file under `grids`."""
    grid_files = find_files([grids], GRID_SUFFIXES)
    sources, annotations = _match_annotations(scans, grid_files, "grid file", grids, require_all=False)
    return [Case(name, sources[name], annotation) for name, annotation in annotations.items()]


def find_cases_with_labels(scans: Path, labels: Path) -> list[Case]:
    """Pair the scans under `scans` with the label volumes under `labels`, by name."""
    sources, annotations = match_label_volumes(find_scans([scans], excluded_directories=(labels,)), labels)
    return [Case(name, sources[name], annotation) for name, annotation in annotations.items()]


def match_label_volumes(
    scans: Mapping[str, ScanSource], directory: Path, require_all: bool = False
) -> tuple[dict[str, ScanSource], dict[str, ScanSource]]:
    """Find the label volume of each scan: a file, or a directory with one mask per organ.

    Args:
        require_all: Whether a scan without a label volume is an error.

    Returns:
        The scans, with their sequence files grouped, and the label volumes by the scans' names.
    """
    volumes = find_label_volumes(directory)
    identifiers = PatientIdentifiers.merge(map(get_identifiers, scans.values()))
    with identifiers.redact_errors(path for source in volumes.values() for path in list_source_files(source)):
        volumes = rename_by_source_series(volumes, scans)
    volumes = group_organ_masks(volumes, [*scans, *build_scan_aliases(scans)])
    return _match_annotations(scans, volumes, "label volume", directory, require_all)


def _match_annotations(
    scans: Mapping[str, ScanSource],
    annotations: Mapping[str, ScanSource],
    kind: str,
    directory: Path,
    require_all: bool,
) -> tuple[dict[str, ScanSource], dict[str, ScanSource]]:
    scans = group_sequence_files(scans, annotations)
    identifiers = PatientIdentifiers.merge(map(get_identifiers, scans.values()))
    candidates = {name: _Candidate(source, identifiers) for name, source in annotations.items()}
    matches = match_files_by_name(
        scans,
        candidates,
        kind,
        identifiers.redact_path(directory),
        require_all=require_all,
        aliases=build_scan_aliases(scans),
    )
    return scans, {name: candidate.source for name, candidate in matches.items()}


@dataclass(frozen=True)
class _Candidate:
    """An annotation whose path is redacted in the messages about unmatched files."""

    source: ScanSource
    identifiers: PatientIdentifiers

    def __str__(self) -> str:
        return str(self.identifiers.redact_path(Path(str(self.source))))


def fingerprint_cases(cases: Sequence[Case]) -> str:
    """Return a digest of the names and contents of all files of `cases`, in order."""
    return fingerprint_files(
        path for case in cases for path in (*list_source_files(case.scan), *list_source_files(case.annotation))
    )


def encode_target(labels: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """Convert class numbers, 0 and `UNLABELLED` to target codes."""
    table = np.full(max(classes) + 2, BACKGROUND, np.uint8)
    table[list(classes)] = FIRST_CLASS + np.arange(len(classes))
    table[UNLABELLED] = UNKNOWN
    return table[labels]


def build_grid_target(grid: Grid, classes: Sequence[int], merge_labels: bool) -> np.ndarray:
    """Return the (X, Y, Z) target in RAS order, which is `UNKNOWN` except at the labelled points."""
    target = np.full(grid.geometry.shape, UNKNOWN, np.uint8)
    slices = np.moveaxis(target, grid.slice_axis, 0)
    for section in grid.sections:
        values = section.values.clip(max=1) if merge_labels else section.values
        slices[section.index][grid.compute_points_uv(section.offset)] = encode_target(values, classes)
    return grid.geometry.to_ras(target)


def list_correction_points(grid: Grid, classes: Sequence[int], merge_labels: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) RAS voxel indices and the (N,) target codes of the last correction at each voxel."""
    labels_by_voxel = {(x, y, z): min(label, 1) if merge_labels else label for x, y, z, label in grid.corrections}
    labels_by_voxel = {voxel: label for voxel, label in labels_by_voxel.items() if label in (MISS, *classes)}
    storage_to_ras = np.linalg.solve(grid.geometry.get_ras_geometry().affine, grid.geometry.affine)
    voxels = apply_affine(storage_to_ras, np.reshape(list(labels_by_voxel), (-1, 3))).round()
    return voxels, encode_target(np.array(list(labels_by_voxel.values()), int), classes)
