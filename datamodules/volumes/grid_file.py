"""The grid file: one small JSON file per scan. docs/formats.md describes it."""

import json
import math
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.volumes.geometry import Geometry
from dotseg.core.volumes.grid import MISS, UNLABELLED, Correction, Grid, Section
from dotseg.core.volumes.organs import MAX_LABEL
from dotseg.datamodules.volumes.scans import MAX_VOXELS

GRID_SUFFIXES = (".grid.json",)
FORMAT_VERSION = 3
_AffineRow = tuple[float, float, float, float]


class _SectionRecord(BaseModel):
    index: NonNegativeInt
    offset: tuple[NonNegativeInt, NonNegativeInt]
    runs: list[tuple[Annotated[int, Field(ge=0)] | None, PositiveInt]]
    suggested: bool = False
    outline_shown: bool = False


class GridRecord(BaseModel):
    """The fields of a grid file."""

    format: Literal["dotseg-grid"]
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    affine: tuple[_AffineRow, _AffineRow, _AffineRow, _AffineRow]
    slice_axis: Literal[0, 1, 2]
    stride: tuple[PositiveInt, PositiveInt]
    slice_step: PositiveInt
    classes: list[Annotated[int, Field(ge=1, le=MAX_LABEL)]]
    names: dict[int, str] = {}
    corrections: list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt]] = []
    sections: list[_SectionRecord]


def get_grid_path(directory: Path, name: str) -> Path:
    """Return the path of the grid file of the scan `name`."""
    return directory / f"{name}{GRID_SUFFIXES[0]}"


def serialise_grid(grid: Grid) -> str:
    """Return the JSON text of a grid file, with one line per section."""
    header_fields = {
        "format": "dotseg-grid",
        "version": _get_required_version(grid),
        "shape": grid.geometry.shape,
        "affine": grid.geometry.affine.tolist(),
        "slice_axis": grid.slice_axis,
        "stride": grid.stride_uv,
        "slice_step": grid.slice_step,
        "classes": grid.classes,
        **({"names": grid.names} if grid.names else {}),
        **({"corrections": grid.corrections} if grid.corrections else {}),
    }
    sections = (
        {
            "index": section.index,
            "offset": section.offset,
            **({"suggested": True} if section.suggested else {}),
            **({"outline_shown": True} if section.outline_shown else {}),
            "runs": _encode_run_lengths(section.values),
        }
        for section in grid.sections
    )
    lines = ",\n".join(f"  {json.dumps(section, separators=(',', ':'))}" for section in sections)
    fields = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in header_fields.items())
    return f'{{\n{fields} "sections": [\n{lines}\n ]\n}}\n'


def _get_required_version(grid: Grid) -> int:
    """Return the oldest format version that holds all of `grid`, so that older releases read it where they can."""
    if grid.corrections or grid.outline_shown or not grid.sections:
        return 3
    return 2 if grid.names or grid.suggested else 1


def _encode_run_lengths(values: np.ndarray) -> list[tuple[int | None, int]]:
    starts = np.flatnonzero(np.diff(values, prepend=UNLABELLED - 1))
    pairs = zip(values[starts].tolist(), np.diff(starts, append=len(values)).tolist(), strict=True)
    return [(None if value == UNLABELLED else value, length) for value, length in pairs]


def read_grid(path: Path) -> Grid:
    """Read and validate a grid file of any version.

    Raises:
        DotsegError: If it is malformed, inconsistent or of a newer version.
    """
    record = read_grid_record(path)
    with wrap_read_errors(path, "a grid file"):
        return _parse_grid_record(record)


def read_grid_record(path: Path) -> GridRecord:
    """Read a grid file's fields, without decoding its points or checking them against each other."""
    with wrap_read_errors(path, "a grid file"):
        content = json.loads(path.read_bytes())
        if content.get("version", 0) > FORMAT_VERSION:
            raise DotsegError(f"{path}: was written by a newer dotseg; upgrade to read it")
        try:
            return GridRecord.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from None


def _parse_grid_record(record: GridRecord) -> Grid:
    geometry = Geometry(record.shape, np.array(record.affine))
    if math.prod(record.shape) > MAX_VOXELS or not 0 < geometry.voxel_ml < math.inf:
        raise ValueError("its shape is past the limit, or its affine gives the voxels no volume")
    definition = (geometry, record.slice_axis, record.stride, record.slice_step, tuple(sorted(set(record.classes))))
    blank_grid = Grid(*definition)
    indices = [section.index for section in record.sections]
    slice_count = record.shape[record.slice_axis]
    if indices and indices != list(range(indices[0] % record.slice_step, slice_count, record.slice_step)):
        raise ValueError("a section is missing or out of order, which would give a wrong volume")
    names = {label: name.strip() for label, name in record.names.items() if name.strip()}
    sections = tuple(_parse_section_record(section, blank_grid) for section in record.sections)
    for *indices, label in record.corrections:
        if np.greater_equal(indices, record.shape).any() or label not in (MISS, *record.classes):
            raise ValueError(f"the correction {[*indices, label]} is outside `shape`, or its value is not in `classes`")
    return Grid(*definition, sections, names, tuple(map(Correction._make, record.corrections)))


def _parse_section_record(record: _SectionRecord, grid: Grid) -> Section:
    values = [UNLABELLED if value is None else value for value, _ in record.runs]
    lengths = [length for _, length in record.runs]
    if any(offset >= stride for offset, stride in zip(record.offset, grid.stride_uv, strict=True)):
        raise ValueError(f"the offset of section {record.index} is not below the stride")
    point_count = len(grid.compute_points_uv(record.offset)[0])
    if sum(lengths) != point_count:
        raise ValueError(f"section {record.index} has {sum(lengths)} values for {point_count} points")
    if unknown_values := set(values) - {UNLABELLED, MISS, *grid.classes}:
        raise ValueError(f"section {record.index} has the value {min(unknown_values)}, which is not in `classes`")
    point_values = np.repeat(np.array(values, np.int32), lengths)
    return Section(record.index, record.offset, point_values, record.suggested, record.outline_shown)
