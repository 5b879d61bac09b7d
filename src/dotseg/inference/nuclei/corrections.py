"""Reading, measuring and counting the nuclei of a result that the user has corrected."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import shapely

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import (
    DEFAULT_CLASS,
    Instance,
    compute_centroids,
    compute_padded_box,
    compute_sparse_box_iou,
    extract_instances,
    rasterise_instances,
    stack_boxes_xyxy,
)
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.nuclei.clicks.files import read_corrected_nuclei
from dotseg.datamodules.nuclei.masks import check_instance_ids, read_labels
from dotseg.datamodules.tables import TextTable, normalise_class_name
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.inference.nuclei.predictor import MeasuredBand
from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE, NucleusCounter
from dotseg.postprocess.nuclei.formats.outline_files import encode_geometries
from dotseg.postprocess.nuclei.named_regions import NamedRegions

_BLOCK_PX = 2048
_MARGIN_PX = 64  # around a block's nuclei, for their perinuclear rings
_MAX_ID = 2**31 - 1
_TABLE_COLUMNS = ("id", "class", "x", "y", "box width", "box height", "score")  # as `TextTable` normalises them


@dataclass(frozen=True)
class CorrectedNuclei:
    """Non-overlapping nuclei, with the ids that the corrected file gives them.

    Attributes:
        classes: The model's classes, followed by any that the user added.
        flags: What had to be assumed to read the correction.
    """

    nuclei: list[Instance]
    ids: list[int]
    classes: list[str]
    flags: Sequence[str] = ()

    @property
    def radius_px(self) -> float:
        """The radius of a disc with the median area."""
        return _compute_median_radius_px([nucleus.area for nucleus in self.nuclei])


def read_corrected_outlines(
    path: Path, table_path: Path, model_classes: Sequence[str], shape_hw: tuple[int, int]
) -> CorrectedNuclei:
    """Read a corrected GeoJSON file. A nucleus that was added as a point becomes a disc of the median area.

    Args:
        table_path: The image's table of measurements from before the correction, which supplies the scores.
    """
    areas = read_corrected_nuclei(path)
    radius_px = _compute_median_radius_px([area.shape.area for area in areas if area.shape.area])
    nuclei = []
    for area in areas:
        nucleus = _rasterise_shape(area.shape if area.shape.area else area.shape.buffer(radius_px), shape_hw)
        if nucleus is None:
            raise DotsegError(f"{path}: {area} lies outside its {shape_hw[1]}x{shape_hw[0]} image")
        nuclei.append(replace(nucleus, category=area.label))
    # A drawn outline wins a pixel over a predicted one, which wins it over a disc.
    priorities = [0 if not area.shape.area else 1 if area.name.isdecimal() else 2 for area in areas]
    ids = _assign_ids([area.name for area in areas])
    remainders = dict(zip(ids, _remove_overlaps(nuclei, priorities), strict=True))
    nuclei_by_id = {nucleus_id: nucleus for nucleus_id, nucleus in remainders.items() if nucleus}
    nuclei = _inherit_from_table(list(nuclei_by_id.values()), table_path, inherit_classes=False)
    flags = []
    if point_count := priorities.count(0):
        flags.append(f"{point_count} nuclei were added as points, and are measured as discs")
    if hidden_count := len(areas) - len(nuclei):
        flags.append(f"{hidden_count} outlines are covered by others, and are not counted")
    return _build_corrected_nuclei(nuclei, list(nuclei_by_id), model_classes, flags)


def read_corrected_labels(
    labels_path: Path, table_path: Path, model_classes: Sequence[str], shape_hw: tuple[int, int]
) -> CorrectedNuclei:
    """Read a corrected label image. Each nucleus takes the class and score of the table's nucleus at its position.

    Matching by position keeps the classes right when an editor renumbers, splits or merges labels.
    """
    nuclei_by_id = _read_nuclei_by_id(labels_path, shape_hw)
    nuclei = _inherit_from_table(list(nuclei_by_id.values()), table_path, inherit_classes=True)
    return _build_corrected_nuclei(nuclei, list(nuclei_by_id), model_classes)


def read_corrected_table(
    labels_path: Path, table_path: Path, model_classes: Sequence[str], shape_hw: tuple[int, int]
) -> CorrectedNuclei:
    """Read a table in which classes were changed or rows deleted, with the masks of the label image."""
    nuclei_by_id = _read_nuclei_by_id(labels_path, shape_hw)
    table = TextTable(table_path, [("id", "class")])
    ids = table.parse_numbers("id")[:, 0].astype(int).tolist()
    if len(set(ids)) < len(ids) or not nuclei_by_id.keys() >= set(ids):
        raise DotsegError(
            f"{table_path}: has an id twice, or one that {labels_path.name} lacks; "
            "add nuclei in the GeoJSON file or the label image"
        )
    nuclei = [
        replace(nuclei_by_id[nucleus_id], category=normalise_class_name(name, table_path))
        for nucleus_id, name in zip(ids, table.get_strings("class"), strict=True)
    ]
    return _build_corrected_nuclei(_inherit_from_table(nuclei, table_path, inherit_classes=False), ids, model_classes)


def measure_corrected_nuclei(
    corrected: CorrectedNuclei, measurer: NucleusMeasurer, regions: NamedRegions | None
) -> list[MeasuredBand]:
    """Measure the nuclei block by block, so that a slide is never read whole. There is at least one band."""
    if not corrected.nuclei:
        return [MeasuredBand(0, [], [], {"id": np.zeros(0, int)} | measurer.create_empty_table(), [])]
    indices_by_block = defaultdict(list)
    for index, nucleus in enumerate(corrected.nuclei):
        indices_by_block[nucleus.y // _BLOCK_PX, nucleus.x // _BLOCK_PX].append(index)
    boxes_xyxy = stack_boxes_xyxy(corrected.nuclei).astype(int)
    tree = shapely.STRtree(shapely.box(*boxes_xyxy.T))
    shape_hw = measurer.reader.shape_hw
    bands = []
    for (block_row, _), indices in sorted(indices_by_block.items()):
        neighbour_indices = tree.query(shapely.box(*compute_padded_box(boxes_xyxy[indices], _MARGIN_PX, shape_hw)))
        left, top, right, bottom = compute_padded_box(boxes_xyxy[neighbour_indices], _MARGIN_PX, shape_hw)
        window = np.s_[top:bottom, left:right]
        nuclei = [corrected.nuclei[index] for index in indices]
        neighbours = [corrected.nuclei[index] for index in neighbour_indices]
        table = measurer.measure_nuclei(window, measurer.reader.read_raw_values(window), neighbours, nuclei)
        if regions:
            table["region"] = regions.join_region_names(_compute_membership(table, regions))
        ids = np.array([corrected.ids[index] for index in indices])
        bands.append(
            MeasuredBand(block_row * _BLOCK_PX, nuclei, encode_geometries(nuclei), {"id": ids} | table, nuclei)
        )
    return bands


def count_corrected_nuclei(
    bands: Sequence[MeasuredBand], classes: Sequence[str], regions: NamedRegions | None, areas_mm2: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Return the rows of summary.csv. They have no confidence interval, since that describes the model's errors.

    Args:
        areas_mm2: The known areas by region name.
    """
    region_names = list(regions.shapes) if regions else [WHOLE_TISSUE]
    counter = NucleusCounter(region_names, classes)
    for band in bands:
        counter.add_table(band.table, _compute_membership(band.table, regions))
    return list(counter.iterate_summary_rows([areas_mm2.get(name) for name in region_names], {}))


