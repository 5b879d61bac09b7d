"""An image's sampling frame: its tiles, and the predicted nuclei with the features that the estimator regresses on.

The constants here affect only the width of the intervals. The estimate is unbiased for any values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely

from dotseg.core.nuclei.table import Table
from dotseg.postprocess.nuclei.audit.counting_area import NO_ZONE, CountingArea

COVARIATE_COLUMNS = ("area_px", "eccentricity", "haematoxylin_od", "dab_od")
PROBABILITY_PREFIX = "probability_"
UNKNOWN_CLASS = -1

_NUCLEI_PER_TILE = 14
_TILE_RADII_RANGE = (8, 30)  # of a tile's side
_MIN_TILE_PX = 16
_MIN_AREA_FRACTION = 0.05
_PROBE_FRACTIONS_XY = np.array([(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)])  # of a cell's size
_MAX_STANDARD_SCORE = 3
# The expected errors: of a confident nucleus, and of a whole tile in which the model found nothing.
_NUCLEUS_ERROR_RATE, _TILE_ERROR_RATE = 0.08, 0.3
_RARITY_POWER = 0.5  # of the inverse frequency by which a class's errors are weighted
_TILE_COST = 8  # the effort of opening a tile, in nuclei
_MIN_RELATIVE_IMAGE_WEIGHT = 0.5  # a small image gets at least this fraction of the mean number of tiles


@dataclass(frozen=True)
class ImageFrame:
    """T tiles that cover the counting area, and the N predicted nuclei in them, sorted by tile.

    Attributes:
        edges_x: The columns at which the grid's cells start, followed by the image's width. Likewise `edges_y`.
        tile_ids: (T,) sorted. A tile is one zone's part of one cell, and its id is the flat index of zone, row, column.
        area_fractions: (T,) of each tile's cell that is tissue of its zone.
        nucleus_offsets: (T + 1,) where each tile's nuclei start.
        nuclei_xy: (N, 2) pixel indices of the centroids.
        class_indices: (N,) into the model's C classes, or `UNKNOWN_CLASS`.
        nucleus_features: (N, F). The first C columns are class probabilities, the next is the score, the last is 1.
    """

    edges_x: np.ndarray
    edges_y: np.ndarray
    tile_ids: np.ndarray
    area_fractions: np.ndarray
    nucleus_offsets: np.ndarray
    nuclei_xy: np.ndarray
    class_indices: np.ndarray
    nucleus_features: np.ndarray

    @classmethod
    def from_predictions(cls, area: CountingArea, nuclei: Table, classes: Sequence[str], radius_px: float) -> Self:
        """Cut `area` into tiles.

        Args:
            nuclei: Has `x`, `y`, `class` and `score`. `COVARIATE_COLUMNS` and class probabilities are used if present.
            radius_px: The radius of a typical nucleus.
        """
        nuclei_xy = np.column_stack([nuclei["x"], nuclei["y"]]).round().astype(np.int32)
        edges_x, edges_y = _compute_grid_edges(area, len(nuclei_xy), radius_px)
        nucleus_tile_ids = _compute_tile_ids(area, edges_x, edges_y, nuclei_xy)
        order = np.argsort(nucleus_tile_ids, kind="stable")
        order = order[nucleus_tile_ids[order] != NO_ZONE]

        tissue_ids, tissue_fractions = _find_tissue_tiles(area, edges_x, edges_y)
        tile_ids = np.union1d(tissue_ids, nucleus_tile_ids[order])
        area_fractions = np.full(len(tile_ids), _MIN_AREA_FRACTION)
        area_fractions[np.searchsorted(tile_ids, tissue_ids)] = tissue_fractions.clip(_MIN_AREA_FRACTION)
        offsets = np.append(np.searchsorted(nucleus_tile_ids[order], tile_ids), len(order))

        class_indices = np.full(len(nuclei_xy), UNKNOWN_CLASS, np.int16)
        for index, name in enumerate(classes):
            class_indices[nuclei["class"] == name] = index
        counted = {name: values[order] for name, values in nuclei.items()}
        features = _compute_nucleus_features(counted, classes, class_indices[order], offsets)
        return cls(
            edges_x, edges_y, tile_ids, area_fractions, offsets, nuclei_xy[order], class_indices[order], features
        )

    @property
    def zone_indices(self) -> np.ndarray:
        """The (T,) zone of each tile."""
        return self.tile_ids // ((len(self.edges_x) - 1) * (len(self.edges_y) - 1))

    def get_box(self, tile_index: int) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of a tile's cell. Right and bottom are exclusive."""
        zone_row, column = divmod(int(self.tile_ids[tile_index]), len(self.edges_x) - 1)
        row = zone_row % (len(self.edges_y) - 1)
        left, right = self.edges_x[column : column + 2].tolist()
        top, bottom = self.edges_y[row : row + 2].tolist()
        return left, top, right, bottom

    def get_nucleus_slice(self, tile_index: int) -> slice:
        """Return the rows of a tile's nuclei."""
        return slice(*self.nucleus_offsets[tile_index : tile_index + 2])

    def compute_tile_ids(self, area: CountingArea, pixels_xy: np.ndarray) -> np.ndarray:
        """Return the id of the tile of each of (N, 2) pixel indices, or `NO_ZONE`."""
        return _compute_tile_ids(area, self.edges_x, self.edges_y, pixels_xy)

    def compute_tile_features(self) -> np.ndarray:
        """Return (T, F + 1): the sums of each tile's nucleus features, and its area fraction."""
        return np.column_stack([_sum_by_tile(self.nucleus_features, self.nucleus_offsets), self.area_fractions])


