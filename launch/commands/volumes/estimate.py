"""`dotseg volume estimate`: Cavalieri volumes from labelled grids."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_with_backup
from dotseg.datamodules.tables import TextTable
from dotseg.launch.commands.volumes.grids import read_completed_grid
from dotseg.launch.runs.results import Row, write_rows
from dotseg.postprocess.volumes.cavalieri import Z_95, ErrorModel, compute_cavalieri_interval_ml, estimate_volume

_COLUMNS = (
    *("scan", "class", "name", "volume_ml", "low_ml", "high_ml", "ce"),
    *("hits", "sections", "points", "touches_edge", "flags", "assisted_by"),
)


def estimate_grid_volumes(name: str, path: Path, error_model: ErrorModel) -> list[dict[str, Any]]:
    """Return one estimate per class of a completely labelled grid file."""
    grid = read_completed_grid(path)
    aids = {"suggestions": grid.suggested, "outline": grid.outline_shown}
    return [
        {
            "scan": name,
            "class": label,
            "name": grid.names.get(label, ""),
            **asdict(estimate_volume(grid, label, error_model)),
            "points": grid.labelled_point_count,
            "assisted_by": " and ".join(aid for aid, is_used in aids.items() if is_used),
        }
        for label in grid.classes
    ]


def describe_estimate(estimate: Mapping[str, Any]) -> str:
    """Return an estimate as one line for the terminal."""
    organ = estimate["name"] or f"class {estimate['class']}"
    precision = "with no confidence interval"
    if estimate["ce"] is not None:
        margin_ml = Z_95 * estimate["ce"] * estimate["volume_ml"]
        precision = f"± {margin_ml:.3g} (95%), CE {estimate['ce']:.3f}"
    evidence = f"from {estimate['hits']} hits on {estimate['sections']} sections"
    if estimate["assisted_by"]:
        evidence += f", labelled with {estimate['assisted_by']} in view"
    line = f"{estimate['scan']}, {organ}: {estimate['volume_ml']:.4g} mL {precision}, {evidence}"
    return f"{line}; {estimate['flags']}" if estimate["flags"] else line


def write_estimates(
    path: Path, estimates: Sequence[Mapping[str, Any]], errors: Mapping[str, str], overwrite: bool
) -> None:
    """Write the estimates as a CSV file, with a row for each grid that failed. A copy is kept of a differing file.

    Args:
        errors: The error messages by scan name.
        overwrite: Whether to replace a file that is not an earlier table of estimates.
    """
    if path.exists() and not overwrite and not _is_estimates_table(path):
        raise DotsegError(
            f"{path}: is there already, and is no table of estimates; choose another name, "
            "or pass --overwrite to move it to replaced/"
        )
    rows = [_format_estimate_row(estimate) for estimate in estimates]
    rows += [{"scan": name, "flags": f"failed: {message}"} for name, message in errors.items()]
    with write_with_backup(path) as temporary_path:
        write_rows(temporary_path, _COLUMNS, rows)


def _is_estimates_table(path: Path) -> bool:
    try:
        TextTable(path, [("scan", "volume ml", "hits")])
    except DotsegError:
        return False
    return True


def _format_estimate_row(estimate: Mapping[str, Any]) -> Row:
    volume_ml = estimate["volume_ml"]
    row = {column: str(value) for column, value in estimate.items()}
    row |= {"volume_ml": f"{volume_ml:.6g}", "ce": "", "touches_edge": row["touches_edge"].lower()}
    if estimate["ce"] is not None:
        interval_ml = compute_cavalieri_interval_ml(volume_ml, estimate["ce"])
        row["low_ml"], row["high_ml"] = (f"{bound_ml:.4g}" for bound_ml in interval_ml)
        row["ce"] = f"{estimate['ce']:.4f}"
    return row
