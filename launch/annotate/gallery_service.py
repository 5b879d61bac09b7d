"""Labelling the classes of single nuclei. An annotation unit is a nucleus, and its id is "<image key>-<x>,<y>"."""

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.launch.annotate.boxes import Box
from dotseg.launch.annotate.classes import describe_classes, register_classes
from dotseg.launch.annotate.gallery_choice import GalleryFit, Nucleus, fit_gallery_classifier, select_nucleus
from dotseg.launch.annotate.gallery_labels import GalleryLabels
from dotseg.launch.annotate.gallery_pool import NucleusPool
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.tile_images import TileImages
from dotseg.launch.annotate.units import InvalidEditError, UnitItems
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.postprocess.nuclei.formats.outline_files import extract_polygons

CLASS = "class"  # a unit's only item
_VIEW_RADIUS_PX = 100  # at the working scale
_MIN_POOL_TILES, _MAX_POOL_TILES = 100, 1000  # between them, the pool gains a tile for every label


class GalleryService:
    """Connects the page to the label tables, the pool of nuclei and the classifier.

    Args:
        image_paths: The image files, by name.
        model_path: The dense detector that finds the nuclei, or None for the starter.
        requested_classes: The names in `--classes`.

    Raises:
        DotsegError: If the project has fewer than two classes.
    """

    def __init__(
        self,
        project: ProjectStore,
        image_paths: Mapping[str, Path],
        model_path: Path | None,
        config: NucleiConfig,
        requested_classes: Sequence[str] = (),
    ) -> None:
        self.project = project
        self.labels = GalleryLabels(project.labels_directory, image_paths)
        self.images = TileImages(image_paths, model_path, config)
        register_classes(project, requested_classes, self.count_labels(), self.images.model.classes)
        if len(project.state.classes.keys() - {DEFAULT_CLASS}) < 2:
            raise DotsegError("--gallery needs at least two classes, as in --classes positive,negative")
        self.pool = NucleusPool(self.images, image_paths, config.seed)
        self.fit: GalleryFit | None = None
        self._names_by_key = {compute_fingerprint(name): name for name in image_paths}
        self._rng = np.random.default_rng(config.seed)
        self._offered_nuclei: set[Nucleus] = set()
        self._selection_lock = threading.Lock()
        self._fitted_inputs: object = None

    def count_labels(self) -> Counter[str]:
        """Count the saved labels of each class."""
        return Counter(name for labels in self.labels.read_all_labels().values() for name in labels.values())

    def _parse_unit_id(self, unit_id: str) -> Nucleus:
        match = re.fullmatch(r"(\w+)-(\d+),(\d+)", unit_id)
        if not match or match[1] not in self._names_by_key:
            raise InvalidEditError("Its image is no longer among the inputs")
        return self._names_by_key[match[1]], (int(match[2]), int(match[3]))

    def describe_inputs(self) -> dict[str, Any]:
        """Return the classes."""
        return {"kind": "gallery", "classes": describe_classes(self.project)}

    def list_related_units(self, unit_id: str) -> list[str]:
        """Return only `unit_id`, as nuclei are independent."""
        return [unit_id]

    def read_items(self, unit_id: str) -> UnitItems:
        """Return a nucleus's class, if it has one."""
        name, pixel = self._parse_unit_id(unit_id)
        class_name = self.labels.read_labels(name).get(pixel)
        return {CLASS: self.project.find_class(class_name) or class_name} if class_name else {}

    def can_edit_hidden_unit(self, before: UnitItems, after: UnitItems) -> bool:
        """Return False: a nucleus changes only while it is on screen."""
        return False

    def write_items(self, items_by_unit: Mapping[str, UnitItems]) -> None:
        """Validate and save the class of one nucleus."""
        ((unit_id, items),) = items_by_unit.items()
        class_name = str(items[CLASS]) if CLASS in items else None
        if class_name is not None and class_name not in self.project.state.classes:
            raise InvalidEditError(f"'{class_name}' is not one of the classes")
        self.labels.write_label(*self._parse_unit_id(unit_id), class_name)

    def get_progress(self, unit_id: str | None) -> dict[str, Any]:
        """Return each class's label count, cross-validated F1 and verdict, and the unreadable images."""
        label_counts = Counter(name.casefold() for name in self.count_labels().elements())
        errors = self.fit.errors if self.fit else {}
        rows = [
            {
                "name": name,
                "label_count": label_counts[name.casefold()],
                "f1": errors[name].f1 if name in errors else None,
                "verdict": errors[name].verdict.label if name in errors else None,
            }
            for name in self.project.state.classes
        ]
        return {"verdicts": rows, "warnings": list(self.images.errors.values())}

    def select_next_unit(self) -> str | None:
        """Return a nucleus that has neither a label nor been offered, or None if none is left."""
        with self._selection_lock:
            labels_by_image = self.labels.read_all_labels()
            labelled_nuclei = {(name, pixel) for name, labels in labels_by_image.items() for pixel in labels}
            taken_nuclei = self._offered_nuclei | labelled_nuclei
            can_grow = True
            while not (nucleus := select_nucleus(list(self.pool.tiles), taken_nuclei, self.fit, self._rng)):
                if not can_grow:
                    return None
                can_grow = self.pool.add_random_tile()  # if not, the background thread may have added the last tile
            self._offered_nuclei.add(nucleus)
        name, (x, y) = nucleus
        return f"{compute_fingerprint(name)}-{x},{y}"

    def describe_unit(self, unit_id: str) -> dict[str, Any]:
        """Return a nucleus's image name, pixel and outline, and the box of its view. No class is suggested."""
        name, pixel = self._parse_unit_id(unit_id)
        detection = self.pool.find_detection(name, pixel)
        outline = max((rings[0] for rings in extract_polygons(detection)), key=len) if detection else []
        return {"unit": unit_id, "name": name, "pixel": pixel, "outline": outline, "view": self._get_view_box(unit_id)}

    def read_view(self, unit_id: str) -> np.ndarray:
        """Return the (H, W, 3) uint8 pixels around a nucleus."""
        name, _ = self._parse_unit_id(unit_id)
        left, top, right, bottom = self._get_view_box(unit_id)
        return self.images.open_image(name).reader.read(np.s_[top:bottom, left:right])

    def _get_view_box(self, unit_id: str) -> Box:
        name, (x, y) = self._parse_unit_id(unit_id)
        image = self.images.open_image(name)
        height, width = image.reader.shape_hw
        radius_px = round(_VIEW_RADIUS_PX / image.scale)
        return max(x - radius_px, 0), max(y - radius_px, 0), min(x + radius_px, width), min(y + radius_px, height)

    def run_background_step(self) -> None:
        """Grow the pool by a tile, and refit the classifier if its inputs have changed. One thread calls this."""
        labels_by_image = self.labels.read_all_labels()
        label_count = sum(map(len, labels_by_image.values()))
        needs_tile = len(self.pool.tiles) < min(_MIN_POOL_TILES + label_count, _MAX_POOL_TILES)
        if self.pool.add_labelled_tile(labels_by_image):
            self._fitted_inputs = None
        elif needs_tile:
            self.pool.add_random_tile()
        if labels_by_image != self._fitted_inputs:
            self.fit = fit_gallery_classifier(list(self.pool.tiles), labels_by_image, list(self.project.state.classes))
            self._fitted_inputs = labels_by_image
