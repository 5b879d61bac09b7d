"""The nuclei that the gallery chooses from: the detections and features of tiles, drawn evenly from all images."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from dotseg.core.nuclei.instances import Instance
from dotseg.inference.nuclei.detectors import load_feature_extractor
from dotseg.launch.annotate.boxes import Box, is_inside_box
from dotseg.launch.annotate.gallery_labels import ImageLabels, Pixel
from dotseg.launch.annotate.tile_images import TileImages, get_centroid_pixel
from dotseg.postprocess.nuclei.classifier import NucleusFeatures

_SCALE_IMAGE_COUNT = 3


@dataclass(frozen=True)
class PoolTile:
    """The N detections in a tile and its margin, in image coordinates.

    Attributes:
        is_candidate: (N,) whether a detection is centred in the tile and above the threshold.
    """

    name: str
    box: Box
    detections: list[Instance]
    pixels: list[Pixel]
    features: NucleusFeatures
    is_candidate: np.ndarray


class NucleusPool:
    """Grows by one tile at a time. It is thread-safe.

    Attributes:
        tiles: Only ever appended to.
    """

    def __init__(self, images: TileImages, image_paths: Mapping[str, Path], seed: int) -> None:
        self.images = images
        self.tiles: list[PoolTile] = []
        self._image_paths = image_paths
        self._extractor = load_feature_extractor(images.model.stored.directory, images.model.hardware)
        self._rng = np.random.default_rng(seed)
        self._names: list[str] = self._rng.permutation(list(image_paths)).tolist()
        self._exhausted_names: set[str] = set()
        self._lock = threading.Lock()

    def add_labelled_tile(self, labels_by_image: Mapping[str, ImageLabels]) -> bool:
        """Add a tile around a label that the pool does not cover, and return whether there was one."""
        with self._lock:
            for name, labels in labels_by_image.items():
                boxes = self._list_boxes(name)
                for pixel in labels:
                    if any(is_inside_box(box, *pixel) for box in boxes) or not self.images.is_readable(name):
                        continue
                    box = self.images.open_image(name).find_tile(*pixel)
                    if box not in boxes:  # else the label lies outside the image
                        self._add_tile(name, box)
                        return True
        return False

    def add_random_tile(self) -> bool:
        """Add a tile of the image that has the fewest, and return whether any was left."""
        with self._lock:
            tile_counts = Counter(tile.name for tile in self.tiles)
            for name in sorted(self._names, key=lambda name: tile_counts[name]):
                if name in self._exhausted_names or not self.images.is_readable(name):
                    continue
                image = self.images.open_image(name)
                free_boxes = sorted(set(image.tissue_tiles) - self._list_boxes(name))
                self._rng.shuffle(free_boxes)
                if box := next(filter(image.is_usable, free_boxes), None):
                    self._add_tile(name, box)
                    return True
                self._exhausted_names.add(name)
        return False

    def find_detection(self, name: str, pixel: Pixel) -> Instance | None:
        """Return the detection with this centroid, if the pool has it."""
        tiles = (tile for tile in self.tiles if tile.name == name and pixel in tile.pixels)
        return next((tile.detections[tile.pixels.index(pixel)] for tile in tiles), None)

    def _list_boxes(self, name: str) -> set[Box]:
        return {tile.box for tile in self.tiles if tile.name == name}

    def _add_tile(self, name: str, box: Box) -> None:
        model = self.images.model
        image = self.images.open_image(name)
        left, top, _, _ = image.get_view_box(box)
        view_detections, features = self._extractor.extract_features(image.read_view(box), self._compute_zoom(name))
        detections = [nucleus.translate_by(left, top) for nucleus in view_detections]
        pixels = list(map(get_centroid_pixel, detections))
        scores = model.calibration(np.array([nucleus.score for nucleus in detections]))
        is_inside = np.array([is_inside_box(box, *pixel) for pixel in pixels], bool)
        self.tiles.append(PoolTile(name, box, detections, pixels, features, is_inside & (scores >= model.min_score)))

    def _compute_zoom(self, name: str) -> float:
        """Give images of one pixel size the same zoom, since a nucleus's size is a cue to its class."""
        um_per_px = self.images.open_image(name).um_per_px
        if not self.images.model.estimates_scale:
            return self.images.model.compute_zoom(self._image_paths[name], um_per_px)
        reference_scale, reference_um_per_px = self._reference_scale
        return reference_scale * (um_per_px / reference_um_per_px if um_per_px and reference_um_per_px else 1)

    @cached_property
    def _reference_scale(self) -> tuple[float, float | None]:
        """The scale and pixel size of the image with the median nucleus size, among the first few."""
        names = islice(filter(self.images.is_readable, self._names), _SCALE_IMAGE_COUNT)
        images = sorted(map(self.images.open_image, names), key=lambda image: image.scale / (image.um_per_px or 1))
        median_image = images[len(images) // 2]
        return median_image.scale, median_image.um_per_px
