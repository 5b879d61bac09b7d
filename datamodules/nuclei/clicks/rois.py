"""ImageJ ROI files. Point selections are clicks, whose counters are their classes; area selections are shapes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from roifile import ROI_TYPE, ImagejRoi

from dotseg.datamodules.nuclei.clicks.annotations import PIXEL_CENTRE_OFFSET, Area, ImageAnnotations, check_single_plane
from dotseg.datamodules.nuclei.clicks.archives import AnnotationFile

_AREA_ROI_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)


def parse_rois(files: Sequence[AnnotationFile]) -> ImageAnnotations:
    """Parse one `.roi` file, or those of a ROI Manager archive, which all belong to one image."""
    source = files[0].source
    points_xy, classes, areas, planes = [], [], [], []
    for file in files:
        roi = ImagejRoi.frombytes(file.content)
        if roi.roitype == ROI_TYPE.POINT:
            points_xy += list(roi.coordinates())
            classes += np.broadcast_to(0 if roi.counters is None else roi.counters, roi.n_coordinates).tolist()
            planes += _get_planes(roi)
        elif roi.roitype in _AREA_ROI_TYPES:
            label = str(roi.properties.get("class", ""))  # as `predict --rois` writes it
            areas += [Area(part, label, roi.name) for part in shapely.get_parts(_build_shape(roi)) if not part.is_empty]
    check_single_plane(source, planes)
    return replace(ImageAnnotations.from_points(source, points_xy, classes, PIXEL_CENTRE_OFFSET), areas=areas)


def _build_shape(roi: ImagejRoi) -> shapely.Geometry:
    """Combine the rings of a selection by the even-odd rule, so that a ring within another is a hole."""
    shape = shapely.Polygon()
    for ring_xy in roi.coordinates(multi=True):
        if not np.isfinite(ring_xy).all():
            raise ValueError(f"the ROI '{roi.name}' has a vertex that is not finite")
        if len(ring_xy) >= 3:
            shape = shape.symmetric_difference(shapely.make_valid(shapely.Polygon(ring_xy)).buffer(0))
    return shape


def _get_planes(roi: ImagejRoi) -> list[tuple[int, int]]:
    """Return the points' (z, t). ImageJ writes 0 for a point that shows on every plane; that counts as plane 1."""
    positions = [roi.z_position or roi.position] if roi.counter_positions is None else roi.counter_positions.tolist()
    return [(max(position, 1), max(roi.t_position, 1)) for position in positions]
