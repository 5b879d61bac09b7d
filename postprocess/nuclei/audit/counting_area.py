"""The part of an image in which an audit counts nuclei, as disjoint zones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import shapely

from dotseg.postprocess.nuclei.counts import WHOLE_TISSUE
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.tissue_map import TissueMap

NO_ZONE = -1


class Zone(NamedTuple):
    """The area that lies in all of `region_names` and in no other region. Pixel i spans i to i + 1."""

    region_names: tuple[str, ...]
    shape: shapely.Geometry


@dataclass(frozen=True)
class CountingArea:
    """A nucleus counts if the pixel at its centre lies in a zone, and was not excluded as an artefact.

    Attributes:
        candidate_mask: (h, w), spanning the image. A tile without predictions is sampled only if it touches this mask.
    """

    shape_hw: Sequence[int]
    zones: Sequence[Zone]
    excluded_mask: np.ndarray
    candidate_mask: np.ndarray

    @classmethod
    def from_result(cls, shape_hw: Sequence[int], tissue: TissueMap, regions: NamedRegions | None) -> Self:
        """Create the area of the regions or, without any, of the tissue."""
        if regions:
            return cls(shape_hw, _split_into_zones(regions), tissue.excluded_mask, ~tissue.excluded_mask)
        whole_image = Zone((WHOLE_TISSUE,), shapely.box(0, 0, shape_hw[1], shape_hw[0]))
        return cls(shape_hw, [whole_image], tissue.excluded_mask, tissue.analysed_mask)

    def find_zone_indices(self, pixels_xy: np.ndarray) -> np.ndarray:
        """Return the index of the zone of each of (N, 2) pixel indices, or `NO_ZONE`."""
        zone_indices = np.full(len(pixels_xy), NO_ZONE)
        order = np.argsort(pixels_xy[:, 0])
        sorted_x = pixels_xy[order, 0]
        for zone_index, zone in enumerate(self.zones):
            left, _, right, _ = zone.shape.bounds
            candidates = order[slice(*np.searchsorted(sorted_x, [left - 1, right]))]
            is_inside = shapely.intersects_xy(zone.shape, *(pixels_xy[candidates] + 0.5).T)
            zone_indices[candidates[is_inside]] = zone_index
        columns, rows = self.to_mask_indices(pixels_xy).T
        zone_indices[self.excluded_mask[rows, columns]] = NO_ZONE
        return zone_indices

    def to_mask_indices(self, pixels_xy: np.ndarray) -> np.ndarray:
        """Convert (N, 2) pixel indices of the image to those of the masks."""
        mask_size_xy = np.array(self.excluded_mask.shape[::-1])
        indices_xy = (pixels_xy + 0.5) * mask_size_xy / np.array(self.shape_hw[::-1])
        return np.asarray(indices_xy.astype(int).clip(0, mask_size_xy - 1))

    def clip_to_tile(self, zone_index: int, box_xyxy: Sequence[int]) -> shapely.Geometry:
        """Return the polygons of a box in which nuclei count towards a zone."""
        (left, top), (right, bottom) = self.to_mask_indices(np.reshape(box_xyxy, (2, 2)))
        rows, columns = np.nonzero(self.excluded_mask[top : bottom + 1, left : right + 1])
        corners_xy = np.column_stack([columns + left, rows + top])
        cell_size_xy = np.divide(self.shape_hw, self.excluded_mask.shape)[::-1]
        excluded_cells = shapely.box(*(corners_xy * cell_size_xy).T, *((corners_xy + 1) * cell_size_xy).T)
        tile = shapely.box(*box_xyxy).intersection(self.zones[zone_index].shape).buffer(0)
        return tile.difference(shapely.union_all(excluded_cells))


def _split_into_zones(regions: NamedRegions) -> list[Zone]:
    """Cut regions that may overlap into disjoint zones, so that a tile's nuclei all belong to the same regions."""
    names = list(regions.shapes)
    shapes = list(regions.shapes.values())
    boundaries = shapely.get_parts(shapely.union_all(shapely.boundary(shapes)))
    faces = shapely.get_parts(shapely.polygonize(boundaries))
    tree = shapely.STRtree(shapes)
    faces_by_names = defaultdict(list)
    for face in faces:
        region_indices = sorted(tree.query(face.point_on_surface(), predicate="intersects"))
        if region_indices:  # otherwise it is a hole
            faces_by_names[tuple(names[index] for index in region_indices)].append(face)
    zones = [Zone(key, shapely.union_all(zone_faces)) for key, zone_faces in sorted(faces_by_names.items())]
    shapely.prepare([zone.shape for zone in zones])
    return zones
