"""Splitting an image into overlapping blocks, and detecting and measuring the nuclei of each in parallel."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

import numpy as np

from dotseg.core.nuclei.instances import Instance, compute_centroids, compute_padded_box, stack_boxes_xyxy
from dotseg.core.nuclei.table import Table
from dotseg.core.progress import iterate_with_progress
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.inference.devices import get_device_type, get_thread_count
from dotseg.inference.nuclei.calibrated_detector import CalibratedDetector
from dotseg.inference.nuclei.measurements import NucleusMeasurer
from dotseg.inference.nuclei.tissue_analyser import TissueAnalyser
from dotseg.inference.workers import map_in_processes, map_in_threads
from dotseg.postprocess.nuclei.formats.outline_files import encode_geometries
from dotseg.postprocess.nuclei.illumination import Field
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.pipeline import select_nuclei
from dotseg.postprocess.nuclei.quality import Quality
from dotseg.postprocess.nuclei.stitching import Block
from dotseg.postprocess.nuclei.tiling import Window, get_relative_window, is_centred_in, iterate_tiles

GEOMETRY_COLUMN = "geometry"  # of a block's table, with the result of `encode_geometries`
# Threads share one interpreter lock, which limits them to a few cores. Processes take a second or more to start.
_MIN_PROCESS_CORE_COUNT = 4
_MIN_PROCESS_BLOCK_COUNT = 9


@dataclass(frozen=True)
class BlockSource:
    """Produces the measured nuclei of an image, block by block.

    Attributes:
        zoom: The factor that resamples the image to the model's pixel size.
        regions: If given, blocks and detections outside these regions are skipped.
        keep_artefacts: Whether to keep the detections on pen, folds, blood and blur.
    """

    model: CalibratedDetector
    reader: ImageReader
    zoom: float
    regions: NamedRegions | None
    measurer: NucleusMeasurer
    analyser: TissueAnalyser
    keep_artefacts: bool

    def iterate_blocks(self, block_px: int, margin_px: int, quality_labels: np.ndarray) -> Generator[Block, None, None]:
        """Yield the blocks in row-major order. `block_px` and `margin_px` are in the image's pixels.

        Args:
            quality_labels: Of the overview's size. It receives the `Quality` of each block's core.
        """
        tiles = list(iterate_tiles(self.reader.shape_hw, block_px, margin_px))
        tracked_tiles = iterate_with_progress(tiles, f"Predicting {len(tiles)} blocks") if len(tiles) > 1 else tiles
        map_tiles = map_in_processes if self._should_use_processes(tiles, margin_px) else map_in_threads
        with closing(map_tiles(partial(self._process_tile, margin_px), tracked_tiles, len(tiles))) as results:
            for block, pixel_window, labels in results:
                quality_labels[pixel_window] = labels
                yield block

    def remeasure_nuclei(self, nuclei: list[Instance], all_nuclei: Sequence[Instance]) -> Table:
        """Measure a few adjacent `nuclei`, reading only the pixels around them. Rings exclude `all_nuclei`."""
        boxes_xyxy = stack_boxes_xyxy(nuclei).astype(int)
        padding_px = int(self.measurer.ring_width_px)
        left, top, right, bottom = compute_padded_box(boxes_xyxy, padding_px, self.reader.shape_hw)
        window = np.s_[top:bottom, left:right]
        return self._measure_nuclei(window, self.reader.read_raw_values(window), all_nuclei, nuclei)

    def _should_use_processes(self, tiles: Sequence[tuple[Window, Window]], margin_px: int) -> bool:
        """Each process opens the slide and loads the model again, which a GPU in exclusive mode would refuse."""
        raster = self.reader.raster
        if not (raster.is_slide and raster.reopen) or get_thread_count() < _MIN_PROCESS_CORE_COUNT:
            return False
        block_count = sum(self._get_read_window(*tile, margin_px) is not None for tile in tiles)
        return block_count >= _MIN_PROCESS_BLOCK_COUNT and get_device_type(self.model.hardware) == "cpu"

    @cached_property
    def _empty_table(self) -> Table:
        return self.measurer.create_empty_table() | self._build_output_columns([])

    def _get_read_window(self, window: Window, core: Window, margin_px: int) -> Window | None:
        return self.regions.get_read_window(window, core, margin_px) if self.regions else window

    def _process_tile(self, margin_px: int, tile: tuple[Window, Window]) -> tuple[Block, Window, np.ndarray]:
        """Return the block, and a window of the overview within its core with the `Quality` of those pixels."""
        window, core = tile
        read_window = self._get_read_window(window, core, margin_px)
        if read_window is None or self.reader.is_blank(read_window):
            return Block(window, core, [], [], [], self._empty_table), np.s_[0:0, 0:0], np.zeros((0, 0), np.uint8)
        values = self.reader.read_raw_values(read_window)
        labels = self._classify_quality(read_window, values)
        detections = self._detect_in_usable_tissue(read_window, values, labels >= Quality.INK)
        core_detections = [nucleus for nucleus in detections if is_centred_in(nucleus, core)]
        if self.regions:
            is_in_region = self.regions.contains_points(compute_centroids(core_detections))
            core_detections = list(compress(core_detections, is_in_region))
        candidates = [nucleus for nucleus in core_detections if is_centred_in(nucleus, core, tolerance_px=0)]
        nuclei, rejected = select_nuclei(core_detections, window, self.model.min_score)
        all_nuclei = [nucleus for nucleus in detections if nucleus.score >= self.model.min_score]
        table = self._measure_nuclei(read_window, values, all_nuclei, nuclei)
        return Block(window, core, candidates, nuclei, rejected, table), *self._crop_to_core(labels, read_window, core)

    def _classify_quality(self, window: Window, values: np.ndarray) -> np.ndarray:
        """Return the `Quality` of the overview's pixels in `window`, whose stored `values` are given."""
        if not self.keep_artefacts:
            return self.analyser.classify_window(window, values)
        shape_hw = [max(span.stop - span.start, 1) for span in self.reader.overview.get_pixel_window(window)]
        return np.full(shape_hw, Quality.GOOD, np.uint8)

    def _detect_in_usable_tissue(self, window: Window, values: np.ndarray, is_artefact: np.ndarray) -> list[Instance]:
        """Return the calibrated detections in the image's coordinates. `is_artefact` is a mask that spans `window`."""
        if is_artefact.all():
            return []
        detections = self.model.detector.detect(self.analyser.normalise_window(window, values), self.zoom)
        if is_artefact.any():
            is_excluded = Field(is_artefact, values.shape[:2]).sample_points(compute_centroids(detections))
            detections = list(compress(detections, ~is_excluded))
        rows, columns = window
        calibrated = self.model.calibration.calibrate_detections(detections)
        return [nucleus.translate_by(columns.start, rows.start) for nucleus in calibrated]

    def _crop_to_core(self, labels: np.ndarray, window: Window, core: Window) -> tuple[Window, np.ndarray]:
        """Return the overview's pixels in both `window` and `core`, and that part of the window's `labels`."""
        pixel_window = self.reader.overview.get_pixel_window(window)
        rows, columns = (
            slice(max(span.start, core_span.start), min(span.stop, core_span.stop))
            for span, core_span in zip(pixel_window, self.reader.overview.get_pixel_window(core), strict=True)
        )
        return (rows, columns), labels[get_relative_window((rows, columns), pixel_window)]

    def _measure_nuclei(
        self, window: Window, values: np.ndarray, all_nuclei: Sequence[Instance], nuclei: list[Instance]
    ) -> Table:
        return self.measurer.measure_nuclei(window, values, all_nuclei, nuclei) | self._build_output_columns(nuclei)

    def _build_output_columns(self, nuclei: list[Instance]) -> Table:
        geometries = np.array(encode_geometries(nuclei), object)
        return self.model.build_probability_columns(nuclei) | {GEOMETRY_COLUMN: geometries}
