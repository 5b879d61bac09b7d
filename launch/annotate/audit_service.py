"""Auditing counts on the page. An annotation unit is a sampled tile, and its id is "<sample key>-<tile index>"."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import shapely

from dotseg.core.colours import assign_class_colours
from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import DIRECTIONS_XY, RADIUS_PX
from dotseg.datamodules.nuclei.images.files import open_raster
from dotseg.launch.annotate.boxes import Box, parse_point_key
from dotseg.launch.annotate.classes import UNCLASSIFIED
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.tile_files import SUGGESTIONS, count_corrections, get_nuclei
from dotseg.launch.annotate.tile_images import TiledImage
from dotseg.launch.annotate.units import DONE, SUGGESTED, InvalidEditError, UnitItems
from dotseg.launch.commands.nuclei.audit.drawing import read_counting_area
from dotseg.launch.commands.nuclei.result_files import LABELS_PATTERN
from dotseg.launch.commands.nuclei.stored_results import StoredResult
from dotseg.launch.runs.audit_files import ImageSample, TileAnswer
from dotseg.launch.runs.audit_sample import AuditSample
from dotseg.launch.runs.audits import Audit, compute_audit, update_audit_table
from dotseg.postprocess.nuclei.audit.intervals import MIN_TILE_COUNT
from dotseg.postprocess.nuclei.formats.outline_files import Ring, extract_polygons

PRECISION_PERCENTS = (5, 10, 15, 20, 30, 50)
_UPCOMING_TILE_COUNT = 3  # the first unfinished tile, and those that the page prefetches


class AuditService:
    """Connects the page to an audit's sample. Tiles can be finished only in their order, and no model learns.

    Attributes:
        audit: The estimates from the finished tiles, if there are any.
    """

    def __init__(self, project: ProjectStore, sample: AuditSample) -> None:
        self.project = project
        self.sample = sample
        self.audit = compute_audit(sample)
        self._written_audit: Audit | None = None
        self._images = {image.key: image for image in sample.images}
        self._plan_lock = threading.Lock()
        self._locate_image = lru_cache(maxsize=None)(lambda key: self._get_result(key).locate_image())
        self._open_image = lru_cache(maxsize=8)(self._create_tiled_image)
        self._read_area = lru_cache(maxsize=8)(lambda key: read_counting_area(self._get_result(key)))
        self._describe_estimates = lru_cache(maxsize=1)(_describe_estimates)

    def _get_result(self, image_key: str) -> StoredResult:
        return StoredResult(self.sample.directory, self._images[image_key].record)

    def _create_tiled_image(self, image_key: str) -> TiledImage:
        result = self._get_result(image_key)
        details = result.record.details
        reader = result.open_reader(self._locate_image(image_key))
        return TiledImage(reader, RADIUS_PX / details["radius_px"], details["um_per_px"])

    @property
    def _finished_count(self) -> int:
        return self.audit.tile_count if self.audit else 0

    @property
    def _planned_count(self) -> int:
        return min(max(self.sample.settings.planned_tile_count, self._finished_count), len(self.sample.order))

    def _parse_unit_id(self, unit_id: str) -> tuple[ImageSample, int]:
        key, _, tile_index = unit_id.partition("-")
        if key not in self._images or not 0 <= int(tile_index) < len(self._images[key].ranks):
            raise InvalidEditError("Its tile is no longer part of the audit")
        return self._images[key], int(tile_index)

    def describe_inputs(self) -> dict[str, Any]:
        """Return the classes and the image names by key."""
        colours = assign_class_colours(self.sample.settings.classes)
        return {
            "kind": "audit",
            "classes": [{"value": name, "name": name, "colour": colour} for name, colour in colours.items()],
            "unclassified": UNCLASSIFIED,
            "images": {key: image.record.label for key, image in self._images.items()},
        }

    def list_related_units(self, unit_id: str) -> list[str]:
        """Return only `unit_id`, as tiles are independent."""
        return [unit_id]

    def can_edit_hidden_unit(self, before: UnitItems, after: UnitItems) -> bool:
        """Return False: a tile changes only while it is on screen."""
        return False

    def read_items(self, unit_id: str) -> UnitItems:
        """Return a tile's items. Until it is edited, its nuclei are the model's."""
        image, tile_index = self._parse_unit_id(unit_id)
        class_indices = image.frame.class_indices[image.frame.get_nucleus_slice(tile_index)]
        classes = [self.sample.get_suggested_class(index) or UNCLASSIFIED for index in class_indices]
        suggestions = dict(zip(image.format_nucleus_keys(tile_index), classes, strict=True))
        answer = image.answers.get(tile_index) or TileAnswer(nuclei=suggestions, is_finished=False)
        items: UnitItems = {**answer.nuclei, SUGGESTED: True, SUGGESTIONS: json.dumps(suggestions)}
        return items | {DONE: True} if answer.is_finished else items

    def write_items(self, items_by_unit: Mapping[str, UnitItems]) -> None:
        """Validate and save the items of one tile, and update the estimates."""
        ((unit_id, items),) = items_by_unit.items()
        image, tile_index = self._parse_unit_id(unit_id)
        answer = TileAnswer(nuclei=get_nuclei(items), is_finished=bool(items.get(DONE)))
        self._check_answer(image, tile_index, answer)
        previous = image.answers.get(tile_index)
        image.save_answers(image.answers | {tile_index: answer})
        if answer.is_finished or (previous and previous.is_finished):
            self.audit = compute_audit(self.sample)

    def _check_answer(self, image: ImageSample, tile_index: int, answer: TileAnswer) -> None:
        if tile_index not in image.answers and _format_unit_id(image, tile_index) != self._find_next_unit():
            raise InvalidEditError("Tiles are audited in their random order, and an earlier one is not finished")
        for key, class_name in answer.nuclei.items():
            if not re.fullmatch(r"\d{1,9},\d{1,9}", key):
                raise InvalidEditError(f"'{key}' is not a position")
            if class_name not in self.sample.settings.classes and (answer.is_finished or class_name != UNCLASSIFIED):
                raise InvalidEditError(f"'{class_name}' is not one of the classes")
        pixels_xy = np.array(list(map(parse_point_key, answer.nuclei)), int).reshape(-1, 2)
        tile_ids = image.frame.compute_tile_ids(self._read_area(image.key), pixels_xy)
        if (tile_ids != image.frame.tile_ids[tile_index]).any():
            raise InvalidEditError("A click lies outside its tile")

    def _find_next_unit(self) -> str | None:
        """Return the first unfinished tile, or None if the planned ones are finished."""
        is_complete = self._finished_count == self._planned_count
        return None if is_complete else _format_unit_id(*self.sample.get_tile(self._finished_count))

    def get_progress(self, unit_id: str | None) -> dict[str, Any]:
        """Return the finished and upcoming tiles in their order, and the estimates for all images and this one."""
        audit = self.audit
        listed_count = min(self._finished_count + _UPCOMING_TILE_COUNT, self._planned_count)
        image_rows = audit.compute_image_rows(self._parse_unit_id(unit_id)[0]) if audit and unit_id else []
        return {
            "tiles": [self._summarise_tile(*self.sample.get_tile(position)) for position in range(listed_count)],
            "finished_count": self._finished_count,
            "planned_count": self._planned_count,
            "max_count": len(self.sample.order),
            "min_interval_count": MIN_TILE_COUNT,
            "estimates": self._describe_estimates(audit) if audit else [],
            "image_estimates": [row for row in image_rows if not row["region"]],
        }

    def _summarise_tile(self, image: ImageSample, tile_index: int) -> dict[str, Any]:
        unit_id = _format_unit_id(image, tile_index)
        items = self.read_items(unit_id)
        return {
            "unit": unit_id,
            "image": image.key,
            "box": image.frame.get_box(tile_index),
            "done": bool(items.get(DONE)),
            "nucleus_count": len(get_nuclei(items)),
            "correction_count": count_corrections(items),
        }

    def extend_plan(self, tile_count: int) -> None:
        """Raise the planned number of tiles to `tile_count`."""
        with self._plan_lock:
            planned_count = min(max(tile_count, self._planned_count), len(self.sample.order))
            settings = self.sample.settings.model_copy(update={"planned_tile_count": planned_count})
            settings.write(self.sample.directory)
            self.sample.settings = settings

    def describe_unit(self, unit_id: str) -> dict[str, Any]:
        """Return a tile's geometry: the rings of the area that counts, and the predicted nuclei around it."""
        image, tile_index = self._parse_unit_id(unit_id)
        frame = image.frame
        box = frame.get_box(tile_index)
        view_box = self._open_image(image.key).get_view_box(box)
        is_neighbour = np.asarray(((frame.nuclei_xy >= view_box[:2]) & (frame.nuclei_xy < view_box[2:])).all(1))
        is_neighbour[frame.get_nucleus_slice(tile_index)] = False
        shape = self._read_area(image.key).clip_to_tile(frame.zone_indices[tile_index], box)
        return {
            "unit": unit_id,
            "image": image.key,
            "image_size": image.record.details["shape_hw"][::-1],
            "box": box,
            "view": view_box,
            "rings": [list(ring.coords) for ring in shapely.get_rings(shapely.get_parts(shape))],
            "neighbours": frame.nuclei_xy[is_neighbour].tolist(),
            "is_validation": False,
            "suggestions": {},
            "outlines": self._read_outlines(image, tile_index, view_box),
        }

    def _read_outlines(self, image: ImageSample, tile_index: int, view_box: Box) -> dict[str, Ring]:
        """Trace the tile's predicted nuclei in the result's label image, which the user may have changed or deleted."""
        left, top, right, bottom = view_box
        outlines = {}
        with suppress(DotsegError, IndexError):
            raster = open_raster(self.sample.directory / LABELS_PATTERN.format(image.record.name))
            labels = raster.read(np.s_[top:bottom, left:right], 0, [0])[..., 0]
            for key in image.format_nucleus_keys(tile_index):
                x, y = parse_point_key(key)
                if nucleus := Instance.from_mask((labels > 0) & (labels == labels[y - top, x - left]), left, top):
                    outlines[key] = max((rings[0] for rings in extract_polygons(nucleus)), key=len)
        return outlines

    def read_view(self, unit_id: str) -> np.ndarray:
        """Return the (H, W, 3) uint8 pixels of a tile and its margin."""
        image, tile_index = self._parse_unit_id(unit_id)
        return self._open_image(image.key).read_view(image.frame.get_box(tile_index))

    def render_overview(self, image_key: str) -> np.ndarray:
        """Return an (H, W, 3) uint8 thumbnail of an image."""
        return self._open_image(image_key).render_overview()

    def trace_outlines(
        self, unit_id: str, clicks_xy: Sequence[Sequence[int]], other_clicks_xy: Sequence[Sequence[int]]
    ) -> np.ndarray:
        """Return a circle, as (N, vertices, 2), around each click that has no outline. Only a centre counts."""
        image, _ = self._parse_unit_id(unit_id)
        circle_xy = DIRECTIONS_XY.astype(float) * image.record.details["radius_px"] / 2
        return np.asarray(np.reshape(clicks_xy, (-1, 1, 2)) + 0.5 + circle_xy)

    def run_background_step(self) -> None:
        """Bring audit.csv up to date. One thread calls this."""
        audit = self.audit
        if audit is not self._written_audit:
            update_audit_table(self.sample.directory, audit)
            self._written_audit = audit


def _format_unit_id(image: ImageSample, tile_index: int) -> str:
    return f"{image.key}-{tile_index}"


def _describe_estimates(audit: Audit) -> list[dict[str, Any]]:
    """Return the rows for all images, each with the number of tiles that each of `PRECISION_PERCENTS` needs."""
    return [
        row
        | {"required_counts": {percent: audit.estimate_required_tiles(row, percent) for percent in PRECISION_PERCENTS}}
        for row in audit.compute_total_rows()
    ]
