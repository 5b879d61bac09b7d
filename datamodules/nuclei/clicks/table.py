"""Clicks in text tables: plain ones, and those of QuPath, ImageJ, napari, CellProfiler and scikit-image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from dotseg.core.errors import DotsegError
from dotseg.core.files import write_csv
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.nuclei.instances import DEFAULT_CLASS
from dotseg.datamodules.nuclei.clicks.annotations import (
    PIXEL_CENTRE_OFFSET,
    UNNAMED_IMAGE,
    ImageAnnotations,
    check_single_plane,
)
from dotseg.datamodules.nuclei.clicks.archives import AnnotationFile
from dotseg.datamodules.nuclei.clicks.napari_shapes import parse_napari_shapes
from dotseg.datamodules.tables import CLASS_COLUMNS, TextTable


class _Layout(NamedTuple):
    """Where a table has its coordinates, and how they are to be read."""

    x_column: str
    y_column: str
    offset: float = PIXEL_CENTRE_OFFSET  # to the corner convention
    unit: Literal["px", "um"] = "px"
    plane_columns: Sequence[str] = ("z", "t", "slice", "frame", "plane")


_QUPATH_PLANE_COLUMNS = ("z index", "time index")
# In order of preference.
_LAYOUTS = (
    _Layout("x", "y"),
    _Layout("centroid x", "centroid y", 0, "px", _QUPATH_PLANE_COLUMNS),  # QuPath's measurement table
    _Layout("location center x", "location center y"),  # CellProfiler
    _Layout("centroid-1", "centroid-0"),  # scikit-image's regionprops_table
    _Layout("centroid x um", "centroid y um", 0, "um", _QUPATH_PLANE_COLUMNS),
    _Layout("x um", "y um", 0, "um"),
)
_NAPARI_COLUMNS = ("axis-0", "axis-1")
_QUPATH_POINT_COLUMNS = {"x", "y", "c", "z", "t", "class", "name", "color", ""}
_QUPATH_HIERARCHY_COLUMNS = ("object id", "object type", "name", "parent", "roi", "tma core")
_IMAGE_COLUMNS = ("image", "image name", "file", "filename", "file name")
_IMAGE_TITLE_PATTERN = re.compile(r"\.(tiff?|png|jpe?g|bmp|czi|nd2|lif|svs|ndpi)\b|:\d{4}-\d{4}", re.IGNORECASE)


def parse_table(file: AnnotationFile) -> dict[str, ImageAnnotations]:
    """Return a table's points by the value of its image column, or under UNNAMED_IMAGE if it has none."""
    table = TextTable(file.source, [*(layout[:2] for layout in _LAYOUTS), _NAPARI_COLUMNS], file.content)
    if "shape-type" in table.header:
        return {UNNAMED_IMAGE: parse_napari_shapes(table)}
    layout = _select_layout(table, file.name.name)
    image_names = table.get_strings(table.find_column(_IMAGE_COLUMNS))
    classes = _read_classes(table, image_names, is_qupath=layout.offset == 0)
    planes = list(zip(*map(table.get_strings, layout.plane_columns), strict=True))

    annotations_by_image = {}
    for image_name, rows in _group_rows_by_image(table, image_names, layout).items():
        check_single_plane(file.source, [planes[row] for row in rows if planes])
        points_xy = table.parse_numbers(layout.x_column, layout.y_column, rows=rows)
        points = ImageAnnotations.from_points(file.source, points_xy, [classes[row] for row in rows], layout.offset)
        line_numbers = [table.rows[row][0] for row in rows]
        annotations_by_image[image_name] = replace(points, line_numbers=line_numbers, unit=layout.unit)
    return annotations_by_image


def write_clicks(path: Path, clicks: Clicks) -> None:
    """Write clicks as a CSV table of pixel indices. The class column is omitted if all have the default class."""
    column_count = 2 if set(clicks.classes) <= {DEFAULT_CLASS} else 3
    rows = zip(*clicks.points_xy.T.tolist(), clicks.classes, strict=True)
    write_csv(path, ("x", "y", "class")[:column_count], (row[:column_count] for row in rows))


