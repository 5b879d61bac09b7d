"""Training and running StarDist, with the settings of its 2-D training notebook.

PRECISION train DATA MODEL MINUTES, or PRECISION predict MODEL OUT IMAGE...
"""

import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tifffile
from csbdeep.utils import normalize
from keras.callbacks import LambdaCallback
from skimage.io import imread
from stardist import fill_label_holes
from stardist.models import Config2D, StarDist2D

_TILE_PX = 2048


def read_normalised_image(path: Path) -> np.ndarray:
    """Read an image as (H, W, 3) floats, with each channel's percentiles 1 and 99.8 mapped to 0 and 1."""
    image = imread(path)[..., :3]
    step = 1 + len(image) // 2000  # percentiles of every pixel of a slide would be slow
    if step == 1:
        return normalize(image, 1, 99.8, axis=(0, 1))
    low, high = np.percentile(image[::step, ::step], (1, 99.8), axis=(0, 1)).astype(np.float32)
    return (image - low) / (high - low)


def train(data_directory: Path, model_directory: Path, minutes: float) -> None:
    """Train for `minutes`, and tune the thresholds on every tenth image, which is held out."""
    deadline = time.time() + 60 * minutes
    rng = np.random.default_rng(0)
    paths = sorted(data_directory.glob("images/*"))
    images = list(map(read_normalised_image, paths))
    labels = [fill_label_holes(imread(next(data_directory.glob(f"labels/{path.stem}.*")))) for path in paths]
    training_indices = [index for index in range(len(paths)) if index % 10]

    def augment_sample(image: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        quarter_turns = int(rng.integers(4))
        flip_step = rng.choice([-1, 1])
        image, ids = (np.rot90(array, quarter_turns)[::flip_step] for array in (image, ids))
        image = image * rng.uniform(0.6, 2) + rng.uniform(-0.2, 0.2)
        return image + rng.normal(0, rng.uniform(0, 0.02), image.shape), ids

    def stop_at_deadline(*_: Any, **__: Any) -> None:
        model.keras_model.stop_training = time.time() > deadline

    config = Config2D(n_rays=32, grid=(2, 2), n_channel_in=3, train_tensorboard=False)
    model = StarDist2D(config, name=model_directory.name, basedir=model_directory.parent)
    model.prepare_for_training()
    model.callbacks.append(LambdaCallback(on_train_batch_end=stop_at_deadline))
    held_out = images[::10], labels[::10]
    model.train(
        [images[i] for i in training_indices],
        [labels[i] for i in training_indices],
        held_out,
        augmenter=augment_sample,
        seed=0,
    )
    model.optimize_thresholds(*([array[:512, :512] for array in arrays] for arrays in held_out))


def predict(model_directory: Path, output_directory: Path, paths: list[Path]) -> None:
    """Write one label TIFF per image."""
    model = StarDist2D(None, name=model_directory.name, basedir=model_directory.parent)
    for path in paths:
        image = read_normalised_image(path)
        # `predict_instances_big` is slower: its equally sized blocks can cover a slide twice.
        tiles = [math.ceil(side / _TILE_PX) for side in image.shape[:2]]
        labels, _ = model.predict_instances(image, n_tiles=(*tiles, 1))
        tifffile.imwrite(output_directory / f"{path.stem}.tif", labels.astype(np.uint32))


if __name__ == "__main__":
    precision, action, source, target, *rest = sys.argv[1:]
    tf.config.optimizer.set_experimental_options({"auto_mixed_precision_onednn_bfloat16": precision == "bfloat16"})
    if action == "train":
        train(Path(source), Path(target), float(rest[0]))
    else:
        predict(Path(source), Path(target), list(map(Path, rest)))
