"""Training and running InstanSeg, with its stock training loop, at its brightfield model's 0.5 µm per pixel.

PRECISION train DATA MODEL MINUTES, or PRECISION predict MODEL OUT IMAGE...
"""

import sys
import time
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from skimage.io import imread
from torch_precision import set_network_precision

DATA_UM_PER_PX = 0.25
MODEL_UM_PER_PX = 0.5


def train(precision: str, data_directory: Path, model_directory: Path, minutes: float) -> None:
    """Train for `minutes`, tune the post-processing, and save one TorchScript model per precision."""
    from instanseg.scripts import train as script
    from instanseg.utils import AI_utils
    from instanseg.utils.loss.instanseg_loss import InstanSeg_Torchscript
    from instanseg.utils.model_loader import load_model

    deadline = time.time() + 60 * minutes
    stock_train_epoch = AI_utils.train_epoch
    stock_main = script.main
    validation_loaders = []

    def train_epoch_until_deadline(*args: Any, **options: Any) -> Any:
        if time.time() > deadline:
            raise TimeoutError
        return stock_train_epoch(*args, **options)

    def run_main_in_precision(*args: Any, **options: Any) -> Any:
        validation_loaders.append(args[3])
        set_network_precision(precision, args[0], torch.channels_last)
        return stock_main(*args, **options)

    common = {"parent_dataset": "nuclei", "pixel_size": DATA_UM_PER_PX, "image_modality": "Brightfield"}
    items = []
    for path in sorted(data_directory.glob("images/*")):
        labels = imread(next(data_directory.glob(f"labels/{path.stem}.*"))).astype(np.int32)
        items.append(common | {"image": imread(path)[..., :3], "nucleus_masks": labels})
    AI_utils.train_epoch = train_epoch_until_deadline
    script.main = run_main_in_precision
    del sys.argv[1:]  # InstanSeg parses the command line
    with suppress(TimeoutError):
        script.instanseg_training(
            {"Train": [item for index, item in enumerate(items) if index % 10], "Validation": items[::10]},
            output_path=model_directory.parent,
            experiment_str=model_directory.name,
            source_dataset="[nuclei]",
            requested_pixel_size=MODEL_UM_PER_PX,
            # Short epochs keep the deadline. The warm start keeps its stock 10,000 samples.
            length_of_epoch=60,
            hotstart_training=10_000 // 60,
            num_workers=1,
            rng_seed=1,
            on_cluster=True,
        )
    model = load_model(model_directory.name, model_directory.parent)[0].eval()
    postprocessing_parameters = AI_utils.optimize_hyperparameters(
        model, script.method.postprocessing, data_loader=list(islice(validation_loaders[0], 2)), verbose=True
    )
    for traced_precision in {"float32", precision}:  # a script keeps the precision that it was traced in
        network = deepcopy(model)
        set_network_precision(traced_precision, network, torch.channels_last)
        pipeline = InstanSeg_Torchscript(network, pixel_size=MODEL_UM_PER_PX, params=postprocessing_parameters)
        torch.jit.script(pipeline).save(model_directory / f"{traced_precision}.pt")


def predict(precision: str, model_directory: Path, output_directory: Path, paths: list[Path]) -> None:
    """Write one label TIFF per image."""
    from instanseg import InstanSeg

    model = InstanSeg(torch.jit.load(model_directory / f"{precision}.pt"), image_reader="skimage.io", verbosity=0)
    for path in paths:
        image = imread(path)[..., :3]
        with torch.no_grad():
            if image.size < model.small_image_threshold:
                labels = model.eval_small_image(image, DATA_UM_PER_PX, return_image_tensor=False)
            else:
                labels = model.eval_medium_image(image, DATA_UM_PER_PX, return_image_tensor=False)
        tifffile.imwrite(output_directory / f"{path.stem}.tif", labels[0, 0].cpu().numpy().astype(np.uint32))


if __name__ == "__main__":
    precision, action, source, target, *rest = sys.argv[1:]
    if action == "train":
        train(precision, Path(source), Path(target), float(rest[0]))
    else:
        predict(precision, Path(source), Path(target), list(map(Path, rest)))
