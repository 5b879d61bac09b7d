"""`dotseg volume ...`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dotseg.core.allocator import request_huge_pages
from dotseg.core.errors import DotsegError
from dotseg.launch.cli.evaluation import EvaluationReport, show_evaluation
from dotseg.launch.cli.options import (
    AsJson,
    ConfigFile,
    Devices,
    Exclude,
    Groups,
    Include,
    Minutes,
    Model,
    OutputDirectoryOption,
    Overwrite,
    Port,
    ResultsDirectory,
    RunDirectoryOption,
    Seed,
    WarmStartModel,
    check_plot_path,
    save_plot,
)

app = typer.Typer(
    no_args_is_help=True,
    help="Organs in CT or MRI, from point grids.",
    epilog="Example: dotseg volume train scans grids --out run",
)
Scans = Annotated[
    Path, typer.Argument(metavar="SCANS", help="A directory of NIfTI, NRRD or MetaImage files, or a DICOM export.")
]
MergeLabels = Annotated[bool, typer.Option("--merge-labels", help="Treat every class as class 1.")]
Network = Annotated[str | None, typer.Option(metavar="NAME", help="default, or paper (for CT).")]


@app.command(epilog="Example: dotseg volume grid scans --spacing-mm 15 --every 3 --out grids")
def grid(
    scans: Scans,
    out: Annotated[Path, typer.Option(metavar="GRIDS", help="The directory for the grid files.")],
    stride: Annotated[int | None, typer.Option(help="The distance between points, in the scan's pixels.")] = None,
    spacing_mm: Annotated[float | None, typer.Option(help="That distance in mm, rounded to whole pixels.")] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Use every N-th slice, from a random first one.")] = 1,
    axis: Annotated[
        int | None, typer.Option(help="The file's slice axis, 0 to 2. Default: thickest, or axial.")
    ] = None,
    classes: Annotated[
        str, typer.Option(metavar="NAMES", help="As in liver,spleen or 6=liver,1=spleen; or how many there are.")
    ] = "1",
    from_masks: Annotated[Path | None, typer.Option(metavar="LABELS", help="Fill the grids from these.")] = None,
    merge_labels: MergeLabels = False,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Lay a point grid on each scan, blank or filled from label volumes. Repeating it keeps the labelled grids."""
    from dotseg.datamodules.volumes.cases import match_label_volumes
    from dotseg.datamodules.volumes.sequences import group_sequence_files
    from dotseg.datamodules.volumes.sources import find_scans
    from dotseg.launch.commands.volumes.grids import GridSettings, write_grids
    from dotseg.launch.config.base import load_config

    options: dict[str, Any] = {"stride": stride, "spacing_mm": spacing_mm, "every": every, "axis": axis}
    settings = load_config(GridSettings, **options, classes=classes, merge_labels=merge_labels, seed=seed)
    files = find_scans([scans], excluded_directories=(from_masks,))
    masks = None
    if from_masks:
        files, masks = match_label_volumes(files, from_masks, require_all=True)
    else:
        files = group_sequence_files(files)
    write_grids(files, masks, out, settings, overwrite)
    typer.echo(f"The grids are in {out}")


@app.command(epilog="Example: dotseg volume annotate scans grids")
def annotate(
    scans: Scans,
    grids: Annotated[Path, typer.Argument(metavar="GRIDS", help="The directory that the grid command wrote.")],
    start: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Let this model suggest labels.")
    ] = None,
    port: Port = None,
) -> None:
    """Label grids in a browser. Every change is saved at once."""
    from dotseg.launch.annotate.grid_command import annotate_grids

    annotate_grids(scans, grids, start, port, typer.echo)


@app.command(epilog="Example: dotseg volume correct run new_scans --out points")
def correct(
    run: Model,
    scans: Scans,
    out: Annotated[Path, typer.Option(metavar="GRIDS", help="The directory for the clicks. It may hold grids.")],
    port: Port = None,
) -> None:
    """Correct a model's masks by clicks in a browser, on scans that need no grid. `predict --grids` applies them."""
    from dotseg.datamodules.volumes.sequences import group_sequence_files
    from dotseg.datamodules.volumes.sources import find_scans
    from dotseg.launch.annotate.grid_command import annotate_grids
    from dotseg.launch.commands.volumes.grids import write_correction_files
    from dotseg.launch.runs.loading import open_volume_model

    plan = open_volume_model(run).plan
    write_correction_files(group_sequence_files(find_scans([scans])), out, plan.classes, plan.names)
    annotate_grids(scans, out, run, port, typer.echo)


@app.command(epilog="Example: dotseg volume to-slicer grids --out markups")
def to_slicer(
    grids: Annotated[Path, typer.Argument(metavar="GRIDS", help="A grid file, or a directory of them.")],
    out: OutputDirectoryOption,
    overwrite: Overwrite = False,
) -> None:
    """Write grids as 3D Slicer point lists, in which a selected point is a hit."""
    from dotseg.datamodules.directories import find_files
    from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES
    from dotseg.launch.commands.volumes.slicer import export_grids

    export_grids(find_files([grids], GRID_SUFFIXES), out, overwrite)
    typer.echo(f"The point lists are in {out}")


