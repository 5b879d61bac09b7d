"""Labelling nuclei. An annotation unit is a tile, and its id is "<image key>-<tile id>"."""

import logging
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.datamodules.directories import list_files, warn_skipped_files
from dotseg.datamodules.nuclei.clicks.files import find_annotations
from dotseg.launch.annotate.boxes import (
    Box,
    format_point_key,
    format_tile_id,
    has_overlap,
    is_inside_box,
    parse_point_key,
    parse_tile_id,
)
from dotseg.launch.annotate.classes import UNCLASSIFIED, describe_classes, match_predicted_class, register_classes
from dotseg.launch.annotate.pixel_sizes import check_pixel_sizes
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.tile_choice import Tile, TileSelector
from dotseg.launch.annotate.tile_files import ImageTiles, TileFiles, count_corrections, get_nuclei
from dotseg.launch.annotate.tile_images import TileImages, get_centroid_pixel
from dotseg.launch.annotate.units import DONE, SUGGESTED, InvalidEditError, UnitItems
from dotseg.postprocess.nuclei.formats.outline_files import extract_polygons

if TYPE_CHECKING:
    from dotseg.launch.annotate.training import BackgroundTrainer

log = logging.getLogger("dotseg")


class TileAnnotationService:
    """Connects the page to the tile files, the tile selector and the background trainer.

    Args:
        image_paths: The image files, by name.
        requested_classes: The names in `--classes`.
        priority_tiles: Regions to offer first.
    """

    def __init__(
        self,
        project: ProjectStore,
        image_paths: Mapping[str, Path],
        trainer: "BackgroundTrainer",
        requested_classes: Sequence[str] = (),
        priority_tiles: Sequence[Tile] = (),
    ) -> None:
        self.project = project
        self.trainer = trainer
        config = trainer.job.config
        self._files = {name: self._open_files(name) for name in image_paths}
        self._external_class_counts = self._exclude_external_annotations(image_paths)
        self._names_by_key = {compute_fingerprint(name): name for name in self._files}
        self._validation_names = project.assign_validation_set(list(self._files), self._read_required_roles())

        self.images = TileImages(image_paths, trainer.job.get_start_model(), config)
        class_counts = self._external_class_counts + self._count_clicks()
        register_classes(project, requested_classes, class_counts, self.images.model.classes)

        training_names = self._files.keys() - self._validation_names
        training_tiles = [tile for tile in priority_tiles if tile[0] in training_names]
        warn_skipped_files(
            sorted({name for name, _ in priority_tiles} & self._validation_names),
            "validation tiles are drawn at random, not from the uncertain regions",
        )
        self._selector = TileSelector(
            self.images, list(self._files), self._validation_names, config.seed, training_tiles
        )
        self._selection_lock = threading.Lock()
        self._offered_boxes: dict[str, set[Box]] = defaultdict(set)
        self._loaded_round_count = 0
        self._has_served_tile = False
        self._unchecked_paths = [] if config.um_per_px or config.default_um_per_px else list(image_paths.values())
        self._pixel_size_warning = ""

    def _open_files(self, name: str) -> TileFiles:
        draft_path = self.project.state_directory / f"{compute_fingerprint(name)}.json"
        return TileFiles(self.project.labels_directory / f"{name}.geojson", draft_path)

    def _exclude_external_annotations(self, image_paths: Mapping[str, Path]) -> Counter[str]:
        """Exclude the images that another tool annotated, as a tile would change what their files mean.

        Returns:
            The number of their clicks in each class. Training still reads them.
        """
        directory = self.project.labels_directory
        annotations = find_annotations(directory, image_paths, ignore_unannotated=True) if list_files(directory) else {}
        names = [name for name in annotations if not self._files[name].read_tiles().saved.is_tile_suggested]
        if len(names) == len(image_paths):
            raise DotsegError(
                f"{directory}: has clicks from another tool for every image, and the page adds no tiles to those. "
                "Train on them with `dotseg nuclei train`; to label more, add images or give a new CLICKS directory"
            )
        warn_skipped_files(names, "the page adds no tiles to clicks from another tool")
        for name in names:
            del self._files[name]
        return Counter(class_name for name in names for class_name in annotations[name].classes)

    def _read_required_roles(self) -> dict[str, bool]:
        """Return, for each image that has tiles, whether all were labelled without suggestions."""
        roles = {}
        for name, content in self._read_all_tiles().items():
            if any(items.get(SUGGESTED) for items in content.tiles.values()):
                roles[name] = False
            elif content.tiles and name not in self.project.state.is_validation:
                roles[name] = True
        return roles

    def _read_all_tiles(self) -> dict[str, ImageTiles]:
        return {name: files.read_tiles() for name, files in self._files.items()}

    def _count_clicks(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for content in self._read_all_tiles().values():
            for items in content.tiles.values():
                counts.update(get_nuclei(items).values())
        del counts[UNCLASSIFIED]
        return counts

    def _parse_unit_id(self, unit_id: str) -> Tile:
        key, _, tile_id = unit_id.partition("-")
        if key not in self._names_by_key:
            raise InvalidEditError("Its image is no longer among the inputs")
        return self._names_by_key[key], parse_tile_id(tile_id)

    def describe_inputs(self) -> dict[str, Any]:
        """Return the classes and the image names by key."""
        return {
            "kind": "tiles",
            "classes": describe_classes(self.project),
            "unclassified": UNCLASSIFIED,
            "images": self._names_by_key,
        }

    def list_related_units(self, unit_id: str) -> list[str]:
        """Return only `unit_id`, as tiles are independent."""
        return [unit_id]

    def read_items(self, unit_id: str) -> UnitItems:
        """Return a tile's items. A class that another program introduced is added to the project."""
        name, box = self._parse_unit_id(unit_id)
        items = self._files[name].read_tiles().get_items(format_tile_id(box))
        nuclei = get_nuclei(items)
        class_names = sorted(set(nuclei.values()) - {UNCLASSIFIED})
        self.project.add_classes(class_names)
        spellings = {class_name: self.project.find_class(class_name) for class_name in class_names}
        return items | {key: spellings.get(class_name) or UNCLASSIFIED for key, class_name in nuclei.items()}

    def can_edit_hidden_unit(self, before: UnitItems, after: UnitItems) -> bool:
        """Return False: a tile changes only while it is on screen."""
        return False

    def write_items(self, items_by_unit: Mapping[str, UnitItems]) -> None:
        """Validate and save the items of one tile."""
        ((unit_id, items),) = items_by_unit.items()
        name, box = self._parse_unit_id(unit_id)
        self._check_items(name, box, items)
        if items.get(DONE):
            self.project.add_to_history(unit_id)
        is_validation = name in self._validation_names
        self._files[name].write_tile(format_tile_id(box), items, self.project.state.classes, is_validation)

    def _check_items(self, name: str, box: Box, items: UnitItems) -> None:
        for key, class_name in get_nuclei(items).items():
            if not (re.fullmatch(r"\d+,\d+", key) and is_inside_box(box, *parse_point_key(key))):
                raise InvalidEditError(f"The click at {key} lies outside its tile")
            if class_name == UNCLASSIFIED and items.get(DONE):
                raise InvalidEditError("A finished tile cannot have a nucleus without a class")
            if class_name != UNCLASSIFIED and class_name not in self.project.state.classes:
                raise InvalidEditError(f"'{class_name}' is not one of the classes")
        content = self._files[name].read_tiles()
        other_boxes = map(parse_tile_id, content.tiles.keys() - {format_tile_id(box)})
        if any(has_overlap(box, other) for other in other_boxes):
            raise InvalidEditError("Its tile overlaps one that is labelled")

    def get_progress(self, unit_id: str | None) -> dict[str, Any]:
        """Return the classes, warnings, training status and tiles. Tiles are in the order of their finishing."""
        warnings = [self._pixel_size_warning, *self.images.errors.values()]
        tiles = []
        for key, name in self._names_by_key.items():
            try:
                content = self._files[name].read_tiles()
            except DotsegError as error:  # one damaged file must not block the other images
                warnings.append(str(error))
                continue
            tiles += [_summarise_tile(key, tile_id, items) for tile_id, items in content.tiles.items()]
        ranks = {finished_id: rank for rank, finished_id in enumerate(self.project.state.history)}
        tiles.sort(key=lambda tile: (not tile["done"], ranks.get(tile["unit"], -1)))
        return {
            "tiles": tiles,
            "classes": describe_classes(self.project),
            "training": asdict(self.trainer.status) | {"round_count": self._loaded_round_count},
            "warnings": [warning for warning in warnings if warning],
        }

    def select_next_unit(self, restart: bool = False, current_unit: str | None = None) -> str | None:
        """Return a tile that has not been offered yet, half-corrected ones first, or None if none is left.

        Args:
            restart: Whether skipped tiles may be offered again.
            current_unit: The open tile, which is not offered.
        """
        with self._selection_lock:
            if restart:
                self._offered_boxes.clear()
            if current_unit:
                name, box = self._parse_unit_id(current_unit)
                self._offered_boxes[name].add(box)
            tile = self._select_tile()
            if tile is None:
                return None
            name, box = tile
            self._offered_boxes[name].add(box)
            return _format_unit_id(name, box)

    def _select_tile(self) -> Tile | None:
        taken_boxes = {}
        for name, content in self._read_all_tiles().items():
            for tile_id, items in content.tiles.items():
                if not items.get(DONE) and parse_tile_id(tile_id) not in self._offered_boxes[name]:
                    return name, parse_tile_id(tile_id)
            labelled_boxes = {*map(parse_tile_id, content.tiles), *content.saved.other_region_boxes}
            taken_boxes[name] = labelled_boxes | self._offered_boxes[name]
        return self._selector.select_tile(taken_boxes)

    def find_unit_at(self, image_key: str, x_fraction: float, y_fraction: float) -> str:
        """Return the tile at a position, or the labelled tile that overlaps it. Fractions are of the image's size."""
        name = self._names_by_key[image_key]
        image = self.images.open_image(name)
        height, width = image.reader.shape_hw
        x = x_fraction * width
        y = y_fraction * height
        regular_box = image.find_tile(x, y)
        labelled_boxes = map(parse_tile_id, self._files[name].read_tiles().tiles)
        overlapping_boxes = [box for box in labelled_boxes if has_overlap(box, regular_box)]
        chosen_box = max(overlapping_boxes, key=lambda box: is_inside_box(box, x, y), default=regular_box)
        return _format_unit_id(name, chosen_box)

    def describe_unit(self, unit_id: str) -> dict[str, Any]:
        """Return a tile's geometry, with the suggested classes and their outlines by point key."""
        name, box = self._parse_unit_id(unit_id)
        image = self.images.open_image(name)
        is_validation = name in self._validation_names
        suggestions = {}
        outlines = {}
        for nucleus in [] if is_validation else self.images.suggest_nuclei(name, box):
            key = format_point_key(*get_centroid_pixel(nucleus))
            suggestions[key] = match_predicted_class(self.project, nucleus.category)
            outlines[key] = max((rings[0] for rings in extract_polygons(nucleus)), key=len)
        return {
            "unit": unit_id,
            "image": compute_fingerprint(name),
            "image_size": image.reader.shape_hw[::-1],
            "box": box,
            "view": image.get_view_box(box),
            "is_validation": is_validation,
            "suggestions": suggestions,
            "outlines": outlines,
        }

    def read_view(self, unit_id: str) -> np.ndarray:
        """Return the (H, W, 3) uint8 pixels of a tile and its margin."""
        self._has_served_tile = True
        return self.images.read_view(*self._parse_unit_id(unit_id))

    def render_overview(self, image_key: str) -> np.ndarray:
        """Return an (H, W, 3) uint8 thumbnail of an image."""
        return self.images.open_image(self._names_by_key[image_key]).render_overview()

    def trace_outlines(
        self, unit_id: str, clicks_xy: Sequence[Sequence[int]], other_clicks_xy: Sequence[Sequence[int]]
    ) -> np.ndarray:
        """Outline clicked nuclei in a tile, as `TileImages.trace_outlines` does."""
        return self.images.trace_outlines(*self._parse_unit_id(unit_id), clicks_xy, other_clicks_xy)

    def run_background_step(self) -> None:
        """Check the pixel sizes once, supervise training, and load its newest model. One thread calls this."""
        if self._has_served_tile:
            _ = self.images.tracer  # loads it before the first click needs it
        if self._unchecked_paths:
            self._pixel_size_warning = check_pixel_sizes(self._unchecked_paths)
            self._unchecked_paths = []
            if self._pixel_size_warning:
                log.warning("%s", self._pixel_size_warning)
        self.trainer.update_status(self.has_training_clicks())
        round_count = self.trainer.status.round_count
        if round_count != self._loaded_round_count:
            self.images.load_model(self.trainer.job.latest_model_path)
            self._loaded_round_count = round_count

    def has_training_clicks(self) -> bool:
        """Return whether any nucleus is saved outside the validation images."""
        training_names = (name for name in self._files if name not in self._validation_names)
        return bool(self._external_class_counts) or any(
            self._files[name].read_tiles().saved.clicks for name in training_names
        )


def _format_unit_id(name: str, box: Box) -> str:
    return f"{compute_fingerprint(name)}-{format_tile_id(box)}"


def _summarise_tile(image_key: str, tile_id: str, items: UnitItems) -> dict[str, Any]:
    return {
        "unit": f"{image_key}-{tile_id}",
        "image": image_key,
        "box": parse_tile_id(tile_id),
        "done": bool(items.get(DONE)),
        "nucleus_count": len(get_nuclei(items)),
        "correction_count": count_corrections(items) if items.get(SUGGESTED) else None,
    }
