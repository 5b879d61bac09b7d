"""The base of the detectors' datamodules: images with instances, validation tiles and prediction batches."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.files import PathLike
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.datamodules.lazy_sequence import LazySequence
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.datamodules.nuclei.dataset import ImageSet, open_images
from dotseg.datamodules.nuclei.images.files import find_images, open_image_reader
from dotseg.datamodules.splits import sample_subset
from dotseg.datamodules.stream import StreamDataModule
from dotseg.postprocess.nuclei.formats.coco import CocoImage
from dotseg.postprocess.nuclei.tiling import iterate_tiles

_MAX_VALIDATION_TILES = 12  # enough for a learning curve, at a small fraction of the training time
_VALIDATION_TILE_PX = 384


@dataclass(frozen=True)
class TrainingExample:
    """One training image with its N instances.

    Attributes:
        class_indices: (N,), in the order of `coco.instances`.
        zoom: The factor that resizes the image to the dataset's pixel size.
    """

    annotated_image: AnnotatedImage
    coco: CocoImage
    class_indices: np.ndarray
    zoom: float

    @property
    def radii_px(self) -> np.ndarray:
        """The (N,) equivalent radii of the instances, at the dataset's pixel size."""
        return np.sqrt(np.array([instance.area for instance in self.coco.instances]) / np.pi) * self.zoom


class DetectorDataModule(StreamDataModule, ABC):
    """Reads and splits instance labels. A subclass calls `read_examples`, and implements `make_samples`.

    Attributes:
        classes: The class names, in the order of their indices.
        examples: The training set.
        held_out: The validation set.
        radius_px: The typical nucleus radius, at the dataset's pixel size.
        zoom_factor: Multiplies the `zoom` of validation and prediction batches.
    """

    zoom_factor = 1.0

    def read_examples(
        self,
        images: PathLike | ImageSet,
        labels: PathLike | None,
        predict: PathLike | None,
        validation_fraction: float,
        merge_classes: bool,
    ) -> None:
        """Open and split the dataset. `DenseDataModule` documents the parameters.

        Raises:
            DotsegError: If the annotations are clicks, or the training set has no instance.
        """
        if not isinstance(images, ImageSet):
            is_coco = str(labels).lower().endswith(".json")
            images = open_images(images, coco=labels) if is_coco else open_images(images, masks=labels)
        if images.kind != "masks":
            raise DotsegError("a detector needs outlines, not clicks; convert them with `--detector none` first")
        self.images = images
        self.predict = predict
        self.merge_classes = merge_classes
        self.classes = [DEFAULT_CLASS] if merge_classes else images.classes
        training_images, self.held_out = images.split_train_validation(validation_fraction, self.seed)
        self.examples = [self._build_example(image) for image in training_images]
        # A median over all instances would be dominated by images that are crowded with small nuclei.
        image_radii_px = [np.median(example.radii_px) for example in self.examples if example.coco.instances]
        if not image_radii_px:
            raise DotsegError(
                f"{training_images[0].annotation_path}: holds no instance to learn from; train the labeller for longer"
            )
        self.radius_px = float(np.median(image_radii_px))

    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Return up to 12 tiles with nuclei from the validation set.

        Each batch is one tile: `image`, (H, W, 3) uint8 RGB; `labels`, (H, W) int32 instance ids, with 0 for
        background and -1 for unannotated pixels; and `zoom`, the factor to the dataset's pixel size.
        """
        annotated_images = sample_subset(self.held_out, _MAX_VALIDATION_TILES)
        batches = []
        for annotated_image in annotated_images:
            image = annotated_image.read_image()
            labels = annotated_image.read_coco().to_label_image()
            zoom = self.zoom_factor * self.images.get_zoom(annotated_image)
            tiles = iterate_tiles(labels.shape, round(_VALIDATION_TILE_PX / zoom), 0)
            windows = [window for window, _ in tiles if labels[window].max() > 0]
            for window in sample_subset(windows, _MAX_VALIDATION_TILES // len(annotated_images)):
                batches.append({"image": image[window].copy(), "labels": labels[window].copy(), "zoom": zoom})
        return batches

    def make_prediction(self) -> Sequence[Any]:
        """Return the images under `predict`, or else the validation set, or else all images.

        Each batch is one image: `name`; `image`, (H, W, 3) uint8 RGB; and `zoom`.
        """
        if self.predict is not None:
            return LazySequence(self._load_external_image, list(find_images([Path(self.predict)]).items()))
        return LazySequence(self._load_dataset_image, self.held_out or self.images.annotated_images)

    def _build_example(self, annotated_image: AnnotatedImage) -> TrainingExample:
        coco = annotated_image.read_coco()
        class_keys = [name.casefold() for name in self.classes]
        class_indices = [
            0 if self.merge_classes else class_keys.index(instance.category.casefold()) for instance in coco.instances
        ]
        zoom = self.images.get_zoom(annotated_image)
        return TrainingExample(annotated_image, coco, np.array(class_indices, np.int64), zoom)

    def _load_dataset_image(self, annotated_image: AnnotatedImage) -> dict[str, Any]:
        zoom = self.zoom_factor * self.images.get_zoom(annotated_image)
        return {"name": annotated_image.name, "image": annotated_image.read_image(), "zoom": zoom}

    def _load_external_image(self, name_and_path: tuple[str, Path]) -> dict[str, Any]:
        name, path = name_and_path
        reader = open_image_reader(path, training_channel=self.images.channel)
        dataset_um_per_px = self.images.um_per_px
        zoom = reader.um_per_px / dataset_um_per_px if reader.um_per_px and dataset_um_per_px else 1.0
        return {"name": name, "image": reader.read(), "zoom": self.zoom_factor * zoom}
