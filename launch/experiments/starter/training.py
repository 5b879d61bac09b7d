"""Training the starter's tracer and detector, on five public data sets and on synthetic nuclei."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from dotseg.core.file_names import COCO_FILE, DENSE_FILE, TRACER_FILE, WEIGHTS_FILE
from dotseg.core.files import write_bytes, write_json
from dotseg.core.nuclei.instances import build_label_image
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet, open_images
from dotseg.datamodules.nuclei.modules.starter import SourceDataset, StarterDataModule
from dotseg.datamodules.nuclei.modules.tracer import TracerDataModule
from dotseg.datamodules.stream import StreamDataModule
from dotseg.inference.nuclei.detectors import read_dense_spec
from dotseg.launch.config.base import RunConfig
from dotseg.launch.config.nuclei import StarterConfig
from dotseg.launch.report.tracking import open_wandb_run
from dotseg.launch.runs.loading import load_tracer_labeller
from dotseg.launch.runs.stage import Stage
from dotseg.launch.train.nuclei.stages.tracer import measure_tracer_statistics
from dotseg.launch.train.trainer import fit_module
from dotseg.lightning_modules.nuclei.dense_module import DenseModule
from dotseg.lightning_modules.nuclei.settings import ResolvedDenseSettings
from dotseg.lightning_modules.nuclei.tracer import TracerModule
from dotseg.lightning_modules.scheduled import ScheduledModule
from dotseg.postprocess.nuclei.formats.coco import write_coco

# Of the detector's training crops.
_CROP_FRACTIONS = {"brca_m2c": 0.3, "tnbc": 0.2, "dsb2018": 0.12, "nuinsseg": 0.32, "bsst265": 0.06}
_FLUORESCENCE_DATASETS = ("dsb2018", "bsst265")
_CONTINUATION_LR_FACTOR = 0.35  # when training continues from an earlier starter
_HELD_OUT_FRACTION = 0.06  # of each data set, for calibration


class StarterDatasets:
    """The training splits of the five data sets. brca_m2c has clicks with classes, and the others have masks."""

    def __init__(self, data_directory: Path) -> None:
        brca_directory = data_directory / "brca_m2c/train"
        self.image_sets = {"brca_m2c": open_images(brca_directory / "images", brca_directory / "clicks")}
        for name in ("tnbc", "dsb2018", "nuinsseg", "bsst265"):
            directory = data_directory / name / "train"
            self.image_sets[name] = open_images(directory / "images", masks=directory / "labels")
        self.fingerprints = [image_set.fingerprint for image_set in self.image_sets.values()]

    def split_dataset(self, name: str) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
        """Return one data set's training images and held-out images."""
        return self.image_sets[name].split_train_validation(_HELD_OUT_FRACTION, seed=0)

    def concatenate_splits(self, held_out: bool) -> list[AnnotatedImage]:
        """Return the held-out images of all data sets, or else their training images."""
        images = []
        for name in self.image_sets:
            training_images, held_out_images = self.split_dataset(name)
            images += held_out_images if held_out else training_images
        return images


def train_tracer(
    stage: Stage, datasets: StarterDatasets, config: StarterConfig, pretrained: Stage | None
) -> dict[str, Any]:
    """Train the tracer, or copy that of `pretrained`, and measure its statistics on brca_m2c."""
    if pretrained:
        write_bytes(stage.directory / WEIGHTS_FILE, (pretrained.directory / TRACER_FILE).read_bytes())
    else:
        _fit_module(stage, TracerModule, _build_tracer_datamodule(stage, datasets), config.tracer_steps, config)
    brca_set = datasets.image_sets["brca_m2c"]
    brca_data = TracerDataModule(brca_set, validation_share=0, cache=stage.scratch_directory / "brca")
    return {"survey": measure_tracer_statistics(stage.directory, brca_data, config.hardware)}


def _build_tracer_datamodule(stage: Stage, datasets: StarterDatasets) -> TracerDataModule:
    """Return synthetic nuclei in the tissue of three data sets, together with their ground-truth masks."""
    brca_images, tnbc_images, dsb_images = (datasets.split_dataset(name)[0] for name in ("brca_m2c", "tnbc", "dsb2018"))
    # Subsampling and repetition balance the data sets.
    images = [*brca_images[::3], *tnbc_images, *map(replace, tnbc_images), *dsb_images[::2]]
    image_set = _build_combined_image_set(images, datasets)
    synthetic_data = TracerDataModule(image_set, validation_share=0, cache=stage.scratch_directory)
    return synthetic_data.with_traced(_iterate_true_labels(synthetic_data), seed=0)


