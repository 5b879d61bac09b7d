"""`dotseg nuclei ...`"""

from pathlib import Path
from typing import Annotated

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
    print_scores,
    save_plot,
)
from dotseg.launch.cli.studies import SUMMARIZE_EPILOG, summarize

app = typer.Typer(
    no_args_is_help=True,
    help="Nuclei in brightfield or fluorescence, from one click each.",
    epilog="Example: dotseg nuclei train images clicks --out run",
)
Images = Annotated[
    Path, typer.Argument(metavar="IMAGES", help="A directory of PNG, JPEG or TIFF images, or of slides.")
]
Regions = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="GeoJSON, ROIs or masks of the parts that were annotated, by image name."),
]
PixelSize = Annotated[
    float | None, typer.Option(help="The pixel size in µm of all images. It overrides their metadata.")
]
DefaultPixelSize = Annotated[float | None, typer.Option(help="The pixel size in µm of the images that state none.")]
Channel = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The nuclei's channel, by name or by number from 1. Default: the nuclear stain."),
]
_CLICKS_HELP = "A file or directory of clicks: x,y tables, or from QuPath, ImageJ, napari, CVAT, Label Studio or COCO."


def _parse_class_names(option: str) -> list[str]:
    from dotseg.datamodules.tables import normalise_class_name

    return [normalise_class_name(name, Path("--classes")) for name in option.split(",") if name.strip()]


@app.command(epilog="Example: dotseg nuclei annotate slides clicks --classes tumour,lymphocyte")
def annotate(
    images: Images,
    clicks: Annotated[Path, typer.Argument(metavar="CLICKS", help="The directory to save the clicks in.")],
    classes: Annotated[str, typer.Option(metavar="NAMES", help="As in tumour,lymphocyte.")] = "",
    start: WarmStartModel = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run that learns as you click. Default: CLICKS-run.")
    ] = None,
    um_per_px: PixelSize = None,
    default_um_per_px: DefaultPixelSize = None,
    channel: Channel = None,
    places: Annotated[
        Path | None,
        typer.Option(
            metavar="RESULTS", help="Start with the uncertain regions that predict wrote into RESULTS/places."
        ),
    ] = None,
    gallery: Annotated[
        bool, typer.Option("--gallery", help="Label the classes of single nuclei, one key each, instead of tiles.")
    ] = False,
    config: ConfigFile = None,
    port: Port = None,
) -> None:
    """Correct a model's nuclei in a browser, tile by tile, while it learns from you."""
    from dotseg.launch.annotate.commands import annotate_nuclei
    from dotseg.launch.config.base import load_config
    from dotseg.launch.config.nuclei import NucleiConfig

    settings = load_config(
        NucleiConfig, config, um_per_px=um_per_px, default_um_per_px=default_um_per_px, channel=channel
    )
    names = _parse_class_names(classes)
    annotate_nuclei(
        images, clicks, out, names, start, settings, port, typer.echo, results_directory=places, is_gallery=gallery
    )


@app.command(epilog="Example: dotseg nuclei check images clicks --out checked")
def check(
    images: Images,
    clicks: Annotated[Path, typer.Argument(metavar="CLICKS", help=_CLICKS_HELP)],
    out: OutputDirectoryOption,
    regions: Regions = None,
    um_per_px: PixelSize = None,
    channel: Channel = None,
    overwrite: Overwrite = False,
) -> None:
    """Show the clicks on their images, save them as plain tables, and look for mistakes."""
    from dotseg.datamodules.nuclei.directory import match_images_with_clicks
    from dotseg.launch.commands.nuclei.check import check_annotations

    annotated_images = match_images_with_clicks(images, clicks, regions, channel, um_per_px=um_per_px)
    typer.echo(check_annotations(annotated_images, out, overwrite))
    typer.echo(f"The tables and overlays are in {out}")


