"""Packing labelled images into the batch that an MMDetection model's data preprocessor takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dotseg.mmdet_configs.build import build_pipeline


def pack_batch(examples: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> dict[str, list[Any]]:
    """Return the `inputs` and `data_samples` of a training batch.

    Args:
        examples: Each is an (H, W, 3) image, its (H, W) label image, and the class index of each instance id.
    """
    pipeline = build_pipeline([{"type": "SplitLabelImage"}, {"type": "PackDetInputs", "meta_keys": ["img_shape"]}])
    samples = [
        pipeline({"img": image, "img_shape": labels.shape, "label_image": labels, "classes": class_indices})
        for image, labels, class_indices in examples
    ]
    return {key: [sample[key] for sample in samples] for key in samples[0]}
