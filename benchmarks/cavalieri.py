"""Bias and confidence interval coverage of the Cavalieri estimate, over many random grids on real masks.

python -m benchmarks.cavalieri MASKS [GRIDS_PER_MASK]
"""

import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.directories import find_files
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.datamodules.volumes.sources import SCAN_SUFFIXES
from dotseg.postprocess.volumes.cavalieri import Z_95, estimate_volume

STRIDES = (9, 15, 21, 31)
SLICE_STEPS = (1, 3)


class Trial(NamedTuple):
    """One grid's estimate and its predicted standard error, as fractions of the true volume."""

    relative_volume: float
    relative_error: float


def simulate_grids(mask_path: Path, stride: int, slice_step: int, count: int, rng: np.random.Generator) -> list[Trial]:
    """Estimate the volume of a mask's foreground from `count` grids with random offsets."""
    scan = open_scan(mask_path)
    geometry = scan.geometry
    labels = geometry.from_ras(scan.read_labels(merge_labels=True))
    true_ml = np.count_nonzero(labels) * geometry.voxel_ml
    trials = []
    for _ in range(count):
        grid = generate_grid(geometry, geometry.infer_slice_axis(), (stride, stride), slice_step, rng)
        estimate = estimate_volume(grid.fill_from_labels(labels, (1,)), 1)
        relative_volume = estimate.volume_ml / true_ml
        trials.append(Trial(relative_volume, (estimate.ce or 0) * relative_volume))
    return trials


def format_row(name: str, trials: list[Trial]) -> str:
    """Format the bias, the observed and predicted coefficient of error, and the coverage as a Markdown row."""
    volumes, errors = np.array(trials).T
    bias = f"{volumes.mean() - 1:+.2%} ± {volumes.std() / np.sqrt(len(volumes)):.2%}"
    predicted_ce = np.sqrt(np.mean(errors**2))
    coverage = np.mean(abs(volumes - 1) <= Z_95 * errors)
    return f"| {name} | {bias} | {volumes.std():.1%} | {predicted_ce:.1%} | {coverage:.1%} |"


def main(mask_directory: Path, grids_per_mask: int = 100) -> None:
    """Print a Markdown table with a row for each stride and slice step."""
    rng = np.random.default_rng(0)
    paths = find_files([mask_directory], SCAN_SUFFIXES).values()
    all_trials = []
    print("| grid | bias (± standard error) | observed CE | predicted CE | 95% coverage |\n|---|---|---|---|---|")
    for slice_step, stride in product(SLICE_STEPS, STRIDES):
        trials = [trial for path in paths for trial in simulate_grids(path, stride, slice_step, grids_per_mask, rng)]
        all_trials += trials
        print(format_row(f"stride {stride}, slice step {slice_step}", trials), flush=True)
    print(format_row("all", all_trials))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
