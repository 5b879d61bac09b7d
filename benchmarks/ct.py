"""Generating a CT scan of realistic size, and training a model for it."""

from pathlib import Path

import numpy as np

from benchmarks.measure import DOTSEG, measure_command
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.synthetic import generate_scan

_AFFINE = np.diag([0.8, 0.8, 1.0, 1.0])


def write_ct(directory: Path, slice_count: int) -> tuple[Path, Path]:
    """Write a generated scan of 512x512 slices and its labels, and return the two paths."""
    coarse_volumes = generate_scan((128, 128, slice_count // 2), np.random.default_rng(0))
    paths = directory / "images/scan.nii.gz", directory / "labels/scan.nii.gz"
    for path, voxels in zip(paths, coarse_volumes, strict=True):
        write_nifti(path, voxels.repeat(4, 0).repeat(4, 1).repeat(2, 2), _AFFINE)
    return paths


def train_on_ct(run_directory: Path, scan_path: Path, label_path: Path) -> None:
    """Train for a few steps only, since the model is timed and not evaluated."""
    config_path = run_directory.with_name("short.yaml")
    config_path.write_text("default: {steps: 100}")
    options = "--masks", label_path, "--config", config_path, "--out", run_directory
    measure_command(*DOTSEG, "volume", "train", scan_path, *options)
