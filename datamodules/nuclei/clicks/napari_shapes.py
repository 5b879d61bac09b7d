"""A napari shapes layer saved as CSV, with one row per vertex."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import shapely
from shapely.affinity import affine_transform

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.annotations import (
    PIXEL_CENTRE_OFFSET,
    Area,
    ImageAnnotations,
    check_single_plane,
    create_ellipse,
)
from dotseg.datamodules.tables import TextTable


def parse_napari_shapes(table: TextTable) -> ImageAnnotations:
    """Return the layer's polygons, rectangles and ellipses. Lines and paths have no area, and are skipped."""
    *plane_columns, y_column, x_column = (name for name in table.header if name.startswith("axis-"))
    if plane_columns:
        check_single_plane(table.path, table.parse_numbers(*plane_columns))
    vertices_xy = table.parse_numbers(x_column, y_column) + PIXEL_CENTRE_OFFSET
    rows_by_shape = defaultdict(list)
    for row, key in enumerate(zip(table.get_strings("index"), table.get_strings("shape-type"), strict=True)):
        rows_by_shape[key].append(row)

    areas = []
    for (_, shape_type), rows in rows_by_shape.items():
        if shape_type == "ellipse":
            areas.append(Area(_inscribe_ellipse(vertices_xy[rows])))
        elif shape_type in ("polygon", "rectangle") and len(rows) >= 3:
            areas.append(Area(shapely.Polygon(vertices_xy[rows])))
    if not areas:
        raise DotsegError(f"{table.path}: holds napari shapes without an area; save points, polygons or ellipses")
    return replace(ImageAnnotations.from_points(table.path, [], []), areas=areas)


def _inscribe_ellipse(corners_xy: np.ndarray) -> shapely.Geometry:
    """Return the ellipse within a possibly rotated box, given its (4, 2) consecutive corners."""
    semi_axes = np.column_stack([corners_xy[1] - corners_xy[0], corners_xy[3] - corners_xy[0]]) / 2
    return affine_transform(create_ellipse(0, 0, 1, 1), [*semi_axes.ravel(), *corners_xy.mean(0)])
