"""Which parts of an image are usable tissue. Prediction and the labelling page share this."""

from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from dotseg.datamodules.nuclei.images.levels import to_opencv_dtype
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.postprocess.nuclei.illumination import Field, compute_glass_correction, estimate_dim_correction
from dotseg.postprocess.nuclei.quality import (
    QUALITY_CELL_PX,
    QUALITY_RADIUS_PX,
    QUALITY_UM_PER_PX,
    QUALITY_WHITE,
    Quality,
    label_cells,
    predict_cell_probabilities,
)
from dotseg.postprocess.nuclei.tiling import Window
from dotseg.postprocess.nuclei.tissue import Overview
from dotseg.postprocess.nuclei.tissue_map import ANALYSED, TissueMap

_MAX_RELATIVE_RADIUS = 1.5  # of the nuclei in the classifier's input, to `QUALITY_RADIUS_PX`


class TissueAnalyser:
    """Corrects the illumination of an image's windows, and classifies their quality. It is thread-safe.

    Args:
        radius_px: The expected radius of a nucleus, in the image's pixels.
        neutralise_tint: Whether to remove the lamp's colour, which suits a model that was not trained under it.
    """

    def __init__(
        self, reader: ImageReader, radius_px: float, um_per_px: float | None, neutralise_tint: bool = False
    ) -> None:
        self.reader = reader
        self.radius_px = radius_px
        zoom = QUALITY_RADIUS_PX / radius_px
        if um_per_px:  # one that is stated too coarse would make sharp tissue look blurred
            zoom = min(um_per_px / QUALITY_UM_PER_PX, _MAX_RELATIVE_RADIUS * zoom)
        self._zoom = min(zoom, 1)
        self._correction = _estimate_correction(reader.overview, radius_px, neutralise_tint)
        self._levels = reader.levels
        if self._correction:
            self._levels = reader.fit_levels(
                lambda window: self._correct_values(window, reader.read_raw_values(window))
            )

    def normalise_window(self, window: Window, values: np.ndarray) -> np.ndarray:
        """Map the (h, w, 1 or 3) stored values of `window`, at any resolution, to the detector's uint8 RGB input."""
        return self._levels.normalise_pixels(self._correct_values(window, values))

    def classify_window(self, window: Window, values: np.ndarray) -> np.ndarray:
        """Return the uint8 `Quality` of each overview pixel in `window`, from its (h, w, 1 or 3) stored values."""
        overview = self.reader.overview
        cell_counts_xy = np.rint(np.multiply(values.shape[1::-1], self._zoom / QUALITY_CELL_PX)).clip(1).astype(int)
        size_xy = (cell_counts_xy * QUALITY_CELL_PX).tolist()
        resized = np.atleast_3d(cv2.resize(to_opencv_dtype(values), size_xy, interpolation=cv2.INTER_AREA))
        if overview.is_dark:
            image = cv2.cvtColor(self.normalise_window(window, resized).max(2), cv2.COLOR_GRAY2RGB)
        else:
            glass = overview.get_glass(overview.light_level).sample_window(window, resized.shape)
            flat_fielded = np.atleast_3d(cv2.divide(resized, glass, scale=QUALITY_WHITE, dtype=cv2.CV_8U))
            image = np.repeat(flat_fielded, 3 // flat_fielded.shape[2], axis=2)
        cell_labels = label_cells(predict_cell_probabilities(image, overview.is_dark))
        rows, columns = overview.get_pixel_window(window)
        output_xy = max(columns.stop - columns.start, 1), max(rows.stop - rows.start, 1)
        return cv2.resize(cell_labels, output_xy, interpolation=cv2.INTER_NEAREST_EXACT)

    def compute_usable_fraction(self, window: Window) -> float:
        """Return the fraction of the stained pixels in `window` that a prediction would not exclude."""
        quality_labels = self.classify_window(window, self.reader.read_raw_values(window))
        is_stained = self._corrected_overview.stained_mask[self.reader.overview.get_pixel_window(window)]
        return float(np.sum(is_stained & (quality_labels < Quality.INK)) / max(int(is_stained.sum()), 1))

    def build_tissue_map(self, quality_labels: np.ndarray, region_mask: np.ndarray | None = None) -> TissueMap:
        """Combine the `Quality` of each pixel of the overview with the tissue, or with the mask of the regions."""
        overview = self._corrected_overview
        is_artefact = quality_labels >= Quality.INK
        if region_mask is not None:
            analysed_mask, excluded_mask = region_mask & ~is_artefact, region_mask & is_artefact
        else:
            analysed_mask = overview.compute_tissue_mask(self.radius_px, is_artefact)
            excluded_mask = is_artefact & overview.compute_tissue_mask(self.radius_px) if is_artefact.any() else False
        return TissueMap(np.where(excluded_mask, quality_labels, analysed_mask * np.uint8(ANALYSED)))

    def _correct_values(self, window: Window, values: np.ndarray) -> np.ndarray:
        if self._correction is None:
            return values
        gain, offset = np.dsplit(self._correction.sample_window(window, values.shape), 2)
        corrected = gain * values + offset
        return corrected.round().clip(0, 255).astype(np.uint8) if values.dtype == np.uint8 else corrected

    @cached_property
    def _corrected_overview(self) -> Overview:
        """Brightfield needs no correction here, since its tissue is found relative to the glass."""
        overview = self.reader.overview
        if not (self._correction and overview.is_dark):
            return overview
        return replace(overview, image=self.normalise_window(self.reader.full_window, overview.values))


def _estimate_correction(overview: Overview, radius_px: float, neutralise_tint: bool) -> Field | None:
    """Return the gains and then the offsets of the channels, or None if the illumination is even."""
    if not overview.is_dark:
        return compute_glass_correction(overview.get_glass(overview.light_level), neutralise_tint)
    if overview.values.shape[2] > 1:
        return None
    grey = overview.values[..., 0].astype(np.float32)
    return estimate_dim_correction(grey, radius_px * overview.scale_factor, overview.shape_hw)
