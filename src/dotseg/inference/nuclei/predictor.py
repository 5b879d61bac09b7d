"""Prediction on one image of any size: its nuclei are streamed band by band, and then summarised."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.nuclei.instances import Instance, stack_boxes_xyxy
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.core.nuclei.table import Table, select_rows
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.datamodules.nuclei.study_regions import build_named_regions
from dotseg.inference.nuclei.blocks import GEOMETRY_COLUMN, BlockSource
from dotseg.inference.nuclei.calibrated_detector import CalibratedDetector
from dotseg.inference.nuclei.detectors import load_cached_detector
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.inference.nuclei.pixel_size_check import get_pixel_size_flag
from dotseg.inference.nuclei.probes import (
    PROBE_PX,
    compute_probe_windows,
    detect_confident_nuclei_xy,
    estimate_scale,
    is_inside_any_box,
)
from dotseg.inference.nuclei.tissue_analyser import TissueAnalyser
from dotseg.postprocess.nuclei.counts import NO_INTERVAL, WHOLE_TISSUE, NucleusCounter
from dotseg.postprocess.nuclei.flags import (
    get_exclusion_flag,
    get_focus_flag,
    get_resolution_flag,
    get_size_flag,
    get_uncertainty_flag,
)
from dotseg.postprocess.nuclei.illumination import Field
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.out_of_distribution import compute_stain_direction
from dotseg.postprocess.nuclei.quality import Quality
from dotseg.postprocess.nuclei.stitching import Block, stitch_blocks
from dotseg.postprocess.nuclei.tiling import Window, is_uniform
from dotseg.postprocess.nuclei.tissue_map import TissueMap
from dotseg.postprocess.nuclei.uncertainty import UncertaintyGrid

log = logging.getLogger("dotseg")

_MARGIN_PX = 96  # the context around a block, in working pixels
_LARGE_BLOCK_PX, _SMALL_BLOCK_PX = 4096, 2048
_UNCERTAINTY_CELL_RADII = 32  # the side of an uncertainty cell, which then contains about 50 nuclei
_SLIDE_PROBE_COUNT = 8
_MAX_OPTICAL_DENSITY = 3
_BOX_COLUMNS = ("box_x", "box_y", "box_width", "box_height")


@dataclass(frozen=True)
class PredictionOptions:
    """The user's options that affect a prediction.

    Attributes:
        um_per_px: Overrides the pixel size that an image states.
        channel: The name or 1-based number of the nuclear channel.
        dab_threshold: The mean DAB optical density from which a nucleus is positive.
        default_um_per_px: The pixel size of an image that states none.
        keep_artefacts: Whether to count in pen, folds, blood and blur too.
    """

    um_per_px: float | None = None
    channel: str | None = None
    dab_threshold: float | None = None
    default_um_per_px: float | None = None
    keep_artefacts: bool = False

    def __post_init__(self) -> None:
        if self.dab_threshold is not None and not 0 < self.dab_threshold < _MAX_OPTICAL_DENSITY:
            raise DotsegError(
                f"a DAB threshold of {self.dab_threshold} is no optical density; "
                f"it must lie between 0 and {_MAX_OPTICAL_DENSITY}, and 0.15 is typical"
            )

    def resolve_um_per_px(self, reader: ImageReader) -> float | None:
        """Return the pixel size to use: the override, else the one that the image states, else the default."""
        if self.um_per_px is not None:
            return self.um_per_px
        return reader.um_per_px or self.default_um_per_px


@dataclass(frozen=True)
class MeasuredBand:
    """The final nuclei of one block.

    Attributes:
        top: The first pixel row of the block. Blocks with the same `top` form a horizontal band.
        nuclei: Non-overlapping and above the threshold, in the image's coordinates.
        geometries: The nuclei's outlines, from `encode_geometries`.
        table: One row per nucleus. Its `id` column counts from 1 over the whole image.
        candidates: Every calibrated detection, including overlapping ones and those below the threshold.
    """

    top: int
    nuclei: list[Instance]
    geometries: list[bytes]
    table: Table
    candidates: list[Instance]


@dataclass(frozen=True)
class ImageSummary:
    """The results that depend on a whole image.

    Attributes:
        rows: The rows of summary.csv, one per region and class.
        flags: The reasons to review the result, joined by "; ". Empty if there is none.
        tissue: The analysed and the excluded area, at the resolution of the reader's overview.
    """

    nucleus_count: int
    rows: list[dict[str, Any]]
    flags: str
    uncertainty_grid: UncertaintyGrid
    tissue: TissueMap


@dataclass
class _RunningTotals:
    """What one call of `ImagePredictor.predict` accumulates over the bands."""

    counter: NucleusCounter
    uncertainty_grid: UncertaintyGrid
    quality_labels: np.ndarray  # the `Quality` of each pixel of the overview
    nucleus_count: int = 0
    areas_px: list[np.ndarray] = field(default_factory=list)
    probed_boxes_xywh: list[np.ndarray] = field(default_factory=list)  # of the nuclei inside the probe windows


class ImagePredictor:
    """Applies one model to one image. `predict` does not change its attributes.

    Attributes:
        um_per_px: The image's pixel size after applying the options, if known.
        zoom: The factor that resamples the image to the model's pixel size.
        radius_px: The expected radius of a nucleus, in the image's pixels.
        regions: The regions to count in. None selects the tissue.
    """

    def __init__(
        self,
        model: CalibratedDetector,
        reader: ImageReader,
        options: PredictionOptions,
        region_annotations: ImageAnnotations | None = None,
    ) -> None:
        self.model = model
        self.reader = reader
        self.options = options
        self.um_per_px = options.resolve_um_per_px(reader)
        self.zoom = model.compute_zoom(reader.raster.source, self.um_per_px)
        self.regions = build_named_regions(region_annotations, reader.shape_hw) if region_annotations else None
        self.measurer = NucleusMeasurer(reader, self.um_per_px, options.dab_threshold)
        if model.estimates_scale:
            self.zoom = estimate_scale(reader, self._select_probe_centres_xy(PROBE_PX), model.detector, self.um_per_px)
        self.radius_px = (model.radius_px or RADIUS_PX) / self.zoom
        is_starter = model.estimates_scale and not model.reference_statistics.colours
        self.analyser = TissueAnalyser(reader, self.radius_px, self.um_per_px, neutralise_tint=is_starter)

    def predict(
        self, consume_bands: Callable[[Iterator[MeasuredBand]], object], block_px: int | None = None
    ) -> ImageSummary:
        """Predict the whole image in bounded memory, and log its flags.

        Args:
            consume_bands: Receives an iterator over the bands, from top to bottom. Any band that it leaves is still
                included in the summary.
            block_px: The side of a block in the image's pixels. By default it is chosen from the zoom.
        """
        totals = self._create_totals()
        with closing(self._iterate_bands(totals, block_px)) as bands:
            consume_bands(bands)
            deque(bands, maxlen=0)
        return self._summarise(totals)

    def _create_totals(self) -> _RunningTotals:
        region_names = list(self.regions.shapes) if self.regions else [WHOLE_TISSUE]
        cell_px = round(_UNCERTAINTY_CELL_RADII * self.radius_px)
        return _RunningTotals(
            NucleusCounter(region_names, self.model.classes),
            UncertaintyGrid(self.reader.shape_hw, cell_px),
            np.zeros(self.reader.overview.image.shape[:2], np.uint8),
        )

    def _iterate_bands(self, totals: _RunningTotals, block_px: int | None) -> Generator[MeasuredBand, None, None]:
        scale = self.zoom * self.model.detector.scale
        if block_px is None:
            block_px = _LARGE_BLOCK_PX if scale <= 1 and not self.regions else _SMALL_BLOCK_PX
        source = BlockSource(
            self.model, self.reader, self.zoom, self.regions, self.measurer, self.analyser, self.options.keep_artefacts
        )
        with closing(source.iterate_blocks(block_px, round(_MARGIN_PX / scale), totals.quality_labels)) as blocks:
            for block in stitch_blocks(blocks, source.remeasure_nuclei):
                yield self._accumulate_block(block, totals)

    def _accumulate_block(self, block: Block, totals: _RunningTotals) -> MeasuredBand:
        """Assign the block's nuclei their regions and ids, and add them to `totals`."""
        nuclei = block.nuclei
        table = dict(block.table)
        membership = np.ones((1, len(nuclei)), bool)  # (regions, nuclei)
        if self.regions:
            membership = self.regions.compute_membership(np.column_stack([table["x"], table["y"]]))
            table["region"] = self.regions.join_region_names(membership)
            # Overlap removal may have moved a centroid out of every region.
            is_inside = np.asarray(membership.any(0))
            nuclei = list(compress(nuclei, is_inside))
            table = select_rows(table, is_inside)
            membership = membership[:, is_inside]
        ids = totals.nucleus_count + 1 + np.arange(len(nuclei))
        totals.nucleus_count += len(nuclei)
        totals.counter.add_table(table, membership)
        totals.areas_px.append(table["area_px"])
        totals.probed_boxes_xywh += [_select_boxes_in_window(table, window) for window in self._probe_windows]

        detections = block.nuclei + block.rejected
        centres_xy = stack_boxes_xyxy(detections).reshape(-1, 2, 2).mean(1)
        scores = np.array([nucleus.score for nucleus in detections])
        totals.uncertainty_grid.add_detections(centres_xy, scores, self.model.min_score)
        geometries = table.pop(GEOMETRY_COLUMN).tolist()
        return MeasuredBand(block.window[0].start, nuclei, geometries, {"id": ids} | table, block.candidates)

    def _summarise(self, totals: _RunningTotals) -> ImageSummary:
        tissue = self.analyser.build_tissue_map(totals.quality_labels, self._region_mask)
        all_flags = [*self._get_input_flags(), *self._compute_quality_flags(tissue, totals.quality_labels)]
        flags = "; ".join(filter(None, all_flags + self._compute_prediction_flags(totals, tissue)))
        if flags:
            log.warning("%s: %s", self.reader.raster.source, flags)
        areas = self._measure_areas(tissue)
        analysed_areas_mm2 = [columns["area_mm2"] for columns in areas.values()]
        rows = [
            row | areas[row["region"]] | {"flags": flags} | (NO_INTERVAL if flags else {})
            for row in totals.counter.iterate_summary_rows(analysed_areas_mm2, self.model.count_errors)
        ]
        return ImageSummary(totals.nucleus_count, rows, flags, totals.uncertainty_grid, tissue)

    def _measure_areas(self, tissue: TissueMap) -> dict[str, dict[str, float | None]]:
        """Return the area columns of each region, or of the tissue. Those in mm² are None without a pixel size."""
        if self.regions:
            areas_px = {name: shape.area for name, shape in self.regions.shapes.items()}
            fractions = self.regions.compute_covered_fractions(tissue.excluded_mask, self.reader.overview.scale_factor)
        else:
            tissue_fraction = np.count_nonzero(tissue.labels) / tissue.labels.size
            areas_px = {WHOLE_TISSUE: tissue_fraction * math.prod(self.reader.shape_hw)}
            fractions = [min(sum(tissue.compute_excluded_fractions().values()), 1)]
        pixel_mm2 = (self.um_per_px / 1000) ** 2 if self.um_per_px else None
        return {
            name: {
                "area_mm2": pixel_mm2 and float(pixel_mm2 * area_px * (1 - excluded_fraction)),
                "excluded_mm2": pixel_mm2 and float(pixel_mm2 * area_px * excluded_fraction),
                "excluded_percent": float(100 * excluded_fraction),
            }
            for (name, area_px), excluded_fraction in zip(areas_px.items(), fractions, strict=True)
        }

    @cached_property
    def _region_mask(self) -> np.ndarray | None:
        overview = self.reader.overview
        return self.regions.rasterise_union(overview.image.shape[:2], overview.scale_factor) if self.regions else None

    def _select_probe_centres_xy(self, side_px: float) -> np.ndarray:
        if self.reader.raster.is_slide:
            probe_count = _SLIDE_PROBE_COUNT
        else:
            probe_count = 2 if math.prod(self.reader.shape_hw) > 3 * side_px**2 else 1
        return self.reader.overview.select_textured_positions(probe_count, side_px, self._region_mask)

    @cached_property
    def _probe_windows(self) -> list[Window]:
        scale = RADIUS_PX / self.radius_px
        return compute_probe_windows(self.reader.shape_hw, self._select_probe_centres_xy(PROBE_PX / scale), scale)

    def _get_input_flags(self) -> list[str]:
        """Return the readers' flags, except those about a pixel size that the user has overridden."""
        overridden_flags = self.reader.pixel_size_flags if self.options.um_per_px else []
        image_flags = [flag for flag in self.reader.flags if flag not in overridden_flags]
        return image_flags + (self.regions.flags if self.regions else [])

    def _compute_quality_flags(self, tissue: TissueMap, quality_labels: np.ndarray) -> list[str]:
        analysed_mask = tissue.analysed_mask
        soft_count = int(np.count_nonzero(analysed_mask & (quality_labels == Quality.SOFT)))
        return [
            get_exclusion_flag(tissue.compute_excluded_fractions()),
            get_focus_flag(soft_count / max(int(np.count_nonzero(analysed_mask)), 1)),
            "" if self.reader.overview.is_dark else get_resolution_flag(self.um_per_px, self.model.um_per_px),
        ]

    def _compute_prediction_flags(self, totals: _RunningTotals, tissue: TissueMap) -> list[str]:
        """Run the uncertainty and out-of-distribution checks. A check that passes gives an empty string."""
        if not totals.nucleus_count and not self.reader.raster.is_slide and is_uniform(self.reader.read()):
            return []  # an empty image has no magnification or stain to check
        flags = [get_uncertainty_flag(*totals.uncertainty_grid.compute_image_uncertainty())]
        areas_px = np.concatenate(totals.areas_px)
        flags.append(get_pixel_size_flag(areas_px, self.um_per_px))
        if not self.model.estimates_scale:
            has_pixel_sizes = bool(self.um_per_px), bool(self.model.um_per_px)
            flags.append(get_size_flag(areas_px * self.zoom**2, self.model.radius_px, *has_pixel_sizes))
        if self._probe_windows:
            flags.append(self._compute_low_recall_flag(np.concatenate(totals.probed_boxes_xywh), tissue))
            stain_direction = compute_stain_direction([self.reader.read(window) for window in self._probe_windows])
            flags.append(self.model.reference_statistics.get_colour_flag(stain_direction))
        return flags

    def _compute_low_recall_flag(self, probed_boxes_xywh: np.ndarray, tissue: TissueMap) -> str:
        """Compare with the starter, since a model's uncertainty does not reveal the nuclei that it misses."""
        starter_directory = self.model.stored.starter_directory
        if starter_directory is None:
            return ""
        starter = load_cached_detector(starter_directory, self.model.hardware)
        scale = RADIUS_PX / self.radius_px
        confident_xy = detect_confident_nuclei_xy(self.reader.read, self._probe_windows, scale, starter)
        confident_xy = confident_xy[~Field(tissue.excluded_mask, self.reader.shape_hw).sample_points(confident_xy)]
        if self.regions:
            confident_xy = confident_xy[self.regions.contains_points(confident_xy)]
        detected_count = int(is_inside_any_box(confident_xy, probed_boxes_xywh).sum())
        return self.model.reference_statistics.get_low_recall_flag(len(confident_xy), detected_count)


def compute_counting_mask(reader: ImageReader, regions: NamedRegions | None, radius_px: float) -> np.ndarray:
    """Compute the boolean mask of the regions, or else of the tissue, at the resolution of the reader's overview.

    Args:
        radius_px: The expected radius of a nucleus, in the image's pixels.
    """
    if regions:
        return regions.rasterise_union(reader.overview.image.shape[:2], reader.overview.scale_factor)
    return reader.overview.compute_tissue_mask(radius_px)


def _select_boxes_in_window(table: Table, window: Window) -> np.ndarray:
    """Return the (N, 4) boxes, as x, y, width and height, of the nuclei whose centroids lie in `window`."""
    rows, columns = window
    is_inside = (rows.start <= table["y"]) & (table["y"] < rows.stop)
    is_inside &= (columns.start <= table["x"]) & (table["x"] < columns.stop)
    return np.column_stack([table[name][is_inside] for name in _BOX_COLUMNS])
