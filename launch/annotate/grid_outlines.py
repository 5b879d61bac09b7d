"""The outline that the grid page draws over a scan, which is that of the mask that `volume fill` would write."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from skimage.measure import find_contours

from dotseg.core.volumes.grid import Correction, Grid
from dotseg.launch.annotate.slices import extract_slice
from dotseg.postprocess.volumes.clicks import apply_corrections
from dotseg.postprocess.volumes.fill import LogitCache, fill_grid
from dotseg.postprocess.volumes.soft_mask import SoftMask


class ScanOutlines:
    """Keeps one scan's mask up to date. A new correction costs only a local update.

    Args:
        sequences: The scan's (X, Y, Z) intensities, in the axis order of its grid.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self._sequences = sequences
        self._lock = threading.Lock()
        self._logit_cache: LogitCache = {}
        self._fill_key: tuple[bytes, bool] | None = None
        self._filled_mask = self._corrected_mask = SoftMask.from_labels(np.empty(0))
        self._corrections: tuple[Correction, ...] = ()

    def trace_slice(self, grid: Grid, prior: SoftMask | None, slice_index: int) -> list[dict[str, Any]]:
        """Return the closed contours on one slice, each with its `label` and its `points` in bitmap coordinates."""
        with self._lock:
            self._update_mask(grid, prior)
            labels = np.pad(extract_slice(self._corrected_mask.labels, grid, slice_index), 1)
        return [
            {"label": label, "points": (contour_yx[:, ::-1] - 0.5).tolist()}
            for label in np.unique(labels)[1:].tolist()
            for contour_yx in find_contours(labels == label)
        ]

    def _update_mask(self, grid: Grid, prior: SoftMask | None) -> None:
        fill_key = grid.concatenate_values().tobytes(), prior is None
        is_extension = grid.corrections[: len(self._corrections)] == self._corrections
        if fill_key != self._fill_key:
            uncorrected_grid = replace(grid, corrections=())
            self._filled_mask = fill_grid(uncorrected_grid, self._sequences, prior, self._logit_cache)
        if fill_key != self._fill_key or not is_extension:
            self._corrected_mask = self._filled_mask.copy()
            self._corrections = ()
        apply_corrections(self._corrected_mask, grid, self._sequences, first_index=len(self._corrections))
        self._fill_key = fill_key
        self._corrections = grid.corrections
