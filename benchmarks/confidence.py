"""The calibration of the scores and the quality of the uncertainty ranking, on a test set.

python -m benchmarks.confidence CLICKS PREDICTIONS
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from dotseg.core.nuclei.instances import resolve_overlaps
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.nuclei.directory import attach_annotations
from dotseg.launch.commands.nuclei.evaluate import score_against_clicks
from dotseg.postprocess.nuclei.calibration import compute_calibration_error
from dotseg.postprocess.nuclei.formats.coco import read_coco
from dotseg.postprocess.nuclei.metrics.clicks import ClickScores


def main(click_directory: Path, prediction_directory: Path) -> None:
    """Print the expected calibration error, and the rank correlation of each image's uncertainty with its error."""
    images = attach_annotations(find_files([prediction_directory], (".tif",)), click_directory, None)
    coco = read_coco(prediction_directory / "coco.json")
    click_scores = ClickScores()
    for image in images:
        assert image.annotations
        shape_hw = coco[image.name].shape_hw
        predictions = resolve_overlaps(coco[image.name].instances, shape_hw)
        clicks = image.annotations.to_clicks(shape_hw)
        click_scores.add_image(image.name, clicks, predictions, image.get_annotated_mask(shape_hw))
    calibration_error = compute_calibration_error(np.array(click_scores.scores), np.array(click_scores.hits))
    print(f"calibration error {calibration_error:.3f}")

    scores_by_name = score_against_clicks(images, None)["per_image"]
    ranking = list(csv.DictReader((prediction_directory / "ranking.csv").read_text().splitlines()))
    uncertainties = [float(row["doubt"]) for row in ranking]
    errors = [1 - scores_by_name[Path(row["image"]).stem]["f1"] for row in ranking]
    print(f"Spearman's rho of uncertainty and 1 - F1: {spearmanr(uncertainties, errors)[0]:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
