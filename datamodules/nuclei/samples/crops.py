"""Sampling crop locations from annotated tissue, and the training crops of the entropy network."""

import numpy as np
import torch

from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import RandomSampleDataset
from dotseg.mmdet_configs.augment import Augmentation

_BLOCK_PX = 8  # the stride of the grid on which annotated tissue is indexed


class Crops(RandomSampleDataset):
    """The base of datasets that crop uniformly from the annotated area of their images.

    Args:
        store: (H, W, 3) uint8 images with 2-D integer targets, in which -1 marks unannotated pixels.
    """

    def __init__(self, store: ArrayStore, seed: int) -> None:
        super().__init__(seed)
        self.store = store
        self.annotated_blocks: dict[int, np.ndarray] = {}  # (N, 2) grid x and y, for each partly annotated image
        areas = []
        for index in range(len(store)):
            is_annotated = store[index][1][::_BLOCK_PX, ::_BLOCK_PX] >= 0
            areas.append(is_annotated.sum() + 1e-9)
            if is_annotated.any() and not is_annotated.all():
                self.annotated_blocks[index] = np.argwhere(is_annotated)[:, ::-1].astype(np.int32)
        self.probabilities = np.array(areas) / sum(areas)

    def oversample_images(self, is_selected: np.ndarray, min_fraction: float) -> None:
        """Draw at least `min_fraction` of the crops from the images where the (N,) mask `is_selected` is true."""
        fraction = self.probabilities[is_selected].sum()
        if is_selected.any() and fraction < min_fraction:
            self.probabilities *= np.where(is_selected, min_fraction / fraction, (1 - min_fraction) / (1 - fraction))

    def sample_location(self, rng: np.random.Generator) -> tuple[int, np.ndarray | None]:
        """Return an image index, and the x and y of an annotated target pixel, or None if all are annotated."""
        index = int(rng.choice(len(self.store), p=self.probabilities))
        blocks_xy = self.annotated_blocks.get(index)
        if blocks_xy is None:
            return index, None
        return index, blocks_xy[rng.integers(len(blocks_xy))] * _BLOCK_PX

    def sample_arrays(self, rng: np.random.Generator, crop_px: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return an image index, the image and its target: whole if fully annotated, else around an annotated pixel."""
        index, point_xy = self.sample_location(rng)
        image, target = self.store[index]
        if point_xy is None:
            return index, image, target
        x, y = np.minimum(point_xy - crop_px // 2, np.array(target.shape[::-1]) - crop_px).clip(0)
        window = np.s_[y : y + crop_px, x : x + crop_px]
        return index, image[window], target[window]


class DotCrops(Crops):
    """Augmented crops with their point annotations, for the entropy network."""

    def __init__(self, store: ArrayStore, crop_px: int, seed: int) -> None:
        super().__init__(store, seed)
        self.crop_px = crop_px
        self.augment = Augmentation(crop_px)

    def draw_sample(self, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a (3, crop_px, crop_px) float32 RGB image from 0 to 1, and a (crop_px, crop_px) mask of dots."""
        _, image, dots = self.sample_arrays(rng, self.crop_px)
        image, dots = self.augment(image, dots, int(rng.integers(2**32)))
        return torch.tensor(image).permute(2, 0, 1) / 255, torch.tensor(dots, dtype=torch.bool)