def _iterate_true_labels(data: TracerDataModule) -> Iterator[np.ndarray]:
    """Yield each training image's label image at the tracer's resolution. It is empty for an image with clicks."""
    for annotated_image, (resized_pixels, _) in zip(data.training, data.clicked, strict=True):
        if annotated_image.annotations:
            yield build_label_image([], resized_pixels.shape[:2])
            continue
        pixels, nuclei = annotated_image.read_with_nuclei()
        scale = resized_pixels.shape[1] / pixels.shape[1]
        resized_nuclei = [nucleus.scale_by(scale, resized_pixels.shape) for nucleus in nuclei]
        yield build_label_image(list(filter(None, resized_nuclei)), resized_pixels.shape[:2])


def _build_combined_image_set(images: list[AnnotatedImage], datasets: StarterDatasets) -> ImageSet:
    # Class counts only guide the validation split, and this set has none.
    placeholder_counts = [datasets.image_sets["tnbc"].class_counts[0]] * len(images)
    return ImageSet(images, placeholder_counts, [image.name for image in images], [], {}, None, "")


def trace_clicks(stage: Stage, tracer_directory: Path, datasets: StarterDatasets, config: StarterConfig) -> None:
    """Write the tracer's pseudo-labels for brca_m2c's clicks as the stage's COCO file."""
    labeller = load_tracer_labeller(tracer_directory, config.hardware)
    brca_set = datasets.image_sets["brca_m2c"]
    coco_images = []
    for annotated_image in brca_set.annotated_images:
        pixels, clicks = annotated_image.read_with_clicks()
        instances = labeller.trace_instances(pixels, clicks)
        coco_images.append(annotated_image.to_coco_image(pixels.shape, instances))
    write_coco(stage.directory / COCO_FILE, coco_images, brca_set.classes)


def build_detector_datamodule(
    outlines_path: Path, datasets: StarterDatasets, cache_directory: Path
) -> StarterDataModule:
    """Return the detector's training data. `outlines_path` is the COCO file that `trace_clicks` wrote."""
    brca_set = datasets.image_sets["brca_m2c"].replace_annotations(outlines_path)
    images = {name: datasets.split_dataset(name)[0] for name in datasets.image_sets}
    images["brca_m2c"] = brca_set.split_train_validation(_HELD_OUT_FRACTION, seed=0)[0]
    sources = [
        SourceDataset(images[name], fraction, is_he=name not in _FLUORESCENCE_DATASETS)
        for name, fraction in _CROP_FRACTIONS.items()
    ]
    return StarterDataModule(sources, brca_set.classes, ResolvedDenseSettings().batch_size, cache_directory)


def train_detector(
    stage: Stage, outlines_path: Path, datasets: StarterDatasets, config: StarterConfig, pretrained: Stage | None
) -> dict[str, Any]:
    """Train the dense detector. It also learns brca_m2c's classes, as pretraining for a user's classes."""
    classes = datasets.image_sets["brca_m2c"].classes
    settings = ResolvedDenseSettings(
        steps=config.detector_steps, rate_share=_CONTINUATION_LR_FACTOR if pretrained else 1
    )

    def build_module() -> DenseModule:
        if not pretrained:
            return DenseModule(classes, 1, settings)
        spec = read_dense_spec(pretrained.directory)
        module = DenseModule(classes, 1, settings, spec.encoder.model_dump(), spec.context)
        module.load_pretrained_weights(safetensors.torch.load_file(pretrained.directory / WEIGHTS_FILE), spec.classes)
        return module

    write_json(stage.directory / DENSE_FILE, build_module().spec.model_dump())
    datamodule = build_detector_datamodule(outlines_path, datasets, stage.scratch_directory)
    return _fit_module(stage, build_module, datamodule, settings.steps, config)


def _fit_module(
    stage: Stage,
    build_module: Callable[[], ScheduledModule],
    datamodule: StreamDataModule,
    steps: int,
    config: RunConfig,
) -> dict[str, Any]:
    with open_wandb_run(stage.directory, f"starter-{stage.directory.name}", config) as tracker:
        return fit_module(
            build_module, datamodule, steps=steps, deadline=None, stage=stage, config=config, tracker=tracker
        )
