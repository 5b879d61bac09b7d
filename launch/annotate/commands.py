"""`dotseg nuclei annotate`: start-up, shutdown and their messages."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.datamodules.directories import RECORDS_DIRECTORY, V1_RECORDS_FILE
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.launch.annotate.background import POLL_INTERVAL_S, run_in_background
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import create_tile_router
from dotseg.launch.annotate.serving import (
    IMAGE_SETTINGS,
    MessageCallback,
    format_command,
    format_image_options,
    get_remembered_model,
    serve_page,
)
from dotseg.launch.annotate.training import BackgroundTrainer, TrainingJob, has_model
from dotseg.launch.annotate.uncertain_regions import UNCERTAIN_REGIONS_DIRECTORY, read_uncertain_tiles
from dotseg.launch.config.base import merge_config
from dotseg.launch.config.nuclei import KIND, NucleiConfig
from dotseg.launch.runs.locks import lock_directory
from dotseg.launch.runs.stored_model import open_model
from dotseg.launch.train.run_directory import check_run_directory

if TYPE_CHECKING:
    from dotseg.launch.annotate.tile_service import TileAnnotationService

_PROGRESS_INTERVAL_S = 10
# The user has looked at every tile, and a round is too short to be worth tracking.
_BACKGROUND_SETTINGS = {"check_clicks": False, "tracking": {"mode": "disabled"}, "hardware": {"devices": 1}}


def annotate_nuclei(
    images: Path,
    clicks: Path,
    run_directory: Path | None,
    classes: Sequence[str],
    pretrained_path: Path | None,
    config: NucleiConfig,
    port: int | None,
    show_message: MessageCallback,
    results_directory: Path | None = None,
    is_gallery: bool = False,
) -> None:
    """Serve the nuclei page until Ctrl-C, while a model is fine-tuned on the finished tiles.

    The project remembers `run_directory`, `classes`, `pretrained_path` and the settings in `config` that are not at
    their defaults, and uses them when a later call leaves them out.

    Args:
        clicks: The directory of the project.
        run_directory: Defaults to the path of `clicks` with "-run" appended.
        results_directory: The output of `predict`, whose uncertain regions are offered first.
        is_gallery: Whether to label the classes of single nuclei instead of tiles. The project remembers it.
    """
    image_paths = find_images([images])
    _check_clicks_directory(clicks)
    priority_tiles = read_uncertain_tiles(results_directory, image_paths) if results_directory else []
    with lock_directory(clicks), TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        project = ProjectStore(clicks)
        run_directory = _resolve_run_directory(project, run_directory)
        config = merge_config(_resolve_config(project, config), _BACKGROUND_SETTINGS)
        if pretrained_path:
            open_model(pretrained_path, KIND)
            project.update_state(model=project.encode_path(pretrained_path))
        if is_gallery or project.state.is_gallery:
            from dotseg.launch.annotate.gallery_command import annotate_gallery

            if results_directory:
                raise DotsegError(
                    "--places opens tiles, which the gallery does not show; give another CLICKS directory"
                )
            model_path = pretrained_path or get_remembered_model(project, KIND)
            annotate_gallery(project, images, run_directory, classes, model_path, config, port, show_message)
            return
        pretrained_path = _resolve_nuclei_model(project, pretrained_path, run_directory, show_message)
        job = TrainingJob(images, clicks, run_directory, pretrained_path, config, Path(temporary_directory))
        trainer = BackgroundTrainer(job)
        stack.callback(trainer.worker.stop)

        from dotseg.launch.annotate.tile_service import TileAnnotationService  # torch loads only after the checks

        service = TileAnnotationService(project, image_paths, trainer, classes, priority_tiles)
        with run_in_background(service.run_background_step):
            serve_page(create_tile_router(service), project, port, show_message)
        _wait_for_training(service, show_message)
    _report_nuclei_project(service, show_message)


def _check_clicks_directory(clicks: Path) -> None:
    if clicks.is_file():
        raise DotsegError(f"{clicks}: is a file; give a directory, which gets one file for each image")
    results = clicks.absolute().parent if clicks.name == UNCERTAIN_REGIONS_DIRECTORY else clicks
    if (results / RECORDS_DIRECTORY).exists() or (results / V1_RECORDS_FILE).exists():
        raise DotsegError(
            f"{clicks}: holds results of predict; to correct their uncertain regions, "
            f"give your clicks directory and add --places {clicks}"
        )


def _resolve_run_directory(project: ProjectStore, requested: Path | None) -> Path:
    clicks = project.labels_directory
    named_clicks = clicks.resolve() if clicks.name in ("", "..") else clicks
    run_directory = requested or project.decode_path(project.state.run) or Path(f"{named_clicks}-run")
    check_run_directory(run_directory, KIND)
    if requested:
        project.update_state(run=project.encode_path(requested))
    return run_directory


def _resolve_nuclei_model(
    project: ProjectStore, requested: Path | None, run_directory: Path, show_message: MessageCallback
) -> Path | None:
    if not has_model(run_directory):
        return requested or get_remembered_model(project, KIND)
    if requested and requested.resolve() != run_directory.resolve():
        show_message(
            f"{run_directory} has a model already, which goes on learning; "
            f"to start from {requested} again, choose another --out"
        )
    return None


def _resolve_config(project: ProjectStore, requested: NucleiConfig) -> NucleiConfig:
    """Combine the remembered settings with the requested ones. A new config file replaces the previous file's."""
    requested_settings = requested.model_dump(mode="json", exclude_defaults=True)
    settings = project.state.settings
    if requested_settings.keys() - set(IMAGE_SETTINGS):
        settings = {key: value for key, value in settings.items() if key in IMAGE_SETTINGS}
    settings = settings | requested_settings
    with wrap_read_errors(project.path, "a labelling project"):
        config = merge_config(NucleiConfig(), settings, str(project.path))
    project.update_state(settings=settings)
    return config


