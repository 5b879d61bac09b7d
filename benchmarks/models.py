"""A short training run of each model, on generated data and from random weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from dotseg.core.settings import Settings
from dotseg.datamodules.nuclei.synthetic import write_tissue
from dotseg.datamodules.volumes.synthetic import write_scans
from dotseg.launch.config.base import get_preset_path, load_config, merge_config
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.config.volumes import VolumeConfig
from dotseg.launch.train.nuclei import pipeline as nuclei_pipeline
from dotseg.launch.train.volumes import pipeline as volume_pipeline

_COMMON_SETTINGS = {"hardware": {"devices": 1}, "tracking": {"mode": "disabled"}, "validation_share": 0}
# (data directory, run directory, step count, further settings) to the directory of the trained stage.
TrainingFunction = Callable[[Path, Path, int, dict[str, Any]], Path]


def write_data(data_directory: Path) -> None:
    """Generate the images and scans that `MODELS` train on."""
    write_tissue(data_directory / "tissue", 4, (512, 512), seed=0)
    write_scans(data_directory / "scans", 2, (192, 192, 128), seed=0)


def _select_settings(config: Settings, settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the groups that belong to the other kind of model."""
    return {key: value for key, value in settings.items() if key in type(config).model_fields}


def _train_nuclei_model(
    data_directory: Path, run_directory: Path, step_count: int, settings: dict[str, Any], **selection: str
) -> Path:
    from_scratch = {"steps": step_count, "pretrained": False}
    schedules = dict.fromkeys(("entropy", "mask_rcnn", "dense"), from_scratch)
    schedules["tracer"] = {"steps": step_count, "rounds": 1}
    config = load_config(NucleiConfig, get_preset_path("pannuke-paper"), starter=False, **selection)
    config = merge_config(config, _COMMON_SETTINGS | schedules)
    config = merge_config(config, _select_settings(config, settings))
    tissue = data_directory / "tissue"
    if config.detector == "none":
        nuclei_pipeline.train_on_files(tissue / "images", run_directory, config, clicks=tissue / "clicks")
        return run_directory / "labeller"
    nuclei_pipeline.train_on_files(tissue / "images", run_directory, config, masks=tissue / "labels")
    return run_directory / "detector"


def _train_volume_model(
    data_directory: Path, run_directory: Path, step_count: int, settings: dict[str, Any], network: str
) -> Path:
    config = merge_config(VolumeConfig(), _COMMON_SETTINGS | {"network": network, network: {"steps": step_count}})
    config = merge_config(config, _select_settings(config, settings))
    scans = data_directory / "scans"
    volume_pipeline.train_on_files(scans / "images", None, scans / "labels", run_directory, config)
    return run_directory / "model"


_DETECTORS = ("dense", "mask-rcnn-light", "mask-rcnn-r50", "mask-rcnn-swin-t", "mask-rcnn-swin-s")
MODELS: dict[str, TrainingFunction] = {
    **{name: partial(_train_nuclei_model, labeller=name, detector="none") for name in ("tracer", "entropy")},
    **{name: partial(_train_nuclei_model, detector=name) for name in _DETECTORS},
    **{f"volume-{name}": partial(_train_volume_model, network=name) for name in ("default", "paper")},
}


class _TrainingStartedError(Exception):
    """Aborts a run at `Trainer.fit`. Its `args` are the module and the datamodule."""


def intercept_training(model_name: str, data_directory: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Start the real pipeline of one of `MODELS`, and return the module and the datamodule that it would fit."""

    def abort_fit(trainer: Any, module: Any, datamodule: Any, **options: Any) -> None:
        raise _TrainingStartedError(module, datamodule)

    try:
        with mock.patch("pytorch_lightning.Trainer.fit", abort_fit):
            MODELS[model_name](data_directory, data_directory / model_name, 1, settings)
    except _TrainingStartedError as started:
        return started.args[0], started.args[1]
    raise RuntimeError(f"the pipeline of {model_name} did not train")