def _compute_grid_edges(area: CountingArea, nucleus_count: int, radius_px: float) -> list[np.ndarray]:
    """Choose a grid whose cells hold about `_NUCLEI_PER_TILE` predicted nuclei."""
    mask_area_px = area.candidate_mask.mean() * math.prod(area.shape_hw)
    area_px = min(mask_area_px, sum(zone.shape.area for zone in area.zones))
    side_radii = math.sqrt(_NUCLEI_PER_TILE * area_px / max(nucleus_count, 1)) / radius_px
    side_px = max(np.clip(side_radii, *_TILE_RADII_RANGE) * radius_px, _MIN_TILE_PX)
    return [np.linspace(0, size, max(round(size / side_px), 1) + 1).astype(np.int64) for size in area.shape_hw[::-1]]


def _compute_tile_ids(
    area: CountingArea, edges_x: np.ndarray, edges_y: np.ndarray, pixels_xy: np.ndarray
) -> np.ndarray:
    zone_indices = area.find_zone_indices(pixels_xy)
    columns = np.searchsorted(edges_x[1:-1], pixels_xy[:, 0], "right")
    rows = np.searchsorted(edges_y[1:-1], pixels_xy[:, 1], "right")
    tile_ids = (zone_indices * (len(edges_y) - 1) + rows) * (len(edges_x) - 1) + columns
    return np.where(zone_indices == NO_ZONE, NO_ZONE, tile_ids)


