"""The two stages of the entropy labeller: training its network, and writing its entropy maps."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.file_names import LABELLER_SETTINGS_FILE
from dotseg.core.files import write_json
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.entropy import EntropyDataModule
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.distributed.shards import PerRankResource, map_across_ranks
from dotseg.launch.report.nuclei_figures import log_overlay
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.loading import load_entropy_labeller
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.trainer import fit_module
from dotseg.lightning_modules.nuclei.entropy import EntropyModule
from dotseg.postprocess.nuclei.formats.exports import read_entropy_map, write_entropy_map

_LOGGED_MAP_COUNT = 3


def train_entropy_labeller(
    stage: Stage, images: ImageSet, config: NucleiConfig, deadline: float | None
) -> dict[str, Any]:
    """Train the entropy network on the clicks of all `images`, and return the result of `fit_module`."""
    settings = config.entropy
    data = EntropyDataModule(
        images,
        dot_radius_px=settings.dot_radius_px,
        crop_px=settings.crop_px,
        batch_size=settings.batch_size,
        validation_share=0,  # a labeller is applied only to its training images
        seed=config.seed,
        cache=stage.scratch_directory,
    )
    write_json(stage.directory / LABELLER_SETTINGS_FILE, dict(EntropyModule(settings).hparams))
    with open_wandb_run(stage.directory, "labeller", config, labels=config.labeller) as tracker:
        return fit_module(
            lambda: EntropyModule(settings),
            data,
            steps=settings.steps,
            deadline=deadline,
            stage=stage,
            config=config,
            tracker=tracker,
        )


def write_entropy_maps(
    stage: Stage, labeller_directory: Path, annotated_images: Sequence[AnnotatedImage], config: NucleiConfig
) -> None:
    """Write one entropy map per image into `stage`, as `<name>.tif`."""
    labeller = PerRankResource(partial(load_entropy_labeller, labeller_directory, config.hardware))

    def get_map_path(annotated_image: AnnotatedImage) -> Path:
        return stage.directory / f"{annotated_image.name}.tif"

    def write_map(annotated_image: AnnotatedImage) -> float:
        entropy = labeller.value.compute_entropy_map(annotated_image.read_image())
        write_entropy_map(get_map_path(annotated_image), entropy)
        return float(entropy.mean())

    title = "Computing entropy maps"
    mean_entropies = list(map_across_ranks(write_map, annotated_images, title, config.hardware, use_threads=True))
    with open_wandb_run(stage.directory, "maps", config, labels=config.labeller) as tracker:
        tracker.log_scores({"mean_entropy": float(np.mean(mean_entropies))})
        if config.tracking.share_images:
            for annotated_image in annotated_images[:_LOGGED_MAP_COUNT]:
                entropy = read_entropy_map(get_map_path(annotated_image))
                log_overlay(tracker, "entropy", annotated_image.read_image(), {"entropy": entropy})
