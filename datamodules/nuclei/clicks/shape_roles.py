"""The role of each shape in an annotation file: annotated region, ignored region, anatomy, or outlined nucleus."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import shapely

from dotseg.core.errors import DotsegError
from dotseg.datamodules.directories import warn_skipped_files
from dotseg.datamodules.nuclei.clicks.annotations import Area, ImageAnnotations
from dotseg.datamodules.nuclei.clicks.regions import Regions
from dotseg.datamodules.tables import normalise_class_name

_MAX_NUCLEUS_AREA_RATIO = 5  # to the median area of the image's nuclei
_MAX_NUCLEUS_AREA_PX = 5000  # 80 px across, which is 20 µm at 40x
# Curved outlines of up to this area are nuclei at a high magnification, if a file has many and nothing else.
_MAX_MAGNIFIED_NUCLEUS_AREA_PX = 30_000
_MIN_MAGNIFIED_NUCLEUS_COUNT = 10
_MIN_OUTLINE_COUNT_BESIDE_CLICKS = 5  # fewer small shapes beside clicks are regions
_TOLERATED_OVERSHOOT_CLICKS = 10  # just outside a region, and so within whatever outline surrounds it


def split_clicks_and_regions(
    annotations: ImageAnnotations, region_annotations: ImageAnnotations | None = None
) -> tuple[ImageAnnotations, Regions]:
    """Return one point per nucleus, and the regions that were annotated. An outlined nucleus gives its centroid.

    Args:
        region_annotations: Regions from a separate file, which replace those in `annotations`.
    """
    drawn_areas, outlined_nuclei = _split_areas_and_nuclei(annotations)
    all_points_xy = np.vstack([annotations.points_xy, _compute_centroids(outlined_nuclei)])
    regions = build_regions(region_annotations or replace(annotations, areas=drawn_areas), all_points_xy)
    unclicked_nuclei = _select_unclicked_nuclei(outlined_nuclei, annotations.points_xy, regions)
    if not unclicked_nuclei:
        return annotations, regions
    centroids = ImageAnnotations.from_points(
        annotations.source, _compute_centroids(unclicked_nuclei), [area.label for area in unclicked_nuclei]
    )
    points_xy = np.vstack([annotations.points_xy, centroids.points_xy])
    classes = [*annotations.classes, *centroids.classes]
    return replace(annotations, points_xy=points_xy, classes=classes, line_numbers=()), regions


def list_nuclei(annotations: ImageAnnotations) -> list[Area]:
    """Return every nucleus with a normalised class: detections, then drawn outlines, then points in neither.

    The last have a Point as their shape. Regions are neither returned nor applied.
    """
    _, outlined_nuclei = _split_areas_and_nuclei(annotations)
    labels = {area.label for area in outlined_nuclei}
    class_names = {label: normalise_class_name(label, annotations.source) for label in labels}
    nuclei = [replace(area, label=class_names[area.label]) for area in outlined_nuclei]
    points = shapely.points(annotations.points_xy)
    outlined_indices = set(shapely.STRtree([area.shape for area in nuclei]).query(points, "intersects")[0].tolist())
    for index, (point, class_name) in enumerate(zip(points, annotations.classes, strict=True)):
        if index not in outlined_indices:
            nuclei.append(Area(point, class_name))
    return nuclei


def build_regions(annotations: ImageAnnotations, points_xy: np.ndarray | None = None) -> Regions:
    """Sort drawn shapes into finished and ignored regions.

    Args:
        points_xy: The clicks. If given, a shape of an anatomical class, such as Tumor, is finished only if it
            contains clicks that no plain region accounts for.

    Raises:
        DotsegError: If there are anatomical shapes and nothing else, so that nothing is known to be annotated.
    """
    plain_areas = [area for area in annotations.areas if area.is_plain_region]
    ignored_areas = [area for area in annotations.areas if area.is_ignored]
    anatomical_areas = [area for area in annotations.areas if not (area.is_plain_region or area.is_ignored)]
    if points_xy is not None:
        remaining_xy = (
            points_xy[~Regions(finished=plain_areas).contains_points(points_xy)] if plain_areas else points_xy
        )
        max_incidental_clicks = _TOLERATED_OVERSHOOT_CLICKS if plain_areas else 0
        is_clicked = _count_contained_points(anatomical_areas, remaining_xy) > max_incidental_clicks
        unclicked = [f"{area} in {annotations.source}" for area in compress(anatomical_areas, ~is_clicked)]
        if unclicked and not (plain_areas or len(points_xy)):
            raise DotsegError(f"{unclicked[0]}: holds no click; if it has no nuclei, give it the class Region*")
        warn_skipped_files(unclicked, "it has a class but no clicks (the class Region* denotes finished tissue)")
        anatomical_areas = list(compress(anatomical_areas, is_clicked))
    return Regions(annotations.source, [*plain_areas, *anatomical_areas], ignored_areas, annotations.size_xy)


def _split_areas_and_nuclei(annotations: ImageAnnotations) -> tuple[list[Area], list[Area]]:
    """Return the drawn shapes that are not nuclei, and all outlined nuclei, whether detected or drawn."""
    candidates = [area for area in annotations.areas if not (area.is_ignored or area.has_region_class)]
    if annotations.detections:
        max_area_px = _MAX_NUCLEUS_AREA_RATIO * np.median([area.shape.area for area in annotations.detections])
        drawn_nuclei = [area for area in candidates if area.shape.area <= max_area_px]
    else:
        drawn_nuclei = _select_drawn_nuclei(candidates, annotations.points_xy)
    nucleus_set = set(drawn_nuclei)
    return [area for area in annotations.areas if area not in nucleus_set], [*annotations.detections, *drawn_nuclei]


def _select_drawn_nuclei(areas: Sequence[Area], points_xy: np.ndarray) -> list[Area]:
    """Return the shapes that outline one nucleus each, in a file that has no detections to compare them with."""
    # A region contains several clicks, or the centroids of several shapes besides itself.
    is_region = _count_contained_points(areas, points_xy) > 1
    is_region |= _count_contained_points(areas, _compute_centroids(areas)) > 3
    candidates = [area for area in compress(areas, ~is_region) if area.shape.area > 0]
    curved = [area for area in candidates if not _is_rectangle(area.shape)]
    if len(points_xy):
        # Small rectangles beside clicks are regions without nuclei.
        small = [area for area in curved if area.shape.area <= _MAX_NUCLEUS_AREA_PX]
        return _select_by_typical_area(curved, small) if len(small) >= _MIN_OUTLINE_COUNT_BESIDE_CLICKS else []
    magnified = [area for area in curved if area.shape.area <= _MAX_MAGNIFIED_NUCLEUS_AREA_PX]
    if len(magnified) >= _MIN_MAGNIFIED_NUCLEUS_COUNT:
        return _select_by_typical_area(candidates, magnified)
    return _select_by_typical_area(candidates, [area for area in candidates if area.shape.area <= _MAX_NUCLEUS_AREA_PX])


def _select_by_typical_area(candidates: Sequence[Area], reference_nuclei: Sequence[Area]) -> list[Area]:
    if not reference_nuclei:
        return []
    median_area_px = float(np.median([area.shape.area for area in reference_nuclei]))
    max_area_px = max(_MAX_NUCLEUS_AREA_RATIO * median_area_px, _MAX_NUCLEUS_AREA_PX)
    return [area for area in candidates if area.shape.area <= max_area_px]


def _select_unclicked_nuclei(outlined_nuclei: Sequence[Area], points_xy: np.ndarray, regions: Regions) -> list[Area]:
    """Return the outlined nuclei in finished tissue that contain no click."""
    finished_nuclei = list(compress(outlined_nuclei, regions.contains_points(_compute_centroids(outlined_nuclei))))
    is_clicked = _count_contained_points(finished_nuclei, points_xy) > 0
    if 2 * is_clicked.sum() > len(finished_nuclei):  # the user clicked every nucleus, and left the outlines uncorrected
        return []
    return list(compress(finished_nuclei, ~is_clicked))


def _count_contained_points(areas: Sequence[Area], points_xy: np.ndarray) -> np.ndarray:
    """Return the (areas,) number of points in each area."""
    shapes = np.array([area.shape for area in areas], object)
    area_indices, _ = shapely.STRtree(shapely.points(points_xy)).query(shapes, "intersects")
    return np.bincount(area_indices, minlength=len(areas))


def _is_rectangle(shape: shapely.Geometry) -> bool:
    return bool(shape.area > 0.99 * shape.envelope.area)


def _compute_centroids(areas: Sequence[Area]) -> np.ndarray:
    return shapely.get_coordinates(shapely.centroid(np.array([area.shape for area in areas], object)))
