"""An audit's tiles over all images, in the random order in which they are audited."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.launch.runs.audit_files import AuditSettings, ImageSample
from dotseg.postprocess.nuclei.audit.estimator import (
    SampleFit,
    TileStatistics,
    compute_inclusion_probabilities,
    compute_tile_statistics,
    fit_sample,
)


class AuditSample:
    """The images' samples, merged by rank. Any subset of images is a valid sample, so images may come and go.

    Attributes:
        weights: (T,) of all tiles, image after image. Likewise `ranks` and `domain_indices`.
        order: (T,) sorts the tiles by rank. A tile's position is its index in this array.
        domains: The image index and region names of each of the D zones.
        domain_features: (D, F) sums of the tiles' features.
        class_mapping: (C, K) the fraction of each of the model's classes that is expected to be of each audited class.
    """

    def __init__(self, directory: Path, settings: AuditSettings, images: Sequence[ImageSample]) -> None:
        self.directory = directory
        self.settings = settings
        self.images = images
        self.weights = np.concatenate([image.weights for image in images])
        self.ranks = np.concatenate([image.ranks for image in images])
        self.order = np.argsort(self.ranks)
        self._tile_offsets = np.cumsum([0, *(len(image.ranks) for image in images)])

        self.domains: list[tuple[int, list[str]]] = []
        domain_indices = []
        for image_index, image in enumerate(images):
            domain_indices.append(len(self.domains) + image.frame.zone_indices)
            self.domains += [(image_index, names) for names in image.description.zone_regions]
        self.domain_indices = np.concatenate(domain_indices)
        tile_features = np.concatenate([image.frame.compute_tile_features() for image in images])
        self.domain_features = np.zeros((len(self.domains), tile_features.shape[1]))
        np.add.at(self.domain_features, self.domain_indices, tile_features)

        is_same_class = np.equal.outer(settings.model_classes, settings.classes)
        is_candidate = is_same_class | ~is_same_class.any(1, keepdims=True)
        self.class_mapping = is_candidate / is_candidate.sum(1, keepdims=True)

    def get_tile(self, position: int) -> tuple[ImageSample, int]:
        """Return the image and the index in it of the tile at a position."""
        image_index = np.searchsorted(self._tile_offsets, self.order[position], "right") - 1
        return self.images[image_index], int(self.order[position] - self._tile_offsets[image_index])

    def is_finished(self, position: int) -> bool:
        """Return whether the tile at a position has a finished answer."""
        image, tile_index = self.get_tile(position)
        return tile_index in image.answers and image.answers[tile_index].is_finished

    def count_leading_finished_tiles(self) -> int:
        """Count the tiles before the first unfinished one. Only those are used, so that no tile can be left out."""
        return len(list(takewhile(self.is_finished, range(len(self.order)))))

    def get_suggested_class(self, model_class_index: int) -> str | None:
        """Return the audited class that a class of the model stands for, or None if the annotator must choose."""
        if self.settings.classes == [DEFAULT_CLASS]:
            return DEFAULT_CLASS
        name = self.settings.model_classes[model_class_index] if model_class_index >= 0 else None
        return name if name in self.settings.classes else None

    def compute_statistics(self, tile_count: int) -> TileStatistics:
        """Stack the statistics of the first `tile_count` tiles, which must be finished."""
        classes = np.array(self.settings.classes, object)
        statistics = []
        for image, tile_index in map(self.get_tile, range(tile_count)):
            nuclei = image.answers[tile_index].nuclei
            corrected_classes = np.array([nuclei.get(key) for key in image.format_nucleus_keys(tile_index)], object)
            outcomes = corrected_classes[:, None] == classes
            counts = (np.array(list(nuclei.values()), object)[:, None] == classes).sum(0)
            features = image.frame.nucleus_features[image.frame.get_nucleus_slice(tile_index)]
            statistics.append(
                compute_tile_statistics(features, image.frame.area_fractions[tile_index], outcomes, counts)
            )
        return TileStatistics(*map(np.array, zip(*statistics, strict=True)))

    def fit_tiles(self, tile_count: int) -> SampleFit:
        """Apply the estimator to the first `tile_count` tiles, which must be finished."""
        probabilities = compute_inclusion_probabilities(self.weights, self.ranks, self.order, tile_count)
        domain_indices = self.domain_indices[self.order[:tile_count]]
        statistics = self.compute_statistics(tile_count)
        return fit_sample(statistics, domain_indices, probabilities, self.domain_features, self.class_mapping)