def _select_layout(table: TextTable, file_name: str) -> _Layout:
    if set(_NAPARI_COLUMNS) <= set(table.header):
        *plane_columns, y_column, x_column = (name for name in table.header if name.startswith("axis-"))
        return _Layout(x_column, y_column, plane_columns=plane_columns)
    if "centroid-2" in table.header and "x" not in table.header:
        raise DotsegError(f"{table.path}: has 3-D centroids; dotseg takes 2-D images")
    layout = next(layout for layout in _LAYOUTS if {layout.x_column, layout.y_column} <= set(table.header))
    return layout._replace(offset=0) if _is_qupath_points_table(table, file_name) else layout


def _is_qupath_points_table(table: TextTable, file_name: str) -> bool:
    """Recognise QuPath's points by their file name, or by a header that ends in a tab."""
    has_qupath_header = table.delimiter == "\t" and table.header[:2] == ["x", "y"] and table.header[-1] == ""
    has_qupath_name = file_name.lower().endswith("-points.tsv")
    return set(table.header) <= _QUPATH_POINT_COLUMNS and (has_qupath_header or has_qupath_name)


def _group_rows_by_image(table: TextTable, image_names: Sequence[str], layout: _Layout) -> dict[str, list[int]]:
    """Return the indices of each image's points. A row with a name and no coordinates is an image without nuclei."""
    x_cells = table.get_strings(layout.x_column)
    y_cells = table.get_strings(layout.y_column)
    is_nucleus = _select_nucleus_rows(table) if layout.x_column.startswith("centroid x") else [True] * len(table.rows)
    rows_by_image: dict[str, list[int]] = defaultdict(list)
    for row, image_name in enumerate(image_names):
        if bool(image_name) != bool(image_names[0]):
            raise DotsegError(f"{table.format_location(row)}: some rows name an image and others do not")
        if not is_nucleus[row]:
            continue
        image_rows = rows_by_image[image_name]
        if x_cells[row] or y_cells[row] or not image_name:
            image_rows.append(row)
    return rows_by_image or {UNNAMED_IMAGE: []}


def _select_nucleus_rows(table: TextTable) -> list[bool]:
    """Tell the nuclei in QuPath's measurement table from the regions and TMA cores that contain them."""
    object_types = [text.lower() for text in table.get_strings("object type")]
    is_detection = [object_type in ("detection", "cell", "") for object_type in object_types]
    if any(is_detection):
        return is_detection
    for row, point_count in enumerate(table.get_strings("num points")):
        if point_count not in ("", "1"):
            raise DotsegError(
                f"{table.format_location(row)}: is the centroid of {point_count} points; export them as GeoJSON"
            )
    return [object_type == "annotation" for object_type in object_types]


def _read_classes(table: TextTable, image_names: Sequence[str], is_qupath: bool) -> list[str]:
    column = table.find_column(CLASS_COLUMNS)
    if column == "label" and _is_identifier_label_column(table, image_names):
        return table.get_strings(None)
    if column is None:
        _check_no_unknown_class_column(
            table, {*_QUPATH_HIERARCHY_COLUMNS, *_QUPATH_POINT_COLUMNS} if is_qupath else {""}
        )
    return table.get_strings(column)


def _check_no_unknown_class_column(table: TextTable, known_columns: set[str]) -> None:
    """Raise DotsegError for a categorical column, whose classes would otherwise be dropped silently."""
    for name in table.header:
        if name in known_columns or name in _IMAGE_COLUMNS or table.header.count(name) > 1:
            continue
        words = {text for text in table.get_strings(name) if text[:1].isalpha()}
        if 1 < len(words) < len(table.rows) / 2:
            raise DotsegError(f"{table.path}: its column '{name}' may hold classes; call it class, or remove it")


def _is_identifier_label_column(table: TextTable, image_names: Sequence[str]) -> bool:
    """Return whether `label` holds the image's title, as in ImageJ's Results, or each nucleus's id."""
    labels = table.get_strings("label")
    if any(_IMAGE_TITLE_PATTERN.search(label) for label in labels):
        return True
    are_unique = len(set(zip(image_names, labels, strict=True))) == len(labels)
    return are_unique and len(labels) > 3 and all(label[-1:].isdigit() for label in labels)
