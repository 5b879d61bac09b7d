"""Train the quality classifier on a CPU, and replace its weights.

python -m dotseg.launch.experiments.quality DATA_DIRECTORY
"""

import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import nn

from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.nuclei.images.files import open_image_reader
from dotseg.datamodules.nuclei.synthetic import generate_tissue
from dotseg.launch.experiments.quality.artefacts import IGNORED, draw_sample
from dotseg.launch.experiments.quality.sections import CROP_PX, Sampler
from dotseg.postprocess.nuclei.quality import (
    QUALITY_RADIUS_PX,
    QUALITY_UM_PER_PX,
    QUALITY_WHITE,
    WEIGHTS_PATH,
    Quality,
    compute_cell_features,
)
from dotseg.postprocess.nuclei.tissue import LIGHT_LEVEL

_BRIGHTFIELD_UM_PER_PX = {"brca_m2c": 0.5, "tnbc": 0.25, "nuinsseg": 0.25}
_FLUORESCENCE_DATASETS = ("dsb2018", "bsst265")
_ZOOM_RANGES = ((0.2, 0.6), (0.6, 0.9), (0.9, 1.1), (0.9, 1.1), (1.0, 1.3))  # below 1, since no image is enlarged
_CROP_COUNT, _CELLS_PER_CROP = 32_000, 14
_HIDDEN_WIDTHS = (128, 64)
_STEP_COUNT, _BATCH_SIZE = 7000, 512
_LEARNING_RATE = 6e-3


def _resize_randomly(image: np.ndarray, factor: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield `image` at one size per zoom range around `factor`, mirrored to at least `CROP_PX` a side."""
    for zoom_range in _ZOOM_RANGES:
        zoom = min(factor * rng.uniform(*zoom_range), 1)
        resized = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        padding = [(0, max(CROP_PX + 16 - side, 0)) for side in resized.shape[:2]]
        yield np.pad(resized, [*padding, (0, 0)], "reflect")


def load_sampler(data_directory: Path, rng: np.random.Generator) -> Sampler:
    """Read the training split of each data set. That of `brca_m2c`, with the most laboratories, counts twice."""
    brightfield: dict[str, list[np.ndarray]] = {name: [] for name in _BRIGHTFIELD_UM_PER_PX}
    for name, um_per_px in _BRIGHTFIELD_UM_PER_PX.items():
        for path in sorted((data_directory / name / "train/images").iterdir()):
            reader = open_image_reader(path)
            gain = QUALITY_WHITE * reader.levels.gain / (LIGHT_LEVEL - reader.levels.bias)
            image = cv2.convertScaleAbs(reader.read_raw_values(reader.full_window), alpha=gain)
            brightfield[name] += _resize_randomly(image, um_per_px / QUALITY_UM_PER_PX, rng)
    fluorescence: dict[str, list[np.ndarray]] = {name: [] for name in _FLUORESCENCE_DATASETS}
    for name, images in fluorescence.items():
        for path in sorted((data_directory / name / "train/images").iterdir()):
            labels = np.asarray(Image.open(path.parents[1] / f"labels/{path.stem}.png"))
            radius_px = np.sqrt(np.median(np.unique(labels, return_counts=True)[1][1:]) / np.pi)
            images += _resize_randomly(open_image_reader(path).read(), QUALITY_RADIUS_PX / radius_px, rng)
    for _ in range(6):  # the demo's tissue
        generated = generate_tissue((400, 400), rng)[0]
        brightfield["tnbc"] += _resize_randomly(generated, QUALITY_RADIUS_PX / 9, rng)
        inverted = open_image_reader(~generated[..., 0]).read()
        fluorescence["bsst265"] += _resize_randomly(inverted, QUALITY_RADIUS_PX / 9, rng)
    return Sampler([*brightfield.values(), brightfield["brca_m2c"]], list(fluorescence.values()), rng)


def draw_cells(sampler: Sampler, crop_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, features) features and (N,) labels of a few random cells from each of `crop_count` samples."""
    features, labels = [], []
    for _ in iterate_with_progress(range(crop_count), "Simulating artefacts"):
        image, is_fluorescence, cell_labels = draw_sample(sampler)
        cells = sampler.rng.permutation(np.flatnonzero(cell_labels != IGNORED))[:_CELLS_PER_CROP]
        features.append(compute_cell_features(image, is_fluorescence).reshape(cell_labels.size, -1)[cells])
        labels.append(cell_labels.ravel()[cells])
    return np.concatenate(features), np.concatenate(labels)


def fit_layers(features: np.ndarray, labels: np.ndarray, step_count: int) -> list[np.ndarray]:
    """Train the perceptron, and return each layer's (inputs + 1, outputs) weights, with the bias as the last row."""
    # The features are strongly correlated, and the classes differ in their differences, so they are whitened.
    mean = features.mean(0, dtype=float)
    variances, axes = np.linalg.eigh(np.cov(features[::10].T))
    whitening = axes / np.sqrt(variances + 0.01)
    inputs = torch.from_numpy((features - mean.astype(np.float32)) @ whitening.astype(np.float32))
    targets = torch.from_numpy(labels)
    linears = [nn.Linear(*sizes) for sizes in pairwise([len(mean), *_HIDDEN_WIDTHS, len(Quality)])]
    network = nn.Sequential(*(module for linear in linears for module in (linear, nn.ReLU())))[:-1]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, step_count, pct_start=0.1)
    for _ in iterate_with_progress(range(step_count), "Training"):
        batch = torch.randint(len(inputs), (_BATCH_SIZE,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[batch]), targets[batch]).backward()
        optimiser.step()
        schedule.step()
    layers = [torch.vstack([linear.weight.T, linear.bias]).detach().numpy() for linear in linears]
    first_weights = whitening @ layers[0][:-1]
    layers[0] = np.vstack([first_weights, layers[0][-1] - mean @ first_weights]).astype(np.float32)
    return layers


def build_classifier(data_directory: Path, output_path: Path) -> None:
    """Train from a fixed seed on the training splits in `data_directory`, and write the weights."""
    torch.manual_seed(0)
    sampler = load_sampler(data_directory, np.random.default_rng(0))
    np.savez(output_path, *fit_layers(*draw_cells(sampler, _CROP_COUNT), _STEP_COUNT))


if __name__ == "__main__":
    build_classifier(Path(sys.argv[1]), WEIGHTS_PATH)