@app.command(epilog="Example: dotseg nuclei train images clicks --out run --minutes 30")
def train(
    images: Images,
    out: RunDirectoryOption,
    clicks: Annotated[Path | None, typer.Argument(metavar="CLICKS", help=_CLICKS_HELP)] = None,
    masks: Annotated[Path | None, typer.Option(metavar="LABELS", help="Label images to use instead of clicks.")] = None,
    coco: Annotated[Path | None, typer.Option(metavar="FILE", help="COCO instances to use instead of clicks.")] = None,
    regions: Regions = None,
    start: WarmStartModel = None,
    no_starter: Annotated[bool, typer.Option("--no-starter", help="Do not start from the starter model.")] = False,
    groups: Groups = None,
    um_per_px: PixelSize = None,
    default_um_per_px: DefaultPixelSize = None,
    channel: Channel = None,
    unclicked: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Nuclei far from any click: ignore (left out of the loss), background (you clicked only one kind "
            "of cell), or auto (the default: background if they look unlike the clicked ones).",
        ),
    ] = None,
    labeller: Annotated[str | None, typer.Option(metavar="NAME", help="tracer (the default), or entropy.")] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="dense (the default), mask-rcnn-light, mask-rcnn-r50, mask-rcnn-swin-t, mask-rcnn-swin-s, "
            "your own MMDetection CONFIG.py, or none.",
        ),
    ] = None,
    config: ConfigFile = None,
    minutes: Minutes = None,
    seed: Seed = None,
) -> None:
    """Train a model from clicks, or a fully supervised baseline from masks."""
    from dotseg.launch.config.base import load_config
    from dotseg.launch.config.nuclei import NucleiConfig
    from dotseg.launch.train.nuclei.pipeline import train_on_files

    settings = load_config(
        NucleiConfig,
        config,
        labeller=labeller,
        detector=detector,
        um_per_px=um_per_px,
        default_um_per_px=default_um_per_px,
        channel=channel,
        unclicked=unclicked,
        starter=False if no_starter else None,
        minutes=minutes,
        seed=seed,
    )
    if scores := train_on_files(
        images,
        out,
        settings,
        clicks=clicks,
        masks=masks,
        coco=coco,
        regions=regions,
        groups=groups,
        pretrained_path=start,
    ):
        print_scores({"On the held-out images": scores}, as_json=False)
    elif settings.detector != "none":
        typer.echo("No image or slide could be held out, so the model is neither validated nor calibrated on your data")
    typer.echo(f"The run is in {out}; see its report.html")


@app.command(epilog="Example: dotseg nuclei classify starter images labels --out run")
def classify(
    model: Model,
    images: Images,
    clicks: Annotated[Path, typer.Argument(metavar="CLICKS", help=_CLICKS_HELP)],
    out: RunDirectoryOption,
    encoder: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add the features of this timm or Hugging Face model.")
    ] = None,
    complete: Annotated[
        bool, typer.Option("--complete", help="Every nucleus is clicked: hold out slides to validate the counts.")
    ] = False,
    regions: Regions = None,
    groups: Groups = None,
    um_per_px: PixelSize = None,
    default_um_per_px: DefaultPixelSize = None,
    channel: Channel = None,
    config: ConfigFile = None,
) -> None:
    """Give a model your classes from a few labelled nuclei per slide, without training its network."""
    from dotseg.launch.config.base import load_config
    from dotseg.launch.config.nuclei import NucleiConfig
    from dotseg.launch.train.nuclei.classify import classify_from_files

    settings = load_config(
        NucleiConfig,
        config,
        um_per_px=um_per_px,
        default_um_per_px=default_um_per_px,
        channel=channel,
        classifier={"encoder": encoder} if encoder else None,
    )
    verdicts = classify_from_files(
        model, images, clicks, out, settings, regions=regions, groups=groups, is_complete=complete
    )
    for name, verdict in verdicts.items():
        typer.echo(f"{name}: {verdict.label} ({verdict.reason})")
    typer.echo(f"The run is in {out}; see its report.html")


@app.command(epilog="Example: dotseg nuclei predict run new_images --out results")
def predict(
    run: Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images or slides, or directories of them.")],
    out: OutputDirectoryOption,
    um_per_px: PixelSize = None,
    default_um_per_px: DefaultPixelSize = None,
    channel: Channel = None,
    regions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Predict and count only in these GeoJSON, ROIs or masks.")
    ] = None,
    dab_threshold: Annotated[
        float | None, typer.Option(metavar="OD", help="Count a nucleus as positive from this mean DAB density.")
    ] = None,
    keep_artefacts: Annotated[
        bool, typer.Option("--keep-artefacts", help="Count in pen, folds, blood and blur too.")
    ] = False,
    rois: Annotated[bool, typer.Option("--rois", help="Also write ImageJ ROIs.")] = False,
    exclude: Exclude = None,
    include: Include = None,
    devices: Devices = None,
    overwrite: Overwrite = False,
) -> None:
    """Segment and measure nuclei: labels, outlines and a table for each image, and a summary and a report of all.

    Repeating the command skips the finished images, and measures the results that you have corrected.
    """
    from dotseg.core.hardware import Hardware
    from dotseg.datamodules.nuclei.images.files import find_images
    from dotseg.inference.nuclei.predictor import PredictionOptions
    from dotseg.launch.commands.cohorts import Selection
    from dotseg.launch.commands.nuclei.predict import predict_images

    request_huge_pages()
    images = find_images(inputs, excluded_directories=(out, regions))
    options = PredictionOptions(um_per_px, channel, dab_threshold, default_um_per_px, keep_artefacts)
    selection = Selection(exclude or (), include or ())
    predict_images(run, images, out, overwrite, Hardware(devices=devices), options, rois, regions, selection)
    typer.echo(f"The results are in {out}; see its report.html and summary.csv")


@app.command(epilog="Example: dotseg nuclei measure results --exclude blurred.png")
def measure(results: ResultsDirectory, exclude: Exclude = None, include: Include = None) -> None:
    """Update the tables, overlays and report from a corrected NAME.geojson, NAME.tif or NAME.csv. It needs no model."""
    from dotseg.launch.commands.cohorts import Selection
    from dotseg.launch.commands.nuclei.measure import measure_results

    measure_results(results, Selection(exclude or (), include or ()))
    typer.echo(f"The results are in {results}; see its report.html and summary.csv")