@app.command(epilog="Example: dotseg volume from-slicer markups grids --rest-are-misses")
def from_slicer(
    markups: Annotated[Path, typer.Argument(metavar="MARKUPS", help="A .mrk.json file, or a directory of them.")],
    grids: Annotated[Path, typer.Argument(metavar="GRIDS", help="The directory with the grids to fill.")],
    rest_are_misses: Annotated[bool, typer.Option("--rest-are-misses", help="Every point was looked at.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also change labelled points. The present grid is kept in replaced/.")
    ] = False,
) -> None:
    """Fill grids from 3D Slicer point lists of the same names."""
    from dotseg.datamodules.directories import find_files
    from dotseg.datamodules.pairing import match_files_by_name
    from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES
    from dotseg.datamodules.volumes.markups import MARKUP_SUFFIXES
    from dotseg.launch.commands.volumes.slicer import import_markups
    from dotseg.launch.runs.locks import lock_directory

    files = find_files([markups], MARKUP_SUFFIXES)
    grid_files = match_files_by_name(files, find_files([grids], GRID_SUFFIXES), "grid", grids, require_all=True)
    with lock_directory(grids if grids.is_dir() else grids.parent):
        import_markups(files, grid_files, rest_are_misses, overwrite)
    typer.echo(f"The grids in {grids} are filled")


