"""Options and output that several commands have in common."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_with_backup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run directory, an exported file, or for nuclei the word starter.")
]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 takes any free one.")]
WarmStartModel = Annotated[Path | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")]
RunDirectoryOption = Annotated[
    Path, typer.Option(metavar="RUN", help="The run directory. Repeating the command resumes it.")
]
OutputDirectoryOption = Annotated[Path, typer.Option(metavar="DIR", help="The directory for the results.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="YAML with the settings to change.")]
Minutes = Annotated[float | None, typer.Option(help="A wall-clock budget, which replaces the step counts.")]
Seed = Annotated[int | None, typer.Option(help="The random seed. The default is 0.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing output. Your own files are moved to replaced/.")
]
Devices = Annotated[int | None, typer.Option(min=1, help="The number of devices to use. The default is every GPU.")]
Groups = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A table with the columns name and group. A group is held out whole, or not at all."
    ),
]
ResultsDirectory = Annotated[Path, typer.Argument(metavar="RESULTS", help="The directory that predict wrote.")]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Leave this input out of the tables, now and in later commands. Repeatable."),
]
Include = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Undo --exclude for this input. Repeatable.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]


def print_scores(scores: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    """Print scores as JSON, or as an indented list without the curves and the per-input scores."""
    if as_json:
        typer.echo(json.dumps(scores))
        return
    for name, value in scores.items():
        if isinstance(value, int | float):
            typer.echo(f"{indent}{name:<31}{round(value, 4)}")
        elif isinstance(value, Mapping) and name != "curves" and not name.startswith("per_"):
            typer.echo(f"{indent}{name} {value.get('name', '')}".rstrip())
            print_scores(value, as_json, indent + "  ")


def check_plot_path(plot_path: Path | None, overwrite: bool) -> None:
    """Refuse a `--plot` path with an unsupported suffix or, without `overwrite`, one that is no Matplotlib figure."""
    if plot_path is None:
        return
    if plot_path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise DotsegError(f"{plot_path}: --plot writes .png, .pdf or .svg")
    if plot_path.exists() and not overwrite and b"matplotlib" not in plot_path.read_bytes().lower():
        raise DotsegError(
            f"{plot_path}: is not an earlier plot; choose another name, or pass --overwrite to move it to replaced/"
        )


def save_plot(plot_path: Path, figure: "Figure") -> None:
    """Save the figure of `--plot`, and keep a copy of a file that it replaces."""
    from dotseg.postprocess.plots import save_figure

    with write_with_backup(plot_path) as temporary_path:
        save_figure(temporary_path, figure)
