"""A simulated user at the labelling page, who corrects suggestions until they match known labels.

python -m benchmarks.annotator nuclei DATA TILES...    # DATA has train/images, train/clicks_centred and test/
python -m benchmarks.annotator grids PREDICTIONS GRIDS
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.images.files import find_images
from dotseg.datamodules.nuclei.masks import LABEL_SUFFIXES
from dotseg.datamodules.volumes.grid_file import GRID_SUFFIXES, read_grid
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.annotate.boxes import format_point_key, is_inside_box
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.tile_images import get_centroid_pixel
from dotseg.launch.annotate.tile_service import TileAnnotationService
from dotseg.launch.annotate.training import BackgroundTrainer, TrainingJob
from dotseg.launch.annotate.units import DONE, SUGGESTED, UnitItems
from dotseg.launch.commands.nuclei.evaluate import score_predictions
from dotseg.launch.commands.nuclei.predict import predict_images
from dotseg.launch.config.base import load_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores


def simulate_nuclei_annotator(data_directory: Path, checkpoints: list[int]) -> None:
    """Correct tiles, and fine-tune and score the model after each number of tiles in `checkpoints`."""
    images = data_directory / "train/images"
    annotated_images = match_images_with_clicks(images, data_directory / "train/clicks_centred")
    true_clicks = {image.name: image.read_with_clicks()[1] for image in annotated_images}
    config = load_config(NucleiConfig, check_clicks=False, tracking={"mode": "disabled"})
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        job = TrainingJob(images, directory / "clicks", directory / "run", None, config, directory)
        job.clicks.mkdir()
        service = TileAnnotationService(ProjectStore(job.clicks), find_images([images]), BackgroundTrainer(job))
        image_names = service.describe_inputs()["images"]
        action_count = 0
        nucleus_count = 0
        for tile_count in range(1, max(checkpoints) + 1):
            unit_id = service.select_next_unit()
            assert unit_id
            tile = service.describe_unit(unit_id)
            name = image_names[tile["image"]]
            suggestions = [] if tile["is_validation"] else service.images.suggest_nuclei(name, tile["box"])
            items, correction_count = _correct_suggestions(tile, suggestions, true_clicks[name])
            service.write_items({unit_id: items | {DONE: True, SUGGESTED: not tile["is_validation"]}})
            action_count += correction_count + 1
            nucleus_count += len(items)
            if tile_count in checkpoints:
                job.train_round()
                service.images.load_model(job.latest_model_path)
                pq = _compute_test_pq(job.run_directory, data_directory, directory / f"results_{tile_count}")
                summary = f"{tile_count} tiles, {nucleus_count} nuclei, {action_count} actions"
                print(f"{summary}: test PQ {pq:.3f}", flush=True)


def _correct_suggestions(tile: dict[str, Any], suggestions: list[Instance], truth: Clicks) -> tuple[UnitItems, int]:
    """Keep the suggestions that contain a true click. Each removal and each added click is one correction."""
    scores = ClickScores()
    scores.add_image("", truth, suggestions, np.ones(tile["image_size"][::-1], bool))
    kept_xy = [get_centroid_pixel(nucleus) for nucleus, is_hit in zip(suggestions, scores.hits, strict=True) if is_hit]
    missed_xy = scores.error_points[""].false_negatives_xy.tolist()
    added_xy = [(x, y) for x, y in missed_xy if is_inside_box(tile["box"], x, y)]
    items: UnitItems = {format_point_key(x, y): DEFAULT_CLASS for x, y in kept_xy + added_xy}
    return items, len(suggestions) - len(kept_xy) + len(added_xy)


def _compute_test_pq(run_directory: Path, data_directory: Path, output_directory: Path) -> float:
    predict_images(run_directory, find_images([data_directory / "test/images"]), output_directory)
    label_paths = find_files([data_directory / "test/labels"], LABEL_SUFFIXES)
    return float(score_predictions(label_paths, output_directory)["pq"])


def simulate_grid_annotator(predictions: Path, grids: Path) -> None:
    """Count the actions that labelling takes with and without suggestions.

    That is a click per wrong point, an Enter per section in the organ, and two keys for the sections outside it.
    """
    manual_count = 0
    assisted_count = 0
    for name, path in find_files([grids], GRID_SUFFIXES).items():
        grid = read_grid(path)
        mask = open_scan(predictions / f"{name}.nii.gz").read_labels()
        suggested_grid = grid.fill_from_labels(grid.geometry.from_ras(mask), grid.classes)
        hit_indices = np.flatnonzero([section.values.any() for section in grid.sections])
        organ_span = slice(hit_indices[0], hit_indices[-1] + 1)
        key_count = len(grid.sections[organ_span]) + 2
        section_pairs = zip(grid.sections[organ_span], suggested_grid.sections[organ_span], strict=True)
        error_count = sum(int(np.count_nonzero(true.values != suggested.values)) for true, suggested in section_pairs)
        manual_count += key_count + grid.hit_count
        assisted_count += key_count + error_count
    print(f"{manual_count} actions unaided, and {assisted_count} with suggestions: {assisted_count / manual_count:.0%}")


if __name__ == "__main__":
    if sys.argv[1] == "nuclei":
        simulate_nuclei_annotator(Path(sys.argv[2]), list(map(int, sys.argv[3:])))
    else:
        simulate_grid_annotator(Path(sys.argv[2]), Path(sys.argv[3]))
