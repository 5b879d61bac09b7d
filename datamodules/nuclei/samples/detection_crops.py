"""Training crops that pass through the pipeline of an MMDetection config."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.samples.crops import Crops
from dotseg.datamodules.store import ArrayStore
from dotseg.mmdet_configs.build import build_pipeline
from dotseg.mmdet_configs.custom_imports import import_custom_modules
from dotseg.mmdet_configs.loading import DetectorConfig
from dotseg.mmdet_configs.pipelines import get_training_transforms

_MAX_ATTEMPTS = 100


class DetectionCrops(Crops):
    """Samples of a config's training pipeline.

    Args:
        store: Images and label images, which replace the pipeline's file loaders.
        classes: For each image, the class index of each instance id from 1.
    """

    def __init__(self, store: ArrayStore, classes: Sequence[np.ndarray], config: DetectorConfig, seed: int) -> None:
        super().__init__(store, seed)
        self.classes = classes
        self.config = config

    @cached_property
    def pipeline(self) -> Callable[[dict[str, Any]], Any]:
        """The config's training transforms, built on first use."""
        import_custom_modules(self.config)
        return build_pipeline(get_training_transforms(self.config))

    def __getstate__(self) -> dict[str, Any]:
        """Omit the pipeline: a spawned worker has to import the config's custom modules before it builds one."""
        return {key: value for key, value in vars(self).items() if key != "pipeline"}

    def draw_sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Return the pipeline's output for one crop: `inputs` and `data_samples`."""
        for _ in range(_MAX_ATTEMPTS):  # some MMDetection transforms drop a crop without nuclei
            index, image, labels = self.sample_arrays(rng, self.config["dotseg"]["crop_px"])
            seed = int(rng.integers(2**32))
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002  (MMDetection's transforms draw from the global generators)
            crop = {"img": image, "label_image": labels, "classes": self.classes[index], "seed": seed, "img_id": index}
            if (sample := self.pipeline(crop)) is not None:
                return dict(sample)
        raise DotsegError(f"the config's training pipeline dropped {_MAX_ATTEMPTS} crops in a row")

    def collate_samples(self, samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
        """Collate into lists, which the model's data preprocessor pads and stacks."""
        return {key: [sample[key] for sample in samples] for key in samples[0]}
