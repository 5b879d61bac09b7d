"""The dense detector's datamodule."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dotseg.core.files import PathLike
from dotseg.core.nuclei.instances import compute_centroids
from dotseg.core.nuclei.outlines import RADIUS_PX, resize_image, scale_points_xy
from dotseg.datamodules.nuclei.dataset import ImageSet
from dotseg.datamodules.nuclei.modules.detectors import DetectorDataModule, TrainingExample
from dotseg.datamodules.nuclei.samples.dense_crops import DenseCrops, NucleusTargets
from dotseg.datamodules.store import ArrayStore
from dotseg.postprocess.nuclei.tiling import round_scale_for_tiling

_MAX_SCALE = 4.0
_NEW_SAMPLE_FRACTION = 0.4  # the minimum fraction of crops from newly annotated images, when fine-tuning


class DenseDataModule(DetectorDataModule):
    """Random crops of images with instance labels, for `DenseModule(data.classes, data.scale)`.

    With B crops of S = `crop_px` pixels and K target nuclei in each, a training batch has these keys. All lengths are
    pixels of the crop, and -1 marks a target that the loss ignores.

    - `image`: (B, 3, S, S) uint8 RGB.
    - `heat`: (B, S / 2, S / 2) float32, a Gaussian of height 1 at each nucleus.
    - `centres_xy`: (B, K, 2) float32, a point near the centroid of each target nucleus.
    - `inside`: (B, K, 32, 24) int8, whether the nucleus covers each ray and ring of the polar grid around that point.
    - `classes`: (B, K) int64 indices into `classes`.

    `make_validation` and `make_prediction` describe the other batches.

    Args:
        images: A directory of images, or the result of `open_images` with masks or a COCO file.
        labels: A directory of label images, or a COCO `.json` file. Unused if `images` is an `ImageSet`.
        predict: An image or a directory for `Trainer.predict`. By default, the validation set.
        crop_px: The side of a crop, at the working scale. `DenseModule` needs the same value.
        batch_size: The number of crops in a step, over all ranks together.
        merge_classes: Train on one class, whatever the labels' classes.
        scale_each_image: Resize each image so that its median nucleus has `RADIUS_PX`, for a model that estimates
            each image's scale. `scale` is then 1.
        validation_share: The approximate fraction of the images that is held out, in whole groups. 0 holds out none.
        steps_per_epoch: The number of batches of new random crops in an epoch.
        workers: The number of DataLoader processes. The samples do not depend on it.
        seed: Seeds the split and the random samples.
        cache: A directory for the decoded images. By default, a temporary one.

    Attributes:
        scale: The factor from the dataset's pixel size to the working scale, at which a nucleus has `RADIUS_PX`.
    """

    def __init__(
        self,
        images: PathLike | ImageSet,
        labels: PathLike | None = None,
        *,
        predict: PathLike | None = None,
        crop_px: int = 128,
        batch_size: int = 4,
        merge_classes: bool = False,
        scale_each_image: bool = False,
        validation_share: float = 0.1,
        steps_per_epoch: int = 500,
        workers: int = 0,
        seed: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(batch_size, steps_per_epoch, workers, seed, cache)
        self.read_examples(images, labels, predict, validation_share, merge_classes)
        self.crop_px = crop_px
        self.scale = round_scale_for_tiling(min(RADIUS_PX / self.radius_px, _MAX_SCALE))
        if scale_each_image:
            self.examples = [self._zoom_to_working_size(example) for example in self.examples]
            self.zoom_factor = self.scale
            self.scale = 1.0
            self.radius_px = RADIUS_PX

    def _zoom_to_working_size(self, example: TrainingExample) -> TrainingExample:
        radius_px = float(np.median(example.radii_px)) if example.coco.instances else self.radius_px
        return replace(example, zoom=min(example.zoom * RADIUS_PX / radius_px, _MAX_SCALE))

    def make_samples(self, cache: Path) -> DenseCrops:
        """Cache the training images at the working scale, and return their random crops."""
        store, nuclei = rescale_examples(self.examples, self.scale, cache)
        crops = DenseCrops(store, nuclei, self.crop_px, self.seed)
        is_new = np.array([example.annotated_image in self.images.new_sample_counts for example in self.examples])
        crops.oversample_images(is_new, _NEW_SAMPLE_FRACTION)
        return crops


def rescale_examples(
    examples: Sequence[TrainingExample], scale: float, cache_directory: Path
) -> tuple[ArrayStore, list[NucleusTargets]]:
    """Resize each image and its targets by `scale` times its `zoom`. The label images keep their size."""
    arrays = (
        (resize_image(example.annotated_image.read_image(), scale * example.zoom), example.coco.to_label_image())
        for example in examples
    )
    nuclei = []
    for example in examples:
        image_scale = scale * example.zoom
        centroids_xy = scale_points_xy(compute_centroids(example.coco.instances), image_scale)
        nuclei.append(NucleusTargets(centroids_xy, example.radii_px * scale, example.class_indices, image_scale))
    return ArrayStore(cache_directory, arrays), nuclei
