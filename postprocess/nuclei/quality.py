"""The quality classifier: a small perceptron that tells usable tissue from artefacts by colour and texture.

It is trained on real tissue with simulated artefacts, by `dotseg.launch.experiments.quality`.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path

import cv2
import numpy as np

QUALITY_UM_PER_PX = 1.0  # of its input
QUALITY_RADIUS_PX = 3.2  # of a typical nucleus at that pixel size
QUALITY_CELL_PX = 8  # the stride of its output
QUALITY_WHITE = 240  # the input value of glass
WEIGHTS_PATH = Path(__file__).with_name("quality.npz")
DENSITY_TABLE = -np.log((np.arange(256, dtype=np.float32) + 1) / (QUALITY_WHITE + 1))

_MIN_ARTEFACT_PROBABILITY, _CERTAIN_PROBABILITY = 0.35, 0.9
_MIN_CERTAIN_CELLS = 6
_MIN_SOFT_PROBABILITY = 0.6
_CONTEXT_SIDES = (3, 5, 11)  # in cells
_LINE_KERNELS = [
    cv2.line(np.zeros((7, 7), np.uint8), (x, y), (6 - x, 6 - y), (1,))
    for x, y in ((0, 0), (2, 0), (4, 0), (6, 0), (0, 2), (0, 4), (0, 3), (3, 0))
]


class Quality(IntEnum):
    """The classes, in the order of the classifier's output. Those from `INK` on are excluded."""

    GOOD = 0
    SOFT = 1  # slightly out of focus
    INK = 2
    DEBRIS = 3
    FOLD = 4
    BLOOD = 5
    BLUR = 6


def compute_cell_features(image: np.ndarray, is_fluorescence: bool) -> np.ndarray:
    """Describe each cell of an (H, W, 3) uint8 image, whose sides are multiples of the cell's, as (h, w, features)."""
    size_xy = image.shape[1] // QUALITY_CELL_PX, image.shape[0] // QUALITY_CELL_PX

    def pool_cells(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, size_xy, interpolation=cv2.INTER_AREA)

    # Pen and folds raise even the lowest density of a cell, whereas dense tissue keeps pale gaps.
    kernel = np.ones((QUALITY_CELL_PX, QUALITY_CELL_PX), np.uint8)
    centres = slice(QUALITY_CELL_PX // 2, None, QUALITY_CELL_PX)
    mean, lowest, highest = (
        DENSITY_TABLE[values]
        for values in (pool_cells(image), *(op(image, kernel)[centres, centres] for op in (cv2.dilate, cv2.erode)))
    )
    # Blur removes the finest octaves first, and only nuclei have strong contrast in red.
    octave_energies = []
    level = image
    for _ in range(3):
        octave_energies.append(pool_cells(np.abs(cv2.Laplacian(level, cv2.CV_32F))))
        level = cv2.resize(level, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    energies = np.dstack(octave_energies)
    densities = np.dstack([mean, lowest, highest])

    features = [densities, np.log(energies + 1), np.full_like(mean[..., :1], is_fluorescence)]
    for side in _CONTEXT_SIDES:
        features += [cv2.blur(densities, (side, side)), np.log(cv2.blur(energies, (side, side)) + 1)]
    for side in _CONTEXT_SIDES[1:]:
        window = np.ones((side, side), np.uint8)
        features += [cv2.erode(mean, window), cv2.dilate(mean, window), cv2.erode(lowest, window)]
    along_lines = [cv2.morphologyEx(lowest, cv2.MORPH_OPEN, line) for line in _LINE_KERNELS]  # folds and edges are long
    return np.dstack([*features, np.max(along_lines, 0), np.min(along_lines, 0)])


def predict_cell_probabilities(image: np.ndarray, is_fluorescence: bool) -> np.ndarray:
    """Return the (h, w, classes) probabilities of each `Quality`. `compute_cell_features` describes `image`."""
    features = compute_cell_features(image, is_fluorescence)
    logits = compute_logits(features.reshape(-1, features.shape[2]), _load_layers())
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(odds / odds.sum(1, keepdims=True)).reshape(*features.shape[:2], -1)


def compute_logits(features: np.ndarray, layers: Sequence[np.ndarray]) -> np.ndarray:
    """Map (N, features) to (N, classes). A layer is (inputs + 1, outputs) weights, whose last row is the bias."""
    *hidden_layers, output_layer = layers
    for layer in hidden_layers:
        features = np.maximum(features @ layer[:-1] + layer[-1], 0)
    return np.asarray(features @ output_layer[:-1] + output_layer[-1])


def label_cells(probabilities: np.ndarray) -> np.ndarray:
    """Turn (h, w, classes) probabilities into an (h, w) uint8 `Quality`, by hysteresis thresholding.

    An artefact is a connected area that may be unusable, and that contains several cells that certainly are. It
    takes the cause that is most probable over each cell's surroundings.
    """
    unusable = probabilities[..., Quality.INK :].sum(2)
    component_count, components = cv2.connectedComponents((unusable > _MIN_ARTEFACT_PROBABILITY).view(np.uint8))
    certain_counts = np.bincount(components[unusable > _CERTAIN_PROBABILITY], minlength=component_count)
    is_core = (certain_counts >= _MIN_CERTAIN_CELLS)[components]
    is_artefact = cv2.dilate(is_core.view(np.uint8), np.ones((3, 3)))  # with the cells that it covers partly
    smoothed = cv2.blur(probabilities, (5, 5))
    causes = Quality.INK + smoothed[..., Quality.INK :].argmax(2)
    is_soft = smoothed[..., Quality.SOFT] + smoothed[..., Quality.BLUR] > _MIN_SOFT_PROBABILITY
    return np.where(is_artefact, causes, is_soft * Quality.SOFT).astype(np.uint8)


@cache
def _load_layers() -> list[np.ndarray]:
    with np.load(WEIGHTS_PATH) as layers:
        return list(layers.values())
