"""The preflight checks of labellers and detectors."""

import inspect
from functools import partial
from pathlib import Path

from dotseg.core.hardware import Hardware
from dotseg.core.plugins import import_plugin, is_import_path
from dotseg.datamodules.nuclei.simulate import ClickSimulation
from dotseg.launch.commands.nuclei.predict import predict_images
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.experiments.dry_run import ModelCheck
from dotseg.launch.experiments.nuclei.study import Study
from dotseg.launch.experiments.preflight import PREFLIGHT_STEPS, build_preflight_config
from dotseg.launch.train.nuclei.pipeline import train_nuclei_model

_IMAGE_COUNT = 2
_SHORT_SCHEDULE = {
    "validation_share": 0,
    "tracer": {"steps": PREFLIGHT_STEPS, "rounds": 1},
    **{group: {"steps": PREFLIGHT_STEPS} for group in ("entropy", "dense", "mask_rcnn")},
}


def create_model_check(name: str, study: Study, config: NucleiConfig) -> ModelCheck | None:
    """Return the check of `config.detector` or, if that is `none`, of `config.labeller`.

    A user's labeller class has no check, since its constructor may train for any length of time.
    """
    has_custom_labeller = config.detector == "none" and is_import_path(config.labeller)
    if has_custom_labeller and inspect.isclass(import_plugin(config.labeller)):
        return None
    return ModelCheck(name, partial(_train_and_predict, study, config))


def _train_and_predict(study: Study, config: NucleiConfig, directory: Path, hardware: Hardware) -> None:
    """Use the images with the most nuclei, which need the most memory. A detector trains on their true masks."""
    nucleus_counts = dict(zip(study.train_set.annotated_images, study.train_set.class_counts, strict=True))
    images = sorted(nucleus_counts, key=lambda image: -nucleus_counts[image].total())[:_IMAGE_COUNT]
    has_detector = config.detector != "none"
    if not has_detector:
        images = study.attach_simulated_clicks(images, ClickSimulation())
    short_config = build_preflight_config(config, hardware, _SHORT_SCHEDULE)
    train_nuclei_model(study.build_image_set(images), directory / "run", short_config)
    if has_detector:
        image_paths = {images[0].name: images[0].image_path}
        predict_images(directory / "run", image_paths, directory / "predictions", hardware=hardware)
