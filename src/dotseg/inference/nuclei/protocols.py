"""The interface that every detector implements."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dotseg.core.nuclei.instances import Instance


class Detector(Protocol):
    """A network that detects nuclei, with uncalibrated scores."""

    @property
    def classes(self) -> Sequence[str]:
        """The class names that it predicts."""
        ...

    @property
    def scale(self) -> float:
        """The factor by which it enlarges an image that has the model's pixel size."""
        ...

    def detect(self, image: np.ndarray, zoom: float) -> list[Instance]:
        """Return every scored detection. They may overlap.

        Args:
            image: (H, W, 3) uint8 RGB.
            zoom: The factor that resamples `image` to the model's pixel size.
        """
        ...
