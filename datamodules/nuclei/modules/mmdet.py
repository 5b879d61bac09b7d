"""The datamodule of any MMDetection config."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dotseg.core.files import PathLike
from dotseg.core.nuclei.outlines import resize_image
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.detectors import DetectorDataModule, TrainingExample
from dotseg.datamodules.nuclei.samples.detection_crops import DetectionCrops
from dotseg.datamodules.store import ArrayStore
from dotseg.mmdet_configs.loading import DetectorConfig, adapt_config_to_data, load_detector_config


def load_fitted_config(
    source: PathLike,
    classes: Sequence[str],
    crop_px: int | None = None,
    batch_size: int | None = None,
    pretrained: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> DetectorConfig:
    """Load an MMDetection config, and adapt it to `classes`. `MMDetDataModule` documents the other parameters."""
    config = load_detector_config(str(source), overrides)
    adapt_config_to_data(config, classes, crop_px, batch_size, pretrained)
    return config


class MMDetDataModule(DetectorDataModule):
    """Random crops that pass through an MMDetection config's training pipeline, for `MMDetModule(data.config)`.

    The crops are at the dataset's pixel size, and those of an epoch add up to the annotated area. A training batch has
    two lists with one entry per crop: `inputs`, (3, H, W) uint8 tensors; and `data_samples`, `DetDataSample`s whose
    `gt_instances` hold `bboxes` as x1, y1, x2, y2 in pixels, `masks` and `labels`. `make_validation` and
    `make_prediction` describe the other batches.

    Args:
        images: A directory of images, or the result of `open_images` with masks or a COCO file.
        labels: A directory of label images, or a COCO `.json` file. Unused if `images` is an `ImageSet`.
        config: The name of a built-in config, or the path of a `.py` config file.
        overrides: New values for the config, by dotted key, such as `{"optim_wrapper.optimizer.lr": 0.01}`.
        pretrained: Whether to load the pretrained weights that the config names.
        predict: An image or a directory for `Trainer.predict`. By default, the validation set.
        crop_px: The side of a crop. By default, the config's.
        batch_size: The number of crops in a step, over all ranks together. By default, the config's.
        merge_classes: Train on one class, whatever the labels' classes.
        validation_share: The approximate fraction of the images that is held out, in whole groups. 0 holds out none.
        workers: The number of DataLoader processes. The samples do not depend on it.
        seed: Seeds the split and the random samples.
        cache: A directory for the decoded images. By default, a temporary one.

    Attributes:
        config: The config, adapted to the classes, the crop size and the epoch length.
    """

    def __init__(
        self,
        images: PathLike | ImageSet,
        labels: PathLike | None = None,
        *,
        config: PathLike = "mask-rcnn-r50",
        overrides: Mapping[str, Any] | None = None,
        pretrained: bool = True,
        predict: PathLike | None = None,
        crop_px: int | None = None,
        batch_size: int | None = None,
        merge_classes: bool = False,
        validation_share: float = 0.1,
        workers: int = 0,
        seed: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(batch_size=1, steps_per_epoch=1, workers=workers, seed=seed, cache=cache)
        self.read_examples(images, labels, predict, validation_share, merge_classes)
        self.config = load_fitted_config(config, self.classes, crop_px, batch_size, pretrained, overrides)
        self.batch_size = self.config["train_dataloader"]["batch_size"]
        crop_area_px = self.config["dotseg"]["crop_px"] ** 2
        crop_count = sum(max(_compute_annotated_area_px(example) / crop_area_px, 1) for example in self.examples)
        self.steps_per_epoch = math.ceil(crop_count / self.batch_size)
        self.config["dotseg"]["epoch_steps"] = self.steps_per_epoch

    def make_samples(self, cache: Path) -> DetectionCrops:
        """Cache the training images at the dataset's pixel size, and return their random crops."""
        store = ArrayStore(cache, map(_resize_to_dataset_resolution, self.examples))
        return DetectionCrops(store, [example.class_indices for example in self.examples], self.config, self.seed)


def _compute_annotated_area_px(example: TrainingExample) -> float:
    ignored_area_px = example.coco.ignore_region.area if example.coco.ignore_region else 0
    return (math.prod(example.coco.shape_hw) - ignored_area_px) * example.zoom**2


def _resize_to_dataset_resolution(example: TrainingExample) -> tuple[np.ndarray, np.ndarray]:
    image = resize_image(example.annotated_image.read_image(), example.zoom)
    return image, cv2.resize(example.coco.to_label_image(), image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
