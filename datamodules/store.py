"""Decoded training arrays on disk, memory-mapped on access."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dotseg.core.files import write_atomically


class ArrayStore:
    """Pairs of an input and its target. A crop reads only the pages that it needs, and all workers share them."""

    def __init__(self, directory: Path, samples: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        self.directory = directory
        self.sample_count = 0
        for sample in samples:
            for path, array in zip(self._get_paths(self.sample_count), sample, strict=True):
                _save_array(path, array)
            self.sample_count += 1

    def __len__(self) -> int:
        return self.sample_count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, target = (np.load(path, mmap_mode="r") for path in self._get_paths(index))
        return image, target

    def replace_target(self, index: int, target: np.ndarray) -> None:
        """Overwrite one sample's target, as each round of self-training does."""
        _save_array(self._get_paths(index)[1], target)

    def _get_paths(self, index: int) -> tuple[Path, Path]:
        return self.directory / f"{index}.input.npy", self.directory / f"{index}.target.npy"


def _save_array(path: Path, array: np.ndarray) -> None:
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, np.ascontiguousarray(array))