@app.command(epilog="Example: dotseg volume estimate grids --out volumes.csv")
def estimate(
    grids: Annotated[Path, typer.Argument(metavar="GRIDS", help="A labelled grid file, or a directory of them.")],
    shape_factor: Annotated[
        float | None, typer.Option(help="A section's perimeter over its root area. The default is 5.")
    ] = None,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="organ (the default), rough or smooth.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="CSV", help="Also write the estimates into this file.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Estimate each organ's volume, with its coefficient of error, from grids alone."""
    from dotseg.datamodules.directories import find_files
    from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES
    from dotseg.launch.commands.batches import collect_input_errors, raise_for_failures, remove_directory_names
    from dotseg.launch.commands.volumes.estimate import describe_estimate, estimate_grid_volumes, write_estimates
    from dotseg.launch.config.base import load_config
    from dotseg.postprocess.volumes.cavalieri import ErrorModel

    error_model = load_config(ErrorModel, shape_factor=shape_factor, profile=profile)
    files = find_files([grids], GRID_SUFFIXES)
    estimates: list[dict[str, Any]] = []
    errors = collect_input_errors(
        files,
        f"Reading {len(files)} grids",
        lambda name, path: estimates.extend(estimate_grid_volumes(name, path, error_model)),
    )
    typer.echo(json.dumps(estimates) if as_json else "\n".join(map(describe_estimate, estimates)))
    if out:
        causes = {name: remove_directory_names(errors[name], files[name], name, [files[name]]) for name in errors}
        write_estimates(out, estimates, causes, overwrite)
    raise_for_failures([files[name] for name in errors], len(files))


@app.command(epilog="Example: dotseg volume train scans grids --out run --minutes 10")
def train(
    scans: Scans,
    out: RunDirectoryOption,
    grids: Annotated[
        Path | None, typer.Argument(metavar="GRIDS", help="A directory with a grid file per scan.")
    ] = None,
    masks: Annotated[Path | None, typer.Option(metavar="LABELS", help="Label volumes to use instead of grids.")] = None,
    merge_labels: MergeLabels = False,
    supervision: Annotated[
        str | None, typer.Option(metavar="NAME", help="points (the default), filled, fixed-padding or random-padding.")
    ] = None,
    network: Network = None,
    classes: Annotated[
        str | None, typer.Option(metavar="NAMES", help="As in liver,spleen or 6=liver,1=spleen.")
    ] = None,
    folds: Annotated[int | None, typer.Option(metavar="K", help="Cross-validate by patient first.")] = None,
    start: WarmStartModel = None,
    groups: Groups = None,
    config: ConfigFile = None,
    minutes: Minutes = None,
    seed: Seed = None,
) -> None:
    """Train a model from point grids, or a fully supervised baseline from masks."""
    from dotseg.launch.config.base import load_config
    from dotseg.launch.config.volumes import VolumeConfig
    from dotseg.launch.runs.stage import Stage
    from dotseg.launch.train.volumes.pipeline import describe_training_result, train_on_files

    options: dict[str, Any] = {"merge_labels": merge_labels or None, "supervision": supervision, "network": network}
    settings = load_config(VolumeConfig, config, **options, classes=classes, folds=folds, minutes=minutes, seed=seed)
    train_on_files(scans, grids, masks, out, settings, groups, start)
    for line in describe_training_result(Stage(out / "model").record["result"]):
        typer.echo(line)
    typer.echo(f"The run is in {out}; see its report.html")


@app.command(epilog="Example: dotseg volume predict run new_scans --out results")
def predict(
    run: Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Scans, or directories of them.")],
    out: OutputDirectoryOption,
    grids: Annotated[
        Path | None, typer.Option("--grids", metavar="GRIDS", help="Obey the points and corrections in these files.")
    ] = None,
    exclude: Exclude = None,
    include: Include = None,
    devices: Devices = None,
    overwrite: Overwrite = False,
) -> None:
    """Segment scans: a mask on each one's voxel grid, and a table of volumes in mL.

    Repeating the command skips the finished scans, and measures the masks that you have corrected.
    """
    from dotseg.core.hardware import Hardware
    from dotseg.datamodules.volumes.sources import find_scans
    from dotseg.launch.commands.cohorts import Selection
    from dotseg.launch.commands.volumes.predict import predict_scans

    request_huge_pages()
    scans = find_scans(inputs, excluded_directories=(out,))
    predict_scans(run, scans, out, overwrite, Hardware(devices=devices), Selection(exclude or (), include or ()), grids)
    typer.echo(f"The results are in {out}; see its report.html and volumes.csv")


@app.command(epilog="Example: dotseg volume fill scans grids --out results")
def fill(
    scans: Scans,
    grids: Annotated[Path, typer.Argument(metavar="GRIDS", help="The labelled grids.")],
    out: OutputDirectoryOption,
    model: Annotated[
        Path | None, typer.Option("--model", metavar="MODEL", help="Use this model's prediction as the prior.")
    ] = None,
    exclude: Exclude = None,
    include: Include = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn each labelled grid into a mask that agrees with all of its points. It needs no training."""
    from dotseg.launch.commands.cohorts import Selection
    from dotseg.launch.commands.volumes.fill import fill_grids

    fill_grids(scans, grids, out, model, overwrite, Selection(exclude or (), include or ()))
    typer.echo(f"The results are in {out}; see its report.html and volumes.csv")


@app.command(epilog="Example: dotseg volume measure results --exclude scan7")
def measure(results: ResultsDirectory, exclude: Exclude = None, include: Include = None) -> None:
    """Update the table, overlays and report from a corrected NAME.nii.gz, NAME.seg.nrrd or NAME.seg.dcm."""
    from dotseg.launch.commands.cohorts import Selection
    from dotseg.launch.commands.volumes.measure import measure_results

    measure_results(results, Selection(exclude or (), include or ()))
    typer.echo(f"The results are in {results}; see its report.html and volumes.csv")


@app.command(epilog="Example: dotseg volume locate dicom_export")
def locate(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Scans, or directories of them.")],
) -> None:
    """Print each scan's name and its location. The output may hold patient names."""
    from dotseg.datamodules.volumes.sources import describe_location, find_scans

    for name, source in find_scans(inputs).items():
        typer.echo(f"{name}\t{describe_location(source)}")


@app.command(epilog="Example: dotseg volume evaluate labels results --merge-labels")
def evaluate(
    truth: Annotated[Path, typer.Argument(metavar="TRUTH", help="True label volumes, or labelled grids.")],
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="What predict wrote.")],
    merge_labels: MergeLabels = False,
    scans: Annotated[
        Path | None,
        typer.Option(
            "--scans", metavar="SCANS", help="The scans, to pair files named after a patient with coded results."
        ),
    ] = None,
    tolerance_mm: Annotated[float, typer.Option(min=0, help="The tolerance of surface Dice.")] = 1.0,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Against grids: draw a Bland-Altman plot.")] = None,
    report: EvaluationReport = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score masks. --json adds each case.

    Against label volumes: Dice, surface Dice, HD95 and volume error. Against grids: Dice on the points, and the bias,
    limits of agreement and ICC of the volumes beside Cavalieri's.
    """
    from dotseg.datamodules.directories import find_files, list_files
    from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES
    from dotseg.datamodules.volumes.sources import build_scan_aliases, find_label_volumes, find_scans
    from dotseg.launch.commands.volumes.evaluate import score_against_grids, score_predictions

    check_plot_path(plot, overwrite)
    aliases = build_scan_aliases(find_scans([scans])) if scans else None
    if any(path.name.lower().endswith(GRID_SUFFIXES) for path in list_files(truth)):
        scores = score_against_grids(find_files([truth], GRID_SUFFIXES), predictions, merge_labels, aliases=aliases)
    elif plot:
        raise DotsegError("--plot needs grids as the truth")
    else:
        scores = score_predictions(find_label_volumes(truth), predictions, merge_labels, tolerance_mm, aliases=aliases)
    options = {"--merge-labels": merge_labels or None, "--tolerance-mm": scores.get("tolerance_mm")}
    show_evaluation("volume", scores, as_json, report, overwrite, options)
    if plot:
        from dotseg.postprocess.volumes.figures import plot_bland_altman

        save_plot(plot, plot_bland_altman(scores))
