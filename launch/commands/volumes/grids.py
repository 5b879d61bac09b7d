"""`dotseg volume grid`: a point grid for each scan, blank or filled from a label volume."""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_text
from dotseg.core.fingerprints import compute_file_digest, fingerprint_files
from dotseg.core.settings import Settings
from dotseg.core.volumes.grid import MISS, UNLABELLED, Grid, generate_grid
from dotseg.core.volumes.organs import MAX_LABEL, OrganNames, merge_organ_names, parse_organ_names
from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES, get_grid_path, read_grid, serialise_grid
from dotseg.datamodules.volumes.label_volumes import check_mask_values, match_class_names, read_label_volume
from dotseg.datamodules.volumes.scans import Scan, open_scan
from dotseg.datamodules.volumes.sources import (
    ScanSource,
    get_former_names,
    list_source_files,
    make_source_row,
    redact_source_errors,
)
from dotseg.launch.commands.batches import process_inputs
from dotseg.launch.runs.migrations import migrate_output_directory
from dotseg.launch.runs.results import OutputDirectory, ResultRecord, open_output_directory, write_rows

log = logging.getLogger("dotseg")
SOURCES_FILE = "sources.csv"
_SOURCE_COLUMNS = ("scan", "source", "series")
_COMMAND = "volume grid"
_GRID_PATTERN = "{}" + GRID_SUFFIXES[0]


class GridSettings(Settings):
    """The options of `volume grid`. Exactly one of `stride`, in voxels, and `spacing_mm` must be given."""

    stride: PositiveInt | None = None
    spacing_mm: PositiveFloat | None = None
    every: PositiveInt = 1
    axis: Literal[0, 1, 2] | None = None
    classes: Annotated[str, Field(coerce_numbers_to_str=True)] = "1"  # a count, or names
    merge_labels: bool = False
    seed: NonNegativeInt = 0

    @property
    def names(self) -> OrganNames:
        """The class names by label. Empty if `classes` is a count."""
        return {} if self.classes.isdecimal() else parse_organ_names(self.classes)

    @property
    def class_labels(self) -> tuple[int, ...]:
        """The classes of a blank grid."""
        if self.classes.isdecimal() and not 0 < int(self.classes) <= MAX_LABEL:
            raise DotsegError(f"--classes is {self.classes}; give a count from 1 to {MAX_LABEL}, or names")
        return tuple(sorted(self.names) or range(1, int(self.classes) + 1))


def write_grids(
    scans: Mapping[str, ScanSource],
    masks: Mapping[str, ScanSource] | None,
    output_directory: Path,
    settings: GridSettings,
    overwrite: bool = False,
) -> None:
    """Write a grid file for each scan, and sources.csv. A labelled grid with the requested spacing is kept.

    Args:
        masks: The label volumes to fill the grids from, by scan name.
        overwrite: Whether to replace labelled grids, which are then set aside.

    Raises:
        DotsegError: After the other scans are finished, if one is unreadable or has a labelled grid of another spacing.
    """
    if (settings.stride is None) == (settings.spacing_mm is None):
        raise DotsegError("give either --stride or --spacing-mm")
    if len(settings.class_labels) > 1 and settings.names and settings.merge_labels:
        raise DotsegError("--merge-labels leaves one class, so --classes takes one name")
    class_names: OrganNames = {}
    if masks and not settings.merge_labels:
        class_names = match_class_names(list(masks.values()), settings.names)
        check_mask_values(list(masks.values()), class_names)

    def create_grid(name: str, scan: Scan) -> Grid:
        return make_grid(name, scan, masks[name] if masks else None, settings, class_names)

    _write_grid_directory(scans, output_directory, create_grid, overwrite)


def write_correction_files(
    scans: Mapping[str, ScanSource], output_directory: Path, classes: tuple[int, ...], names: OrganNames
) -> None:
    """Give each scan without a grid file one that has no sections, to hold corrections of a predicted mask."""

    def create_grid(_name: str, scan: Scan) -> Grid:
        return Grid(scan.geometry, scan.geometry.infer_slice_axis(), (1, 1), 1, classes, names=names)

    new_scans = {name: source for name, source in scans.items() if not get_grid_path(output_directory, name).exists()}
    if new_scans:
        _write_grid_directory(new_scans, output_directory, create_grid, overwrite=False)


def _write_grid_directory(
    scans: Mapping[str, ScanSource], output_directory: Path, create_grid: Callable[[str, Scan], Grid], overwrite: bool
) -> None:
    def write_grid(results: OutputDirectory, name: str, source: ScanSource) -> None:
        with redact_source_errors(source):
            scan = open_scan(source)
            grid = create_grid(name, scan)
            fingerprint = fingerprint_files(list_source_files(source))
        for flag in scan.flags:
            log.warning("%s: %s", source, flag)
        rows = {SOURCES_FILE: [make_source_row(name, source)]}
        _commit_grid(results, ResultRecord(name, _COMMAND, input_fingerprint=fingerprint, rows=rows), grid, overwrite)

    with open_output_directory(output_directory, _COMMAND, [SOURCES_FILE]) as results:
        migrate_output_directory(output_directory)
        results.read_records()  # which refuses another command's directory
        results.check_file_names((), (), (), overwrite)
        try:
            for former_name, name in get_former_names(scans).items():
                results.rename_scan(former_name, name, [_GRID_PATTERN])
            process_inputs(scans, f"Writing {len(scans)} grid files", partial(write_grid, results))
        finally:
            with results.open_summary_transaction() as directory:
                write_sources_table(directory, results.read_records().values())


