"""The `dotseg` command. Each command imports its dependencies lazily, so that `--help` starts quickly."""

import gc
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dotseg import __version__
from dotseg.core.errors import DotsegError
from dotseg.core.progress import configure_logging
from dotseg.launch.cli import experiments, nuclei, volume
from dotseg.launch.cli.options import Model, Overwrite
from dotseg.launch.distributed.launcher import get_launcher_rank

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(nuclei.app, name="nuclei")
app.add_typer(volume.app, name="volume")
app.add_typer(experiments.app)


def _show_version(requested: bool) -> None:
    if requested:
        typer.echo(__version__)
        raise typer.Exit


@app.callback(epilog="Example: dotseg demo")
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train medical segmentation models from dots instead of outlines."""


@app.command("export", epilog="Example: dotseg export run --out model.dotseg")
def export_model_file(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The model file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Export a model as a single file for sharing. It holds no image, file name or path."""
    from dotseg.launch.commands.export import export_model

    export_model(model, out, overwrite)
    typer.echo(f"The model is in {out}")


@app.command("doctor", epilog="Example: dotseg doctor")
def check_installation() -> None:
    """Show versions and devices, and test the operations that training needs."""
    from dotseg.launch.cli.doctor import run_diagnostics

    failure_count = 0
    for has_passed, line in run_diagnostics():
        typer.echo(line)
        if not has_passed:
            failure_count += 1
    if failure_count:
        raise DotsegError(f"{failure_count} of the checks above failed")


@app.command("dashboards", epilog="Example: dotseg dashboards --entity my-lab")
def save_dashboards(
    entity: Annotated[
        str | None, typer.Option(metavar="NAME", help="A W&B team. The default is your account's entity.")
    ] = None,
    project: Annotated[str, typer.Option(metavar="NAME", help="The project that the runs log to.")] = "dotseg",
) -> None:
    """Create a Weights & Biases dashboard for each experiment: clicks against masks, or Dice against stride."""
    from dotseg.launch.experiments.dashboards import create_dashboards

    lines = [f"{name}: {url}" for name, url in create_dashboards(entity, project)]
    typer.echo("\n".join(lines) or f"No experiment has results in {project} yet; repeat this when one has")


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    configure_logging()
    try:
        _run_on_current_rank(partial(app, args, prog_name="dotseg"))
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except (DotsegError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        return 1
    except ImportError as error:
        if not re.search(r"lib(GL|xcb|gthread|glib)", str(error)):
            raise
        typer.echo(f"error: {error}. Run: pip install --force-reinstall --no-deps opencv-python-headless", err=True)
        return 1
    return 0


def _run_on_current_rank(command: Callable[[], None]) -> None:
    """Under an external launcher such as torchrun, rank 0 runs `command` and the other ranks serve its tasks."""
    if (rank := get_launcher_rank()) is None:
        return command()
    from dotseg.launch.distributed import ranks

    if rank:
        return ranks.run_worker_loop()
    with ranks.join_as_main_rank():
        return command()


def run() -> None:
    """Run the console script, and exit with its status."""
    # The libraries create about a million long-lived objects, which the default threshold would scan repeatedly.
    gc.set_threshold(100_000, 50, 100)
    status = main()
    gc.freeze()
    sys.exit(status)
