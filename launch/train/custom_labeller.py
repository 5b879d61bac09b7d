"""Pseudo-labels from a user's labeller, which the setting `labeller` names by import path."""

import inspect
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError, wrap_library_errors
from dotseg.core.nuclei.instances import Instance, extract_instances
from dotseg.core.plugins import import_plugin
from dotseg.datamodules.lazy_sequence import LazySequence
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage
from dotseg.postprocess.nuclei.formats.coco import CocoImage


class CustomLabeller:
    """Calls a function `(image, points_xy) -> labels`, or an instance of a class that is built on the training images.

    Args:
        seed: Seeds the global generators of Python, NumPy and torch.
    """

    def __init__(self, import_path: str, training_images: tuple[AnnotatedImage, ...], seed: int) -> None:
        from pytorch_lightning import seed_everything  # slow to import

        self.description = f"the labeller {import_path}"
        plugin: Any = import_plugin(import_path)
        seed_everything(seed, verbose=False)
        is_trainable = inspect.isclass(plugin)
        with wrap_library_errors(self.description):
            examples = LazySequence(_read_example, training_images)
            self._compute_labels: Any = plugin(examples) if is_trainable else plugin

    def label_image(self, annotated_image: AnnotatedImage) -> CocoImage:
        """Return at most one instance per click, with the click's class.

        Raises:
            DotsegError: If the labeller raises, or returns anything but an (H, W) array of integers from 0 to N.
        """
        image, clicks = annotated_image.read_with_clicks()
        shape_hw = image.shape[:2]
        if not len(clicks):
            return annotated_image.to_coco_image(shape_hw, [])
        with wrap_library_errors(f"{annotated_image.image_path}: {self.description}"):
            labels = np.asarray(self._compute_labels(image.copy(), clicks.points_xy.copy()))
        ids = np.unique(labels) if labels.shape == shape_hw and labels.dtype.kind in "iu" else None
        if ids is None or ids[0] < 0 or ids[-1] > len(clicks):
            id_range = "" if ids is None else f" from {ids[0]} to {ids[-1]}"
            raise DotsegError(
                f"{annotated_image.image_path}: {self.description} returned {labels.dtype}{id_range} of shape "
                f"{labels.shape}; expected integers from 0 to {len(clicks)} of shape {shape_hw}"
            )
        instances: list[Instance] = [
            replace(instance, category=clicks.classes[instance_id - 1])
            for instance, instance_id in zip(extract_instances(labels), ids[ids > 0], strict=True)
        ]
        return annotated_image.to_coco_image(shape_hw, instances)


@lru_cache(maxsize=1)
def load_custom_labeller(import_path: str, training_images: tuple[AnnotatedImage, ...], seed: int) -> CustomLabeller:
    """Build the labeller once for pseudo-labelling and testing, since its constructor may train a network."""
    return CustomLabeller(import_path, training_images, seed)


def _read_example(annotated_image: AnnotatedImage) -> tuple[np.ndarray, np.ndarray]:
    image, clicks = annotated_image.read_with_clicks()
    return image.copy(), clicks.points_xy.copy()
