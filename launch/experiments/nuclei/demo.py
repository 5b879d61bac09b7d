"""The nuclei half of `make demo`: train from clicks on generated tissue, predict, and draw the result."""

from functools import partial
from pathlib import Path

from dotseg.datamodules.nuclei.dataset import build_image_set
from dotseg.datamodules.nuclei.directory import match_images_with_clicks, match_images_with_labels
from dotseg.datamodules.nuclei.masks import read_nuclei
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.launch.commands.nuclei.evaluate import score_predictions
from dotseg.launch.commands.nuclei.predict import predict_images
from dotseg.launch.config.base import get_preset_path, load_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.experiments.data_sources import GeneratedData
from dotseg.launch.experiments.tables import write_and_archive_previous
from dotseg.launch.train.nuclei.pipeline import train_nuclei_model
from dotseg.postprocess.nuclei.figures import render_overlay
from dotseg.postprocess.nuclei.formats.coco import read_coco
from dotseg.postprocess.plots import save_panels


def run_demo(output_directory: Path, config_file: Path | None = None) -> str:
    """Run the nuclei demo, and return a line with the test scores and the figure's path."""
    config = load_config(NucleiConfig, get_preset_path("demo-nuclei"), config_file).enable_public_data_sharing()
    train_directory = _generate_tissue(output_directory / "train", image_count=12, seed=1)
    test_directory = _generate_tissue(output_directory / "test", image_count=4, seed=2)
    train_images = match_images_with_clicks(train_directory / "images", train_directory / "clicks")
    test_images = match_images_with_labels(test_directory / "images", test_directory / "labels")

    run_directory = output_directory / "run"
    results_directory = output_directory / "results"
    train_nuclei_model(build_image_set(train_images), run_directory, config)
    image_paths = {image.name: image.image_path for image in test_images}
    predict_images(run_directory, image_paths, results_directory, overwrite=True)
    scores = score_predictions({image.name: image.annotation_path for image in test_images}, results_directory)

    pixels, clicks = train_images[0].read_with_clicks()
    pseudo_labels = read_coco(run_directory / "instances/coco.json")[train_images[0].name]
    predictions, _ = read_nuclei(results_directory / f"{test_images[0].name}.tif")
    panels = {
        "Clicks": render_overlay(pixels, clicks=clicks),
        "Their traced outlines": render_overlay(pixels, pseudo_labels.instances),
        "Prediction on a new image": render_overlay(test_images[0].read_image(), predictions),
    }
    figure_path = output_directory / "result.png"
    with write_and_archive_previous(figure_path) as temporary_path:
        save_panels(temporary_path, panels)
    return f"Nuclei from clicks: F1 {scores['f1']:.2f} and PQ {scores['pq']:.2f} on new images. See {figure_path}"


def _generate_tissue(directory: Path, image_count: int, seed: int) -> Path:
    write_files = partial(write_tissue, image_count=image_count, shape_hw=(192, 192), seed=seed)
    return GeneratedData(directory, write_files).prepare().directory
