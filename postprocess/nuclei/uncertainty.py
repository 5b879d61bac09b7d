"""Uncertainty sampling for active learning: the regions of an image where clicks would improve a model most."""

import math
from pathlib import Path

import numpy as np
import shapely

from dotseg.core.files import write_json
from dotseg.postprocess.nuclei.calibration import compute_expected_errors, compute_uncertainty

_MAX_REGIONS = 10
_MIN_EXPECTED_ERRORS = 0.5


class UncertaintyGrid:
    """The expected numbers of errors and of nuclei in each square of `side_px` of an image."""

    def __init__(self, shape_hw: tuple[int, int], side_px: int) -> None:
        self.shape_hw = shape_hw
        self.side_px = side_px
        grid_shape = [math.ceil(length / side_px) for length in shape_hw]
        self.expected_errors = np.zeros(grid_shape)
        self.expected_nuclei = np.zeros(grid_shape)

    def add_detections(self, centres_xy: np.ndarray, probabilities: np.ndarray, min_score: float) -> None:
        """Accumulate detections of any score, from their (N, 2) centres and (N,) calibrated probabilities."""
        columns, rows = (centres_xy // self.side_px).astype(int).T
        np.add.at(self.expected_errors, (rows, columns), compute_expected_errors(probabilities, min_score))
        np.add.at(self.expected_nuclei, (rows, columns), probabilities)

    def compute_image_uncertainty(self) -> tuple[float, float]:
        """Return the expected number of errors and the uncertainty of the whole image."""
        expected_errors = self.expected_errors.sum()
        uncertainty = compute_uncertainty(expected_errors, self.expected_nuclei.sum())
        return float(expected_errors), float(uncertainty)

    def select_uncertain_regions(self) -> list[tuple[shapely.Geometry, float]]:
        """Return (square, uncertainty) pairs in descending order: at most ten, and at most a quarter of all squares."""
        uncertainties = compute_uncertainty(self.expected_errors, self.expected_nuclei)
        uncertainties[self.expected_errors < _MIN_EXPECTED_ERRORS] = 0
        max_count = min(_MAX_REGIONS, uncertainties.size // 4, int(np.count_nonzero(uncertainties)))
        ranked_cells = np.argsort(-uncertainties, axis=None, kind="stable")[:max_count]
        regions = []
        for row, column in zip(*np.unravel_index(ranked_cells, uncertainties.shape), strict=True):
            start_xy = np.array([column, row]) * self.side_px
            stop_xy = np.minimum(start_xy + self.side_px, self.shape_hw[::-1])
            regions.append((shapely.box(*start_xy, *stop_xy), float(uncertainties[row, column])))
        return regions


def write_uncertain_regions(path: Path, regions: list[tuple[shapely.Geometry, float]]) -> None:
    """Write GeoJSON annotations for QuPath. Having no class, they are read back as annotated regions."""
    features = []
    for rank, (square, uncertainty) in enumerate(regions, 1):
        properties = {"objectType": "annotation", "name": f"Click here {rank}", "measurements": {"doubt": uncertainty}}
        features.append({"type": "Feature", "geometry": square.__geo_interface__, "properties": properties})
    write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)