def _wait_for_training(service: "TileAnnotationService", show_message: MessageCallback) -> None:
    """Wait until the model has seen the last tiles, or until another Ctrl-C."""
    trainer = service.trainer
    start_time = time.monotonic()
    next_message_s = 0.0
    with suppress(KeyboardInterrupt):
        trainer.update_status(service.has_training_clicks())
        while trainer.status.state == "training":
            elapsed_s = time.monotonic() - start_time
            if elapsed_s >= next_message_s:
                duration_s = trainer.status.duration_s
                estimate = f" (the last round took {duration_s:.0f} s)" if duration_s else ""
                show_message(f"Training on your last tiles: {elapsed_s:.0f} s so far{estimate}. Ctrl-C again stops it")
                next_message_s = elapsed_s + _PROGRESS_INTERVAL_S
            time.sleep(POLL_INTERVAL_S)
            trainer.update_status(service.has_training_clicks())


def _report_nuclei_project(service: "TileAnnotationService", show_message: MessageCallback) -> None:
    """Say what was saved and trained, and name the next commands."""
    job = service.trainer.job
    status = service.trainer.status
    finished_tiles = [tile for tile in service.get_progress(None)["tiles"] if tile["done"]]
    nucleus_count = sum(tile["nucleus_count"] for tile in finished_tiles)
    show_message(f"Finished tiles in {job.clicks}: {len(finished_tiles)}, with {nucleus_count} nuclei")
    if status.state == "failed":
        raise DotsegError(f"the clicks are saved, but training on them failed: {status.message}")
    show_message(f"To label more: {format_command('nuclei', 'annotate', job.images, job.clicks)}")
    image_options = format_image_options(job.config)
    start_model = job.get_start_model()
    if start_model == job.run_directory:
        coverage = "has not been trained on your last tiles" if status.state == "training" else "is up to date"
        predict = format_command("nuclei", "predict", job.run_directory, job.images, "--out", "results", *image_options)
        show_message(f"The model in {job.run_directory} {coverage}. To use it: {predict}")
    else:
        show_message("No model has been trained yet")
    if service.has_training_clicks():
        options = ["--out", f"{job.run_directory}-final", *image_options]
        if job.pretrained_path:
            options += ["--from", job.pretrained_path]
        train = format_command("nuclei", "train", job.images, job.clicks, *options)
        show_message(f"To train on all clicks for the full schedule: {train}")