def _find_tissue_tiles(area: CountingArea, edges_x: np.ndarray, edges_y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of the tiles that touch `area.candidate_mask`, and their approximate area fractions."""
    mask_fractions = _compute_mask_fractions(area, edges_x, edges_y)
    tile_ids, area_fractions = [], []
    for zone_index, zone in enumerate(area.zones):
        left, top, right, bottom = zone.shape.bounds
        zone_rows = np.flatnonzero((edges_y[1:] > top) & (edges_y[:-1] < bottom))
        zone_columns = np.flatnonzero((edges_x[1:] > left) & (edges_x[:-1] < right))
        row_indices, column_indices = np.nonzero(mask_fractions[np.ix_(zone_rows, zone_columns)])
        rows, columns = zone_rows[row_indices], zone_columns[column_indices]
        starts_xy = np.array([edges_x[columns], edges_y[rows]]) + 0.5  # (2, cells): the outermost pixel centres
        stops_xy = np.array([edges_x[columns + 1], edges_y[rows + 1]]) - 0.5
        is_touched = shapely.intersects(zone.shape, shapely.box(*starts_xy, *stops_xy))
        probes_xy = starts_xy + _PROBE_FRACTIONS_XY[..., None] * (stops_xy - starts_xy)
        zone_fractions = np.mean([shapely.intersects_xy(zone.shape, *probe_xy) for probe_xy in probes_xy], 0)
        tile_ids.append(np.ravel_multi_index((rows, columns), mask_fractions.shape)[is_touched])
        tile_ids[-1] += zone_index * mask_fractions.size
        area_fractions.append((zone_fractions * mask_fractions[rows, columns])[is_touched])
    return np.concatenate(tile_ids), np.concatenate(area_fractions)


def _compute_mask_fractions(area: CountingArea, edges_x: np.ndarray, edges_y: np.ndarray) -> np.ndarray:
    """Return, for each cell, the fraction of the mask's pixels that it touches that are set, as (rows, columns)."""
    integral = cv2.integral(area.candidate_mask.view(np.uint8))
    rows, columns = (
        edges * mask_size / size
        for edges, mask_size, size in zip((edges_y, edges_x), area.candidate_mask.shape, area.shape_hw, strict=True)
    )
    tops, bottoms = np.floor(rows[:-1]).astype(int), np.ceil(rows[1:]).astype(int)
    lefts, rights = np.floor(columns[:-1]).astype(int), np.ceil(columns[1:]).astype(int)
    row_sums = integral[bottoms] - integral[tops]
    return np.asarray((row_sums[:, rights] - row_sums[:, lefts]) / np.outer(bottoms - tops, rights - lefts))


def _compute_nucleus_features(
    nuclei: Table, classes: Sequence[str], class_indices: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return (N, F): class probabilities, the score, covariates, the classes of the tile's nuclei, and 1."""
    probabilities = (class_indices[:, None] == np.arange(len(classes))).astype(np.float32)
    for index, name in enumerate(classes):
        if (stated := nuclei.get(PROBABILITY_PREFIX + name)) is not None:
            probabilities[:, index] = np.where(np.isnan(stated), probabilities[:, index], stated)
    scores = np.nan_to_num(nuclei["score"], nan=1).clip(0, 1)
    covariates = [_standardise_column(nuclei, name) / 2 for name in COVARIATE_COLUMNS]
    nucleus_counts = np.diff(offsets)
    tile_means = _sum_by_tile(probabilities, offsets) / np.maximum(nucleus_counts, 1)[:, None]
    context = np.repeat(tile_means.astype(np.float32), nucleus_counts, 0) - probabilities
    columns = [*probabilities.T, scores, *covariates, *context.T, np.ones(len(scores))]
    return np.stack(columns, 1, dtype=np.float16)


def _standardise_column(nuclei: Table, name: str) -> np.ndarray:
    values = np.nan_to_num(nuclei.get(name, np.zeros(len(nuclei["x"]))))
    if not len(values):
        return values
    if name == "area_px":
        values = np.log1p(values)
    return np.asarray(
        ((values - values.mean()) / (values.std() + 1e-6)).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    )


def _sum_by_tile(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum (N, F) values over each tile's nuclei, giving (T, F)."""
    tile_count = len(offsets) - 1
    tile_indices = np.repeat(np.arange(tile_count), np.diff(offsets))
    return np.column_stack([np.bincount(tile_indices, column, tile_count) for column in values.T])


def compute_sampling_weights(frames: Sequence[ImageFrame], class_count: int) -> list[np.ndarray]:
    """Return each frame's (T,) positive weights, whose mean over all frames is 1.

    This is Neyman's allocation with costs: the square root of a tile's expected errors per effort to check it. Errors
    in a rare class weigh more.
    """
    error_rates, predicted_counts = [], []
    for frame in frames:
        probabilities = frame.nucleus_features[:, :class_count].astype(np.float32)
        joint = probabilities * frame.nucleus_features[:, [class_count]]  # of being a nucleus of each class
        error_rates.append(_sum_by_tile(joint * (1 - joint + _NUCLEUS_ERROR_RATE), frame.nucleus_offsets))
        predicted_counts.append(probabilities.sum(0, float))
    class_fractions = np.sum(predicted_counts, 0) + 1
    class_fractions /= class_fractions.sum()
    class_weights = (class_fractions + 0.01) ** -_RARITY_POWER
    class_weights = class_weights / (class_weights @ class_fractions) + 0.5  # the constant stands for the total

    weights = []
    for frame, rates in zip(frames, error_rates, strict=True):
        expected_errors = rates @ class_weights + _TILE_ERROR_RATE * frame.area_fractions
        weights.append(np.sqrt(expected_errors / (np.diff(frame.nucleus_offsets) + _TILE_COST)))
    image_weights = np.array([tile_weights.sum() for tile_weights in weights])
    target_weights = np.maximum(image_weights, _MIN_RELATIVE_IMAGE_WEIGHT * image_weights.mean())
    tile_count = sum(map(len, weights))
    factors = np.divide(target_weights, image_weights, out=np.zeros(len(frames)), where=image_weights > 0)
    factors *= tile_count / max(factors @ image_weights, 1e-9)
    return [tile_weights * factor for tile_weights, factor in zip(weights, factors, strict=True)]
