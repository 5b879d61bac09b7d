"""Active learning: which tile to label next. Diverse tiles come first, and then the most uncertain ones."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from dotseg.launch.annotate.boxes import Box, has_overlap

if TYPE_CHECKING:
    from dotseg.launch.annotate.tile_images import TileImages

Tile = tuple[str, Box]  # an image name, and a box in that image

_DIVERSITY_TILE_COUNT = 5
_VALIDATION_TILE_INTERVAL = 5
_CANDIDATES_PER_IMAGE = 3
_CANDIDATES_PER_CHOICE = 6
_MAX_NUCLEUS_COUNT_WEIGHT = 20


class TileSelector:
    """Chooses tiles.

    Args:
        validation_names: The images whose tiles are drawn at random, so that they are an unbiased sample.
        priority_tiles: Regions to offer before any other, in order.
    """

    def __init__(
        self,
        images: "TileImages",
        names: Sequence[str],
        validation_names: Collection[str],
        seed: int,
        priority_tiles: Sequence[Tile] = (),
    ) -> None:
        self._images = images
        self._validation_names = validation_names
        self._priority_tiles = priority_tiles
        self._rng = np.random.default_rng(seed)
        self._names = [names[index] for index in self._rng.permutation(len(names))]
        self._chosen_descriptors: list[np.ndarray] = []

    def select_tile(self, taken_boxes: Mapping[str, Collection[Box]]) -> Tile | None:
        """Return a tile that overlaps none of its image's `taken_boxes`, or None if there is none."""
        if priority_tile := self._select_priority_tile(taken_boxes):
            return priority_tile
        taken_count = sum(map(len, taken_boxes.values()))
        candidates = self._sample_candidates(taken_boxes, taken_count)
        if not candidates:
            return None
        if candidates[0][0] in self._validation_names:
            return candidates[0]
        if taken_count >= _DIVERSITY_TILE_COUNT:
            return max(candidates, key=lambda tile: self._images.compute_uncertainty(*tile))
        chosen = max(candidates, key=self._compute_novelty)
        self._chosen_descriptors.append(self._compute_descriptor(chosen))
        return chosen

    def _select_priority_tile(self, taken_boxes: Mapping[str, Collection[Box]]) -> Tile | None:
        """A region that overlaps a taken tile is replaced by the regular tile at its centre, if that is free."""
        for name, box in self._priority_tiles:
            if box in taken_boxes[name] or not self._images.is_readable(name):
                continue
            image = self._images.open_image(name)
            height, width = image.reader.shape_hw
            left, top, right, bottom = box
            if not (0 <= left < right <= width and 0 <= top < bottom <= height):
                continue
            for candidate in (box, image.find_tile((left + right) / 2, (top + bottom) / 2)):
                if _is_free(candidate, taken_boxes[name]):
                    return name, candidate
        return None

    def _sample_candidates(self, taken_boxes: Mapping[str, Collection[Box]], taken_count: int) -> list[Tile]:
        """Sample free tiles from the least labelled images, either all for validation or all for training."""
        prefers_validation = (taken_count + 1) % _VALIDATION_TILE_INTERVAL == 0
        for is_validation in (prefers_validation, not prefers_validation):
            names = [name for name in self._names if (name in self._validation_names) == is_validation]
            required_count = 1 if is_validation or taken_count == 0 else _CANDIDATES_PER_CHOICE
            candidates: list[Tile] = []
            for name in sorted(names, key=lambda name: len(taken_boxes[name])):
                tissue_tiles = self._images.open_image(name).tissue_tiles if self._images.is_readable(name) else []
                free_boxes = [box for box in tissue_tiles if _is_free(box, taken_boxes[name])]
                shuffled_boxes = (free_boxes[index] for index in self._rng.permutation(len(free_boxes)))
                usable_boxes = (box for box in shuffled_boxes if self._images.open_image(name).is_usable(box))
                candidates += [(name, box) for box in islice(usable_boxes, _CANDIDATES_PER_IMAGE)]
                if len(candidates) >= required_count:
                    break
            if candidates:
                return candidates
        return []

    def _compute_descriptor(self, tile: Tile) -> np.ndarray:
        """Return the 5th, 50th and 95th percentiles of each colour channel."""
        pixels = self._images.read_view(*tile)[::3, ::3]
        return np.percentile(pixels, [5, 50, 95], axis=(0, 1)).ravel()

    def _compute_novelty(self, tile: Tile) -> float:
        """Return the distance to the nearest chosen tile, weighted by the number of nuclei."""
        descriptor = self._compute_descriptor(tile)
        distance = min((np.linalg.norm(descriptor - other) for other in self._chosen_descriptors), default=1)
        weight = min(len(self._images.suggest_nuclei(*tile)) + 1, _MAX_NUCLEUS_COUNT_WEIGHT)
        return float(distance * weight)


def _is_free(box: Box, taken_boxes: Collection[Box]) -> bool:
    return not any(has_overlap(box, other) for other in taken_boxes)