def write_sources_table(directory: Path, records: Iterable[ResultRecord]) -> None:
    """Write sources.csv, which leads from each scan's name to its files."""
    rows = [row for record in records for row in record.rows.get(SOURCES_FILE, ())]
    write_rows(directory / SOURCES_FILE, _SOURCE_COLUMNS, rows)


def _commit_grid(results: OutputDirectory, record: ResultRecord, grid: Grid, overwrite: bool) -> None:
    file = _GRID_PATTERN.format(record.name)
    path = results.path / file
    text = serialise_grid(grid)
    digest = hashlib.sha256(text.encode()).hexdigest()
    record.details = {"generated_digest": digest}
    existing_digest = compute_file_digest(path) if path.exists() else digest
    existing_grid = None if overwrite or existing_digest == digest else _read_existing_grid(path)
    if existing_grid is None or existing_grid.is_blank:
        with results.open_transaction(record) as directory:
            write_text(directory / file, text)
        return

    if not existing_grid.labelled_point_count and _can_inherit_corrections(grid, existing_grid):
        write_text(path, serialise_grid(replace(grid, corrections=existing_grid.corrections)))
        results.save_record(replace(record, user_files={file: compute_file_digest(path)}))
        return

    previous = results.read_record(record.name) or ResultRecord(record.name, _COMMAND)
    is_repeated = previous.details.get("generated_digest") == digest
    if grid.sections and not is_repeated and (grid.labelled_point_count or not _has_same_layout(existing_grid, grid)):
        raise DotsegError(
            f"{path}: holds labelled points, and differs from the grid of this scan and these options; repeat the "
            "original options, choose another --out, or pass --overwrite to move it to replaced/"
        )
    if previous.input_fingerprint not in ("", record.input_fingerprint):
        log.warning("%s: is kept, although its scan has changed since it was labelled; check its labels", path)
    elif not grid.labelled_point_count and not set(grid.classes) <= set(existing_grid.classes):
        log.warning("%s: holds labelled points, so it keeps its classes %s", path, list(existing_grid.classes))
    results.save_record(replace(record, user_files={file: existing_digest}))


def _read_existing_grid(path: Path) -> Grid:
    try:
        return read_grid(path)
    except DotsegError as error:
        raise DotsegError(f"{error}; repair it, or pass --overwrite to move it to replaced/") from error


def _has_same_layout(grid: Grid, other: Grid) -> bool:
    """Compare all but the random offsets, which change with a scan's name and are equally valid under any seed."""
    layouts = {(each.slice_axis, each.stride_uv, each.slice_step) for each in (grid, other)}
    return len(layouts) == 1 and _has_same_voxels(grid, other)


def _can_inherit_corrections(grid: Grid, previous: Grid) -> bool:
    """Return whether the corrections of `previous` would denote the same voxels and organs in `grid`."""
    labels = {correction.label for correction in previous.corrections} - {MISS}
    is_renamed = any(previous.names[label] != grid.names.get(label) for label in labels & previous.names.keys())
    return labels <= set(grid.classes) and not is_renamed and _has_same_voxels(grid, previous)


def _has_same_voxels(grid: Grid, other: Grid) -> bool:
    return grid.geometry.shape == other.geometry.shape and np.allclose(
        grid.geometry.affine, other.geometry.affine, atol=1e-3
    )


def make_grid(
    name: str, scan: Scan, mask: ScanSource | None, settings: GridSettings, class_names: OrganNames | None = None
) -> Grid:
    """Generate a scan's grid. Its offsets depend only on the seed and `name`, so other scans do not change them.

    Args:
        mask: The label volume to fill the grid from. Without one the grid is blank.
        class_names: The numbering of the named classes that all masks share.
    """
    geometry = scan.geometry
    axis = geometry.infer_slice_axis() if settings.axis is None else settings.axis
    stride_u, stride_v = (
        settings.stride or max(round((settings.spacing_mm or 0) / pixel_mm), 1)
        for pixel_mm in np.delete(geometry.spacing_mm, axis).tolist()
    )
    if np.any(np.delete(geometry.shape, axis) < (stride_u, stride_v)) or geometry.shape[axis] < settings.every:
        raise DotsegError(f"{scan.source}: has shape {geometry.shape}, which is smaller than one cell of this grid")
    rng = np.random.default_rng([settings.seed, zlib.crc32(name.encode())])
    grid = generate_grid(geometry, axis, (stride_u, stride_v), settings.every, rng)
    if mask is None:
        return replace(grid, classes=settings.class_labels, names=settings.names)
    volume = read_label_volume(mask, scan, class_names or {}, settings.merge_labels)
    for flag in volume.flags:
        log.warning("%s: %s", mask, flag)
    names = merge_organ_names({"--classes": settings.names, mask: {} if settings.merge_labels else volume.names})
    classes = tuple(sorted({*volume.classes, *settings.names})) or (1,)
    grid = grid.fill_from_labels(geometry.from_ras(volume.labels), classes)
    return replace(grid, names={label: names[label] for label in classes if label in names})


def read_completed_grid(path: Path) -> Grid:
    """Read a grid file, and raise `DotsegError` if any of its points is unlabelled."""
    grid = read_grid(path)
    if not grid.sections:
        raise DotsegError(f"{path}: holds corrections, and no grid; lay one with `dotseg volume grid`")
    if unlabelled_count := grid.count_points(UNLABELLED):
        first_index = next(section.index for section in grid.sections if UNLABELLED in section.values)
        raise DotsegError(
            f"{path}: {unlabelled_count} points have not been looked at, the first on slice {first_index}"
        )
    return grid
