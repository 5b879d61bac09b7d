"""The starter model's datamodule: a mixture of datasets, with each image resized to the working scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.modules.dense import rescale_examples
from dotseg.datamodules.nuclei.modules.detectors import TrainingExample
from dotseg.datamodules.nuclei.samples.dense_crops import DenseCrops, LabelSampler
from dotseg.datamodules.nuclei.samples.stains import simulate_other_stain
from dotseg.datamodules.stream import StreamDataModule

_OTHER_STAIN_FRACTION = 0.25  # of the H&E crops
_MARGIN_PX = 48  # in working pixels
_ELONGATED_FRACTION = 0.12  # of the crops, which are stretched to imitate spindle-shaped nuclei


@dataclass(frozen=True)
class SourceDataset:
    """One dataset of the mixture.

    Attributes:
        annotated_images: Images with instance labels.
        crop_fraction: Its relative weight among the crops.
        is_he: Whether it is H&E, from which other stains can be simulated.
    """

    annotated_images: Sequence[AnnotatedImage]
    crop_fraction: float
    is_he: bool


class StarterDataModule(StreamDataModule):
    """Random 128 px crops from several datasets, in the training batches of `DenseDataModule`.

    Args:
        sources: The datasets to mix.
        classes: The class names. A nucleus of any other class has no class target.
        batch_size: The number of crops in a step, over all ranks together.
        cache: A directory for the decoded images.
    """

    def __init__(self, sources: Sequence[SourceDataset], classes: Sequence[str], batch_size: int, cache: Path) -> None:
        super().__init__(batch_size, steps_per_epoch=500, workers=0, seed=0, cache=cache)
        self.sources = sources
        self.class_indices = {name: index for index, name in enumerate(classes)}

    def make_samples(self, cache: Path) -> DenseCrops:
        """Cache the images at the working scale, and return their random crops."""
        examples, weights, is_he = [], [], []
        for source in self.sources:
            source_examples = [self._build_example(image) for image in source.annotated_images]
            # With the square root, neither crowded nor nearly empty images dominate.
            source_weights = np.sqrt([len(example.coco.instances) for example in source_examples])
            examples += source_examples
            weights += list(source.crop_fraction * source_weights / source_weights.sum())
            is_he += [source.is_he] * len(source_examples)
        store, nuclei = rescale_examples(examples, 1, cache)
        crops = _StarterCrops(store, nuclei, crop_px=128, seed=self.seed)
        crops.probabilities = np.array(weights) / sum(weights)
        crops.is_he = is_he
        return crops

    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Return no batches: the starter is evaluated after training."""
        return []

    def make_prediction(self) -> Sequence[Any]:
        """Return no batches."""
        return []

    def _build_example(self, annotated_image: AnnotatedImage) -> TrainingExample:
        coco = annotated_image.read_coco()
        class_indices = np.array([self.class_indices.get(nucleus.category, -1) for nucleus in coco.instances], np.int64)
        zoom = compute_working_scale([nucleus.area for nucleus in coco.instances])
        return TrainingExample(annotated_image, coco, class_indices, zoom)


def compute_working_scale(areas_px: Sequence[int]) -> float:
    """Return the resize factor that gives the median nucleus a radius of `RADIUS_PX`, or 1 without nuclei."""
    return float(RADIUS_PX / np.sqrt(np.median(areas_px) / np.pi)) if areas_px else 1.0


class _StarterCrops(DenseCrops):
    is_he: list[bool]

    def sample_location(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Keep the crop's centre away from the borders, since a small image would give mostly padding."""
        index, _ = super().sample_location(rng)
        size_xy = np.array(self.store[index][1].shape[::-1])
        margin_xy = np.minimum(_MARGIN_PX / self.nuclei[index].scale, size_xy / 2)
        return index, rng.uniform(margin_xy, size_xy - margin_xy)

    def draw_zoom_xy(self, rng: np.random.Generator) -> np.ndarray:
        zoom_xy = super().draw_zoom_xy(rng)
        if rng.random() < _ELONGATED_FRACTION:
            stretch = rng.uniform(1.2, 1.6)
            return zoom_xy * (stretch, 1 / stretch)
        return zoom_xy

    def augment_stain(
        self, crop: np.ndarray, index: int, sample_labels: LabelSampler, rng: np.random.Generator
    ) -> np.ndarray:
        if self.is_he[index] and rng.random() < _OTHER_STAIN_FRACTION:
            pixels_xy = np.indices(crop.shape[:2], np.float32).T
            return simulate_other_stain(crop, sample_labels(pixels_xy), rng)
        return super().augment_stain(crop, index, sample_labels, rng)