@app.command(epilog="Example: dotseg nuclei audit results --tiles 80")
def audit(
    results: ResultsDirectory,
    tiles: Annotated[
        int | None, typer.Option(help="How many tiles to audit in all. Raise it to go on. The default is 80.")
    ] = None,
    seed: Seed = None,
    classes: Annotated[
        str, typer.Option(metavar="NAMES", help="The classes to count, as in tumour,lymphocyte. Default: the model's.")
    ] = "",
    truth: Annotated[
        Path | None, typer.Option(metavar="CLICKS", help="Simulate: answer from clicks on every nucleus, with no page.")
    ] = None,
    port: Port = None,
) -> None:
    """Correct a random sample of tiles in a browser, for unbiased counts, densities and shares with 95% intervals.

    Repeating the command resumes the same sample. The estimates are in RESULTS/audit.csv.
    """
    from dotseg.launch.annotate.audit_command import audit_results
    from dotseg.launch.commands.nuclei.audit.drawing import AuditOptions

    audit_results(results, AuditOptions(tiles, seed, _parse_class_names(classes)), truth, port, typer.echo)


app.command(epilog=SUMMARIZE_EPILOG)(summarize)


@app.command(epilog="Examples: dotseg nuclei evaluate labels results\n\ndotseg nuclei evaluate run --truth labels")
def evaluate(
    first: Annotated[
        Path, typer.Argument(metavar="TRUTH", help="True label images, or clicks; with --truth, a run directory.")
    ],
    predictions: Annotated[Path | None, typer.Argument(metavar="PREDICTIONS", help="What predict wrote.")] = None,
    truth: Annotated[
        Path | None, typer.Option(metavar="LABELS", help="Score the run's pseudo-instances and entropy maps.")
    ] = None,
    images: Annotated[Path | None, typer.Option(help="With --truth: use these, not the training images.")] = None,
    clicks: Annotated[Path | None, typer.Option(help="With --images: their clicks, for pseudo-instances.")] = None,
    regions: Regions = None,
    within_px: Annotated[
        float | None, typer.Option(min=0, help="Match a click to a centroid this near, not to the nucleus under it.")
    ] = None,
    um_per_px: Annotated[float | None, typer.Option(help="The pixel size, for clicks that are given in µm.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw the curves into this file.")] = None,
    report: EvaluationReport = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score predictions, or a run's intermediate stages, against label images or clicks."""
    from dotseg.datamodules.directories import find_files, list_files
    from dotseg.datamodules.nuclei.directory import attach_annotations, match_images_with_labels
    from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
    from dotseg.launch.commands.nuclei.evaluate import (
        score_against_clicks,
        score_labeller,
        score_predictions,
        score_stored_stages,
    )

    check_plot_path(plot, overwrite)
    truth_is_labels = not truth and any(path.suffix.lower() in LABEL_SUFFIXES for path in list_files(first))
    truth_is_clicks = predictions is not None and not (truth_is_labels or truth or images or clicks)
    if (truth_is_clicks and plot) or (not truth_is_clicks and (regions or within_px is not None)):
        raise DotsegError("--regions and --within-px need clicks as the truth, and --plot needs label images")
    if predictions and truth_is_clicks:
        label_files = find_files([predictions], LABEL_SUFFIXES)
        annotated_images = attach_annotations(label_files, first, regions, is_ground_truth=True, um_per_px=um_per_px)
        scores = score_against_clicks(annotated_images, within_px)
    elif predictions and not (truth or images or clicks):
        scores = score_predictions(find_files([first], LABEL_SUFFIXES), predictions)
    elif truth and not (predictions or images or clicks):
        scores = score_stored_stages(first, find_files([truth], LABEL_SUFFIXES))
    elif truth and images and not predictions:
        annotated_images = match_images_with_labels(images, truth)
        annotations = None
        if clicks:
            image_paths = {image.name: image.image_path for image in annotated_images}
            clicked_images = attach_annotations(image_paths, clicks, None, um_per_px=um_per_px)
            annotations = {image.name: image.annotations for image in clicked_images if image.annotations}
            annotated_images = [image for image in annotated_images if image.name in annotations]
        scores = score_labeller(first, annotated_images, annotations)
    else:
        raise DotsegError("give TRUTH PREDICTIONS, or RUN --truth LABELS [--images IMAGES [--clicks CLICKS]]")
    settings = {"--regions": bool(regions) or None, "--within-px": within_px, "--um-per-px": um_per_px}
    show_evaluation("nuclei", scores, as_json, report, overwrite, settings)
    if plot:
        from dotseg.launch.report.artifacts import extract_curves
        from dotseg.postprocess.plots import plot_curves

        save_plot(plot, plot_curves(extract_curves(scores)))
