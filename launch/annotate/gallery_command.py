"""`dotseg nuclei annotate --gallery`: serving the gallery, and writing its model when the page ends."""

from collections.abc import Sequence
from pathlib import Path

from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.launch.annotate.background import run_in_background
from dotseg.launch.annotate.gallery_service import GalleryService
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import create_gallery_router
from dotseg.launch.annotate.serving import MessageCallback, format_command, format_image_options, serve_page
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.launch.train.nuclei.classify import classify_from_files


def annotate_gallery(
    project: ProjectStore,
    images: Path,
    run_directory: Path,
    classes: Sequence[str],
    model_path: Path | None,
    config: NucleiConfig,
    port: int | None,
    show_message: MessageCallback,
) -> None:
    """Serve the gallery until Ctrl-C, and then give the detector at `model_path`, or the starter, the classes."""
    service = GalleryService(project, find_images([images]), model_path, config, classes)
    project.update_state(is_gallery=True)
    with run_in_background(service.run_background_step):
        serve_page(create_gallery_router(service), project, port, show_message)

    labels_directory = project.labels_directory
    label_counts = service.count_labels()
    show_message(f"Labelled nuclei in {labels_directory}: {label_counts.total()}")
    show_message(f"To label more: {format_command('nuclei', 'annotate', images, labels_directory)}")
    if len(label_counts) < 2:
        show_message("A model needs labels of at least two classes")
        return
    verdicts = classify_from_files(model_path or STARTER_PATH, images, labels_directory, run_directory, config)
    for name, verdict in verdicts.items():
        show_message(f"{name}: {verdict.label}; {verdict.reason}")
    options = "--out", "results", *format_image_options(config)
    predict = format_command("nuclei", "predict", run_directory, images, *options)
    show_message(f"The model is in {run_directory}. To use it: {predict}")
