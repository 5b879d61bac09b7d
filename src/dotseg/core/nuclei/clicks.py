"""Point annotations and their class names."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from dotseg.core.nuclei.instances import Instance


@dataclass(frozen=True)
class Clicks:
    """The point annotations of one image: (N, 2) pixel indices as x and y, and N class names."""

    points_xy: np.ndarray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.classes)

    def select_by_mask(self, keep_mask: np.ndarray) -> Self:
        """Return the clicks where the (N,) `keep_mask` is true."""
        return type(self)(self.points_xy[keep_mask], list(compress(self.classes, keep_mask)))

    @classmethod
    def from_instance_centres(cls, nuclei: list[Instance]) -> Self:
        """Put one click in each nucleus, on the pixel of its mask that is nearest to its centroid."""
        points_xy = np.array([nucleus.find_nearest_pixel_xy(nucleus.centroid_xy) for nucleus in nuclei], np.int64)
        return cls(points_xy.reshape(-1, 2), [nucleus.category for nucleus in nuclei])


def deduplicate_class_names(counts: Counter[str]) -> list[str]:
    """Return the sorted class names. Those that differ only in case are merged under the most frequent spelling."""
    spellings = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    return [spellings[key] for key in sorted(spellings)]
