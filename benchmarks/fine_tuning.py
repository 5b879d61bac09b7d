"""Test PQ after fine-tuning on a number of clicks, beside the starter's.

python -m benchmarks.fine_tuning DATA... [--clicks 100 300 all] [--seed 0] [--no-selection]

Each DATA has train/images, train/clicks_centred, test/images and test/labels.
"""

import argparse
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import dotseg
from dotseg.core.nuclei.clicks import Clicks
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei.clicks.table import write_clicks
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
from dotseg.launch.commands.nuclei.evaluate import score_predictions
from dotseg.launch.runs.stage import Stage

_TILE_PX = 256


def write_clicked_tiles(images: Path, clicks: Path, output_directory: Path, click_count: int, seed: int) -> None:
    """Write a random tile of each image in turn, with all its clicks, until the tiles have `click_count` clicks."""
    rng = np.random.default_rng(seed)
    annotated_images = match_images_with_clicks(images, clicks)
    order = rng.permutation(len(annotated_images))
    (output_directory / "images").mkdir(parents=True)
    for number in count():
        image, image_clicks = annotated_images[order[number % len(order)]].read_with_clicks()
        top, left = (rng.integers(max(length - _TILE_PX, 0) + 1) for length in image.shape[:2])
        points_xy = image_clicks.points_xy - (left, top)
        is_inside = ((points_xy >= 0) & (points_xy < _TILE_PX)).all(1)
        tile = image[top : top + _TILE_PX, left : left + _TILE_PX]
        Image.fromarray(tile).save(output_directory / f"images/tile-{number}.png")
        tile_clicks = Clicks(points_xy, image_clicks.classes).select_by_mask(is_inside)
        write_clicks(output_directory / f"clicks/tile-{number}.csv", tile_clicks)
        click_count -= len(tile_clicks)
        if click_count <= 0:
            return


def compute_test_pq(model: Path, data_directory: Path) -> float:
    """Predict the test images with `model`, and return their mean PQ."""
    with TemporaryDirectory() as results:
        dotseg.predict(model, data_directory / "test/images", out=results)
        label_files = find_files([data_directory / "test/labels"], LABEL_SUFFIXES)
        return float(score_predictions(label_files, Path(results))["pq"])


def fine_tune_and_score(data_directory: Path, click_count: str, seed: int, select_model: bool) -> str:
    """Train on `click_count` clicks or on `all`, and return the test PQ with the outcome of model selection."""
    inputs = data_directory / "train/images", data_directory / "train/clicks_centred"
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if click_count != "all":
            write_clicked_tiles(*inputs, directory, int(click_count), seed)
            inputs = directory / "images", directory / "clicks"
        run = directory / "run"
        dotseg.train("nuclei", *inputs, out=run, seed=seed, select_model=select_model, tracking={"mode": "disabled"})
        reason = Stage(run / "detector").record["result"]["comparison"]["reason"]
        return f"{compute_test_pq(run, data_directory):.3f} | {reason}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--clicks", nargs="+", default=["100", "300", "all"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-selection", action="store_true", help="always score the fine-tuned model")
    arguments = parser.parse_args()
    print("| data | clicks | test PQ | model selection |\n|---|---|---|---|")
    for data in arguments.data:
        print(f"| {data.name} | none | {compute_test_pq(Path('starter'), data):.3f} | |", flush=True)
        for clicks in arguments.clicks:
            cells = fine_tune_and_score(data, clicks, arguments.seed, not arguments.no_selection)
            print(f"| {data.name} | {clicks} | {cells} |", flush=True)
