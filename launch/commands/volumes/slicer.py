"""`dotseg volume to-slicer` and `from-slicer`: exchanging grids with 3D Slicer as point lists."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_atomically, write_json, write_text, write_with_backup
from dotseg.core.volumes.grid import UNLABELLED
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.datamodules.volumes.markups import MARKUP_SUFFIXES, apply_markups, to_markups
from dotseg.launch.commands.batches import process_inputs


def export_grids(grids: Mapping[str, Path], output_directory: Path, overwrite: bool) -> None:
    """Write each grid as a point list.

    Args:
        overwrite: Whether to replace a point list with other content, of which a copy is then kept.
    """

    def export_grid(name: str, grid_path: Path) -> None:
        path = output_directory / f"{name}{MARKUP_SUFFIXES[0]}"
        with write_with_backup(path) as temporary_path:
            write_json(temporary_path, to_markups(read_grid(grid_path), grid_path), indent=None)
            if path.exists() and not overwrite and path.read_bytes() != temporary_path.read_bytes():
                raise DotsegError(
                    f"{path}: exists, and may hold labels that {grid_path.name} lacks; import them with from-slicer, "
                    "choose another --out, or pass --overwrite to move it to replaced/"
                )

    process_inputs(grids, f"Writing {len(grids)} point lists", export_grid)


def import_markups(
    markups: Mapping[str, Path], grids: Mapping[str, Path], rest_are_misses: bool, overwrite: bool
) -> None:
    """Fill each grid from the point list of the same name. A copy is kept of a grid that already had labels.

    Args:
        rest_are_misses: Whether the points that remain unlabelled become misses.
        overwrite: Whether labelled points may change.
    """

    def fill_grid(name: str, markup_path: Path) -> None:
        grid = read_grid(grids[name])
        filled_grid = apply_markups(grid, markup_path, rest_are_misses)
        changed_count = sum(
            np.count_nonzero((old.values != UNLABELLED) & (old.values != new.values))
            for old, new in zip(grid.sections, filled_grid.sections, strict=True)
        )
        if changed_count and not overwrite:
            raise DotsegError(
                f"{markup_path}: would change {changed_count} labelled points of {grids[name]}; "
                "pass --overwrite, which keeps the present grid in replaced/"
            )
        write_file = write_with_backup if grid.labelled_point_count else write_atomically
        with write_file(grids[name]) as temporary_path:
            write_text(temporary_path, serialise_grid(filled_grid))

    process_inputs(markups, f"Reading {len(markups)} point lists", fill_grid)
