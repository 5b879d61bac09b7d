"""Training and running nnU-Net v2, with its stock plans and loaders, and its schedule scaled to a time budget.

PRECISION train MODEL MINUTES, where MODEL/raw holds one data set, or PRECISION predict MODEL INPUTS OUT
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
from torch_precision import set_network_precision

_CPU = torch.device("cpu")
# With the patch size for the planner's default of 8 GB, a CPU would complete very few steps.
_MEMORY_TARGET_GB = 2


def train(precision: str, model_directory: Path, minutes: float) -> None:
    """Plan and preprocess the data set, and then train on all of it for `minutes`."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as prepare
    from nnunetv2.run.run_training import get_trainer_from_args

    prepare.extract_fingerprints([1], num_processes=torch.get_num_threads())
    plans = prepare.plan_experiments([1], gpu_memory_target_in_gb=_MEMORY_TARGET_GB)
    plans_file = next(model_directory.glob(f"preprocessed/*/{plans}.json"))
    # The low-resolution configuration is several times faster, but is planned only for large scans.
    configuration = (
        "3d_lowres" if "3d_lowres" in json.loads(plans_file.read_bytes())["configurations"] else "3d_fullres"
    )
    prepare.preprocess([1], plans, [configuration], [torch.get_num_threads()])
    trainer = get_trainer_from_args("1", configuration, "all", device=_CPU)
    trainer.initialize()
    set_network_precision(precision, trainer.network, torch.channels_last_3d)
    start_time = time.time()
    step_count = 0
    trainer.on_train_start()
    trainer.network.train()
    while (progress := (time.time() - start_time) / (60 * minutes)) < 1:
        trainer.lr_scheduler.step(progress * trainer.num_epochs)
        step_count += 1
        print(step_count, trainer.train_step(next(trainer.dataloader_train)), flush=True)
    (model_directory / "model/fold_all").mkdir(parents=True, exist_ok=True)
    trainer.save_checkpoint(str(model_directory / "model/fold_all/checkpoint_final.pth"))
    shutil.copy(plans_file, model_directory / "model/plans.json")
    shutil.copy(next(model_directory.glob("raw/*/dataset.json")), model_directory / "model")


def predict(precision: str, model_directory: Path, input_directory: Path, output_directory: Path) -> None:
    """Write one mask per scan, in one process and without mirroring, which would take eight times as long."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=False, device=_CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_directory / "model"), ["all"])
    set_network_precision(precision, predictor.network, torch.channels_last_3d)
    predictor.predict_from_files_sequential(str(input_directory), str(output_directory))


if __name__ == "__main__":
    precision, action, model_directory, *rest = sys.argv[1:]
    os.environ |= {f"nnUNet_{part}": str(Path(model_directory, part)) for part in ("raw", "preprocessed", "results")}
    if action == "train":
        train(precision, Path(model_directory), float(rest[0]))
    else:
        predict(precision, Path(model_directory), *map(Path, rest))
