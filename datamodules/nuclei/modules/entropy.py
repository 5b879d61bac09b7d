"""The entropy network's datamodule."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.files import PathLike
from dotseg.datamodules.lazy_sequence import LazySequence
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet, open_images
from dotseg.datamodules.nuclei.samples.crops import DotCrops
from dotseg.datamodules.nuclei.simulate import draw_dots
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import StreamDataModule

_VALIDATION_BATCHES = 8


class EntropyDataModule(StreamDataModule):
    """Random crops of images with point annotations, for `EntropyModule`. The images are not resized.

    With B crops of S = `crop_px` pixels, a training or validation batch is a pair: (B, 3, S, S) float32 RGB from 0 to
    1, and a (B, S, S) boolean mask of the dots. `make_prediction` describes the prediction batches.

    Args:
        images: A directory of images, or the result of `open_images`.
        clicks: A file or a directory of point annotations. Unused if `images` is an `ImageSet`.
        dot_radius_px: The radius of the disc that is drawn at each click.
        crop_px: The side of a crop. `EntropyModule` needs the same value.
        batch_size: The number of crops in a step, over all ranks together.
        validation_share: The approximate fraction of the images that is held out, in whole groups. 0 holds out none.
        steps_per_epoch: The number of batches of new random crops in an epoch.
        workers: The number of DataLoader processes. The samples do not depend on it.
        seed: Seeds the split and the random samples.
        cache: A directory for the decoded images. By default, a temporary one.
    """

    def __init__(
        self,
        images: PathLike | ImageSet,
        clicks: PathLike | None = None,
        *,
        dot_radius_px: float = 3.0,
        crop_px: int = 128,
        batch_size: int = 4,
        validation_share: float = 0.1,
        steps_per_epoch: int = 500,
        workers: int = 0,
        seed: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(batch_size, steps_per_epoch, workers, seed, cache)
        self.images = images if isinstance(images, ImageSet) else open_images(images, clicks)
        self.training, self.held_out = self.images.split_train_validation(validation_share, seed)
        self.dot_radius_px = dot_radius_px
        self.crop_px = crop_px

    def make_samples(self, cache: Path) -> DotCrops:
        """Cache the training images, and return their random crops."""
        return self._build_crops(cache, self.training)

    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Return fixed batches of crops from the validation set."""
        if not self.held_out:
            return []
        return self._build_crops(cache, self.held_out).make_batches(_VALIDATION_BATCHES, self.batch_size)

    def make_prediction(self) -> Sequence[Any]:
        """Return every image, since each needs pseudo-labels. A batch has `name` and `image`, (H, W, 3) uint8 RGB."""
        return LazySequence(_load_prediction_batch, self.images.annotated_images)

    def _build_crops(self, cache_directory: Path, annotated_images: Sequence[AnnotatedImage]) -> DotCrops:
        store = ArrayStore(cache_directory, map(self._read_with_dot_target, annotated_images))
        return DotCrops(store, self.crop_px, self.seed)

    def _read_with_dot_target(self, annotated_image: AnnotatedImage) -> tuple[np.ndarray, np.ndarray]:
        image, clicks = annotated_image.read_with_clicks()
        dots = draw_dots(clicks.points_xy, image.shape[:2], self.dot_radius_px)
        is_annotated = annotated_image.get_annotated_mask(image.shape)
        return image, np.where(is_annotated, dots.view(np.int8), np.int8(-1))


def _load_prediction_batch(annotated_image: AnnotatedImage) -> dict[str, Any]:
    return {"name": annotated_image.name, "image": annotated_image.read_image()}