def _compute_membership(table: Table, regions: NamedRegions | None) -> np.ndarray:
    centroids_xy = np.column_stack([table["x"], table["y"]])
    return regions.compute_membership(centroids_xy) if regions else np.ones((1, len(centroids_xy)), bool)


def _compute_median_radius_px(areas_px: Sequence[float]) -> float:
    return float(np.sqrt(np.median(areas_px) / np.pi)) if areas_px else RADIUS_PX


def _read_nuclei_by_id(path: Path, shape_hw: tuple[int, int]) -> dict[int, Instance]:
    labels = read_labels(path)
    if labels.shape != tuple(shape_hw):
        raise DotsegError(
            f"{path}: is {labels.shape[1]}x{labels.shape[0]} pixels, but its image is {shape_hw[1]}x{shape_hw[0]}"
        )
    nuclei = extract_instances(labels)
    ids = np.unique(labels[labels != 0]).tolist()
    check_instance_ids(path, nuclei, ids)
    return dict(zip(ids, nuclei, strict=True))


def _rasterise_shape(shape: shapely.Geometry, shape_hw: tuple[int, int]) -> Instance | None:
    """Return the pixels whose centres lie in `shape`, or else one that it touches. None if it is outside the image."""
    left, top = np.maximum(np.floor(shape.bounds[:2]), 0).astype(int).tolist()
    right, bottom = np.minimum(np.ceil(shape.bounds[2:]), shape_hw[::-1]).astype(int).tolist()
    if right <= left or bottom <= top:
        return None
    rows, columns = np.ogrid[top:bottom, left:right]
    mask = shapely.contains_xy(shape, columns + 0.5, rows + 0.5)
    return Instance.from_mask(mask, left, top) or Instance(left, top, np.ones((1, 1), bool))


