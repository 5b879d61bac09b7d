"""The Dice of a model's masks before and after simulated corrections, each on the largest remaining error.

python -m benchmarks.clicks MODEL SCANS LABELS    # of one organ
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from dotseg.core.volumes.grid import Correction, Grid
from dotseg.datamodules.volumes.cases import find_cases_with_labels
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.runs.loading import load_volume_model
from dotseg.postprocess.volumes.clicks import apply_corrections

CLICK_COUNT = 10


def simulate_click(mask: np.ndarray, truth: np.ndarray, spacing_mm: np.ndarray) -> Correction:
    """Return a click on the innermost voxel of the largest connected error."""
    (box,) = ndimage.find_objects((mask != truth).view(np.uint8))
    components = [ndimage.label(errors[box])[0] for errors in (mask > truth, mask < truth)]
    sizes = [np.bincount(numbers[numbers > 0], minlength=1) for numbers in components]
    label = int(sizes[1].max() > sizes[0].max())
    error = components[label] == sizes[label].argmax()
    depths = ndimage.distance_transform_edt(np.pad(error, 1), spacing_mm)
    x, y, z = np.add(np.unravel_index(depths.argmax(), depths.shape), [span.start - 1 for span in box]).tolist()
    return Correction(x, y, z, label)


def main(model_path: Path, scans: Path, labels: Path) -> None:
    """Print the mean Dice after each number of clicks."""
    model = load_volume_model(model_path)
    scores = []
    for case in find_cases_with_labels(scans, labels):
        truth = case.read_labels(merge_labels=True) > 0
        mask = model.predict_source(case.scan)
        mask = mask._replace(labels=np.minimum(mask.labels, 1))
        sequences = case.read_sequences()
        grid = Grid(open_scan(case.scan).geometry.get_ras_geometry(), 2, (1, 1), 1, (1,))
        for index in range(CLICK_COUNT + 1):
            is_organ = mask.labels > 0
            scores.append(2 * is_organ[truth].sum() / (np.count_nonzero(is_organ) + np.count_nonzero(truth)))
            click = simulate_click(is_organ, truth, grid.geometry.spacing_mm)
            grid = replace(grid, corrections=(*grid.corrections, click))
            apply_corrections(mask, grid, sequences, index)
    for click_count, dice in enumerate(np.reshape(scores, (-1, CLICK_COUNT + 1)).mean(0)):
        print(f"{click_count} clicks: Dice {dice:.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
