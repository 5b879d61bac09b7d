"""A scan without the zero padding that reslicing, masking or registration has added."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dotseg.core.volumes.geometry import Box, Geometry
from dotseg.datamodules.volumes.scans import Scan


@dataclass(frozen=True)
class CroppedScan:
    """The bounding box of a scan's non-zero voxels, in RAS order.

    Training and inference see only this, so that padding cannot change a result.

    Attributes:
        sequences: The (X, Y, Z) float32 intensities of each sequence.
        box: The position of the crop in the uncropped scan.
    """

    sequences: list[np.ndarray]
    geometry: Geometry
    box: Box
    uncropped_shape: tuple[int, ...]

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        """Decode and crop all sequences of `scan`."""
        return cls.from_sequences([sequence.read_intensities() for sequence in scan.sequences], scan.geometry)

    @classmethod
    def from_sequences(cls, sequences: list[np.ndarray], geometry: Geometry) -> Self:
        """Crop intensities in RAS order. `geometry` is the uncropped scan's, in any axis order."""
        box = tuple(_find_nonzero_range([np.moveaxis(voxels, axis, 0) for voxels in sequences]) for axis in range(3))
        cropped_geometry = geometry.get_ras_geometry().crop_to_box(box)
        return cls([voxels[box] for voxels in sequences], cropped_geometry, box, sequences[0].shape)

    @property
    def intensities(self) -> np.ndarray:
        """The first sequence."""
        return self.sequences[0]

    def contains_labels(self, labels: np.ndarray) -> bool:
        """Return whether all nonzero `labels`, which cover the uncropped scan, lie in the crop."""
        return bool(np.count_nonzero(labels) == np.count_nonzero(labels[self.box]))

    def pad_to_uncropped_shape(self, labels: np.ndarray) -> np.ndarray:
        """Pad labels of the crop with background, to the shape of the uncropped scan."""
        margins = [(span.start, size - span.stop) for span, size in zip(self.box, self.uncropped_shape, strict=True)]
        return np.pad(labels, margins) if np.any(margins) else labels


def _find_nonzero_range(sequences: list[np.ndarray]) -> slice:
    """Return the range of axis 0 that holds non-zero values. Without padding, only two planes are read."""

    def has_nonzero_voxel(index: int) -> bool:
        return any(planes[index].any() for planes in sequences)

    indices = range(len(sequences[0]))
    first = next(filter(has_nonzero_voxel, indices), 0)
    last = next(filter(has_nonzero_voxel, reversed(indices)), indices[-1])
    return slice(first, last + 1)