def _assign_ids(names: Sequence[str]) -> list[int]:
    """Keep each name that is a valid, unused id, and number the other nuclei after the highest of those."""
    stated_ids = [int(name) if name.isdecimal() and int(name) < _MAX_ID // 2 else 0 for name in names]
    new_ids = count(max(stated_ids, default=0) + 1)
    ids: dict[int, None] = {}
    for stated_id in stated_ids:
        ids[stated_id if stated_id and stated_id not in ids else next(new_ids)] = None
    return list(ids)


def _remove_overlaps(nuclei: Sequence[Instance], priorities: Sequence[int]) -> Iterator[Instance | None]:
    """Yield each nucleus without the pixels of those that have a higher priority or, at an equal one, come first."""
    boxes_xyxy = stack_boxes_xyxy(nuclei)
    covering_nuclei = defaultdict(list)
    for index, other_index, box_iou in zip(*compute_sparse_box_iou(boxes_xyxy, boxes_xyxy), strict=True):
        if box_iou and (priorities[other_index], index) > (priorities[index], other_index):
            covering_nuclei[index].append((1, nuclei[other_index]))
    for index, nucleus in enumerate(nuclei):
        covered = rasterise_instances(covering_nuclei[index], nucleus.x, nucleus.y, nucleus.mask.shape, bool)
        yield Instance.from_mask(nucleus.mask & ~covered, nucleus.x, nucleus.y, category=nucleus.category)


def _inherit_from_table(nuclei: list[Instance], table_path: Path, inherit_classes: bool) -> list[Instance]:
    """Give each nucleus the score of the table's nearest nucleus, if its centroid lies within that one's box.

    Added nuclei keep a score of 1. The table is required only for `inherit_classes`.
    """
    try:
        table = TextTable(table_path, [_TABLE_COLUMNS])
        centroids_xy = table.parse_numbers("x", "y")
        half_sizes_xy = table.parse_numbers("box width", "box height") / 2
        scores = table.parse_numbers("score")[:, 0]
    except DotsegError:
        if inherit_classes and table_path.exists():
            raise
        return nuclei
    if not (nuclei and table.rows):
        return nuclei
    classes = table.get_strings("class")
    new_centroids_xy = compute_centroids(nuclei)
    _, row_indices = scipy.spatial.KDTree(centroids_xy).query(new_centroids_xy)
    is_matched = (np.abs(new_centroids_xy - centroids_xy[row_indices]) <= half_sizes_xy[row_indices]).all(1)
    inherited = list(nuclei)
    for index in np.flatnonzero(is_matched):
        row_index = row_indices[index]
        category = normalise_class_name(classes[row_index], table_path) if inherit_classes else nuclei[index].category
        inherited[index] = replace(nuclei[index], score=float(scores[row_index]), category=category)
    return inherited


def _build_corrected_nuclei(
    nuclei: Sequence[Instance], ids: list[int], model_classes: Sequence[str], flags: Sequence[str] = ()
) -> CorrectedNuclei:
    """Spell the classes as the model does. With a single-class model, an unclassified nucleus has that class."""
    spellings = {name.casefold(): name for name in model_classes}
    if len(model_classes) == 1:
        spellings.setdefault(DEFAULT_CLASS, model_classes[0])
    renamed = [
        replace(nucleus, category=spellings.setdefault(nucleus.category.casefold(), nucleus.category))
        for nucleus in nuclei
    ]
    return CorrectedNuclei(renamed, ids, list(dict.fromkeys(spellings.values())), flags)
