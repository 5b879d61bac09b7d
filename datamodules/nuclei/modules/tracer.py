"""The tracer's datamodule."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np

from dotseg.core.files import PathLike
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.lazy_sequence import LazySequence
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet, open_images
from dotseg.datamodules.nuclei.samples.tracer_crops import TracerCrops
from dotseg.datamodules.nuclei.scale import BlobResponse, normalise_polarity
from dotseg.datamodules.nuclei.working_size import NucleusSize
from dotseg.datamodules.store import ArrayStore
from dotseg.datamodules.stream import StreamDataModule

log = logging.getLogger("dotseg")
_MAX_TRAINING_CLICKS = 25_000  # bounds the duration of a round on a large dataset
_VALIDATION_BATCHES = 8


class TracerDataModule(StreamDataModule):
    """Synthetic nuclei in the tissue of clicked images, for `TracerModule`.

    With B crops, a training or validation batch has these keys. All lengths are pixels at the working scale.

    - `image`: (B, 4, 96, 96) uint8, RGB and a heatmap of the clicks.
    - `centres_xy`: (B, 14, 2) float32, the simulated clicks on the target nuclei.
    - `inside`: (B, 14, 32, 24) int8, whether the nucleus covers each ray and ring of the polar grid around its click.
      It is -1 in a crop without nuclei.
    - `spread`: (B,) float32, from 0.25 for clicks near the centroid to 1 for clicks anywhere in the nucleus.

    `make_prediction` describes the prediction batches.

    Args:
        images: A directory of images, or the result of `open_images`.
        clicks: A file or a directory of point annotations. Unused if `images` is an `ImageSet`.
        radius_px: The typical nucleus radius, in the images' pixels. By default it is estimated at the clicks.
        batch_size: The number of crops in a step, over all ranks together.
        validation_share: The approximate fraction of the images that is held out, in whole groups. 0 holds out none.
        steps_per_epoch: The number of batches of new random crops in an epoch.
        workers: The number of DataLoader processes. The samples do not depend on it.
        seed: Seeds the split and the random samples.
        cache: A directory for the decoded images. By default, a temporary one.

    Attributes:
        nucleus_size: Resizes an image to the working scale.
    """

    def __init__(
        self,
        images: PathLike | ImageSet,
        clicks: PathLike | None = None,
        *,
        radius_px: float | None = None,
        batch_size: int = 4,
        validation_share: float = 0.1,
        steps_per_epoch: int = 200,
        workers: int = 0,
        seed: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(batch_size, steps_per_epoch, workers, seed, cache)
        self.images = images if isinstance(images, ImageSet) else open_images(images, clicks)
        training_images, validation_images = self.images.split_train_validation(validation_share, seed)
        self.held_out = list(filter(_has_clicks, validation_images))
        self.training, blob_responses = _sample_and_measure_images(training_images, seed)
        self.nucleus_size = NucleusSize.from_blob_responses(blob_responses, radius_px)
        diameter_px = 2 * (radius_px or self.nucleus_size.dataset_response.radius_px)
        log.info("A typical nucleus is about %.0f px wide", diameter_px)

    def make_samples(self, cache: Path) -> TracerCrops:
        """Cache the training images at the working scale, and return their random crops."""
        return self._build_crops(cache, iterate_with_progress(self.training, "Preparing the images"))

    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Return fixed batches of crops from the validation set."""
        if not self.held_out:
            return []
        return self._build_crops(cache, self.held_out).make_batches(_VALIDATION_BATCHES, self.batch_size)

    def make_prediction(self) -> Sequence[Any]:
        """Return every image with clicks, since each needs pseudo-labels.

        Each batch is one image: `name`; `image`, (h, w, 3) uint8, and `points_xy`, (N, 2), both at the working scale;
        `classes`, N names; `scale`, working pixels per original pixel; and `shape_hw`, the original size.
        """
        return LazySequence(self._load_prediction_batch, list(filter(_has_clicks, self.images.annotated_images)))

    @property
    def clicked(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Each (h, w, 3) uint8 training image with its (N, 2) clicks as x and y, at the working scale."""
        crops = self._training_crops
        return LazySequence(lambda index: (crops.store[index][0], crops.points_xy[index]), range(len(crops.store)))

    def with_traced(self, label_images: Iterable[np.ndarray], seed: int) -> Self:
        """Return the datamodule of a further round, whose crops also show real nuclei with pseudo-labels.

        Args:
            label_images: An (h, w) label image for each image of `clicked`. They replace those in the shared cache.
            seed: Seeds the new round's samples.
        """
        crops = self._training_crops
        for index, labels in enumerate(label_images):
            crops.store.replace_target(index, labels)
        next_round = copy(self)
        next_round.trainer = None
        next_round.samples = TracerCrops(crops.store, crops.points_xy, has_traced_labels=True, seed=seed)
        return next_round

    @property
    def _training_crops(self) -> TracerCrops:
        self.setup()
        assert isinstance(self.samples, TracerCrops)
        return self.samples

    def _build_crops(self, cache_directory: Path, annotated_images: Iterable[AnnotatedImage]) -> TracerCrops:
        points_xy = []

        def iterate_arrays() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for annotated_image in annotated_images:
                image, clicks, _ = self.nucleus_size.rescale_to_working_size(*annotated_image.read_with_clicks())
                points_xy.append(clicks.points_xy)
                yield image, np.zeros(image.shape[:2], np.int32)

        store = ArrayStore(cache_directory, iterate_arrays())
        return TracerCrops(store, points_xy, has_traced_labels=False, seed=self.seed)

    def _load_prediction_batch(self, annotated_image: AnnotatedImage) -> dict[str, Any]:
        image, clicks = annotated_image.read_with_clicks()
        working_image, working_clicks, scale = self.nucleus_size.rescale_to_working_size(image, clicks)
        return {
            "name": annotated_image.name,
            "image": working_image,
            "points_xy": working_clicks.points_xy,
            "classes": working_clicks.classes,
            "scale": scale,
            "shape_hw": image.shape[:2],
        }


def _has_clicks(annotated_image: AnnotatedImage) -> bool:
    return bool(annotated_image.annotations and annotated_image.annotations.classes)


def _sample_and_measure_images(
    annotated_images: Sequence[AnnotatedImage], seed: int
) -> tuple[list[AnnotatedImage], list[BlobResponse]]:
    """Select clicked images at random up to `_MAX_TRAINING_CLICKS`, and measure the nucleus size in each."""
    selected_images = []
    blob_responses = []
    click_count = 0
    for index in np.random.default_rng(seed).permutation(len(annotated_images)):
        if click_count >= _MAX_TRAINING_CLICKS:
            break
        image, clicks = annotated_images[index].read_with_clicks()
        if len(clicks):
            selected_images.append(annotated_images[index])
            image = normalise_polarity(image, clicks.points_xy)
            blob_responses.append(BlobResponse.from_clicks(image, clicks.points_xy))
            click_count += len(clicks)
    return selected_images, blob_responses
