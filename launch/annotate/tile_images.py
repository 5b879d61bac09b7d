"""The images that are being labelled: their tiles, and the models' predictions for a tile."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, pairwise, product
from pathlib import Path

import cv2
import numpy as np

from dotseg.core.errors import DotsegError
from dotseg.core.hardware import Hardware
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.outlines import RADIUS_PX
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.inference.nuclei.labellers import ClickTracer
from dotseg.inference.nuclei.model import NucleiModel
from dotseg.inference.nuclei.probes import PROBE_PX, estimate_scale
from dotseg.inference.nuclei.tissue_analyser import TissueAnalyser
from dotseg.launch.annotate.boxes import Box, is_inside_box
from dotseg.launch.config.nuclei import NucleiConfig
from dotseg.launch.runs.loading import load_nuclei_model, load_starter_tracer
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.postprocess.nuclei.calibration import compute_expected_errors, compute_uncertainty

log = logging.getLogger("dotseg")
_TILE_PX = 256  # at the working scale
_CONTEXT_PX = 56  # at the working scale
_OVERVIEW_PX = 600
_MIN_RELATIVE_TISSUE_FRACTION = 0.3  # of the fraction in the image's fullest tile
_CPU_HARDWARE = Hardware(accelerator="cpu")  # a GPU is left to training


@dataclass
class TiledImage:
    """An image with a regular grid of tiles. `scale` brings its nuclei to the working size."""

    reader: ImageReader
    scale: float
    um_per_px: float | None

    @cached_property
    def _edges_xy(self) -> list[np.ndarray]:
        edges_xy = []
        for side_px in self.reader.shape_hw[::-1]:
            tile_count = max(round(side_px * self.scale / _TILE_PX), 1)
            edges_xy.append(np.linspace(0, side_px, tile_count + 1).astype(int))
        return edges_xy

    @cached_property
    def tissue_tiles(self) -> list[Box]:
        """The tiles that contain enough tissue to be worth labelling."""
        x_edges, y_edges = self._edges_xy
        stained_mask = self.reader.overview.stained_mask.astype(np.float32)
        fractions = cv2.resize(stained_mask, (len(x_edges) - 1, len(y_edges) - 1), interpolation=cv2.INTER_AREA)
        spans = product(pairwise(y_edges.tolist()), pairwise(x_edges.tolist()))
        boxes = [(left, top, right, bottom) for (top, bottom), (left, right) in spans]
        return list(compress(boxes, fractions.ravel() > _MIN_RELATIVE_TISSUE_FRACTION * fractions.max()))

    @cached_property
    def _analyser(self) -> TissueAnalyser:
        return TissueAnalyser(self.reader, RADIUS_PX / self.scale, self.um_per_px)

    def is_usable(self, box: Box) -> bool:
        """Return whether a prediction would count most of a tile, rather than exclude it as pen, a fold or blur."""
        left, top, right, bottom = box
        return self._analyser.compute_usable_fraction(np.s_[top:bottom, left:right]) > 0.5

    def find_tile(self, x: float, y: float) -> Box:
        """Return the tile that contains a point, or the nearest one."""
        x_edges, y_edges = self._edges_xy
        column = np.searchsorted(x_edges[1:-1], x, "right")
        row = np.searchsorted(y_edges[1:-1], y, "right")
        return int(x_edges[column]), int(y_edges[row]), int(x_edges[column + 1]), int(y_edges[row + 1])

    def get_view_box(self, box: Box) -> Box:
        """Return a tile's box with a margin of surrounding tissue."""
        margin_px = round(_CONTEXT_PX / self.scale)
        height, width = self.reader.shape_hw
        left, top, right, bottom = box
        return (
            max(left - margin_px, 0),
            max(top - margin_px, 0),
            min(right + margin_px, width),
            min(bottom + margin_px, height),
        )

    def read_view(self, box: Box) -> np.ndarray:
        """Return the (H, W, 3) uint8 pixels of a tile and its margin."""
        left, top, right, bottom = self.get_view_box(box)
        return self.reader.read(np.s_[top:bottom, left:right])

    def render_overview(self) -> np.ndarray:
        """Return an (H, W, 3) uint8 thumbnail."""
        is_large = max(self.reader.shape_hw) > 4 * _OVERVIEW_PX
        pixels = self.reader.overview.image if is_large else self.reader.read()
        factor = min(_OVERVIEW_PX / max(pixels.shape[:2]), 1)
        size_xy = np.ceil(np.multiply(pixels.shape[1::-1], factor)).astype(int)
        return cv2.resize(pixels, size_xy.tolist(), interpolation=cv2.INTER_AREA)


class TileImages:
    """Caches images, tile pixels and predictions. It is thread-safe.

    Args:
        paths: The image files, by name.
        model_path: The model that makes suggestions, or None for the starter.
        config: Supplies the channel and the pixel sizes.
    """

    def __init__(self, paths: Mapping[str, Path], model_path: Path | None, config: NucleiConfig) -> None:
        self.errors: dict[str, str] = {}  # why an image cannot be read, by name
        self._paths = paths
        self._config = config
        self._starter = load_nuclei_model(STARTER_PATH, _CPU_HARDWARE)
        self._scales: dict[str, float] = {}
        self.model = load_nuclei_model(model_path, _CPU_HARDWARE) if model_path else self._starter
        self.open_image = lru_cache(maxsize=8)(self._open_image)
        self.read_view = lru_cache(maxsize=32)(self._read_view)
        self._get_candidates = lru_cache(maxsize=32)(self._detect_candidates)

    @cached_property
    def tracer(self) -> ClickTracer:
        """Loaded on first use, since importing torch takes longer than showing the first tile."""
        return load_starter_tracer(_CPU_HARDWARE)

    def is_readable(self, name: str) -> bool:
        """Return whether an image opens, and record the reason if it does not."""
        if name not in self.errors:
            try:
                self.open_image(name)
            except DotsegError as error:
                log.error("%s", error)
                self.errors[name] = str(error)
        return name not in self.errors

    def load_model(self, model_path: Path) -> None:
        """Make further suggestions with another model."""
        self.model = load_nuclei_model(model_path, _CPU_HARDWARE)

    def suggest_nuclei(self, name: str, box: Box) -> list[Instance]:
        """Return the detections that are centred in a tile, in image coordinates."""
        model = self.model
        return [nucleus for nucleus in self._get_candidates(name, box, model) if nucleus.score >= model.min_score]

    def compute_uncertainty(self, name: str, box: Box) -> float:
        """Return the model's expected errors in a tile, relative to its expected number of nuclei."""
        model = self.model
        probabilities = np.array([nucleus.score for nucleus in self._get_candidates(name, box, model)])
        expected_errors = compute_expected_errors(probabilities, model.min_score).sum()
        return float(compute_uncertainty(expected_errors, probabilities.sum()))

    def trace_outlines(
        self, name: str, box: Box, clicks_xy: Sequence[Sequence[int]], other_clicks_xy: Sequence[Sequence[int]]
    ) -> np.ndarray:
        """Outline the nuclei at `clicks_xy`, given the tile's other clicks. Both are pixel indices in the image.

        Returns:
            (N, vertices, 2) image coordinates, where pixel i spans i to i + 1.
        """
        image = self.open_image(name)
        pixels = self.read_view(name, box)
        origin_xy = np.array(image.get_view_box(box)[:2])
        polygons_xy = self.tracer.trace_polygons_xy(
            ~pixels if image.reader.overview.is_dark else pixels,
            image.scale,
            np.reshape(clicks_xy, (-1, 2)) - origin_xy,
            np.reshape(other_clicks_xy, (-1, 2)) - origin_xy,
        )
        return np.asarray(polygons_xy + origin_xy)

    def _open_image(self, name: str) -> TiledImage:
        reader = self.model.open_image(self._paths[name], self._config.channel)
        um_per_px = self._config.um_per_px or reader.um_per_px or self._config.default_um_per_px
        if name not in self._scales:
            probe_count = 4 if reader.raster.is_slide else 1
            centres_xy = reader.overview.select_textured_positions(probe_count, PROBE_PX)
            scale = estimate_scale(reader, centres_xy, self._starter.detector, um_per_px)
            self._scales.setdefault(name, scale)  # the first thread wins, so that an image has one grid of tiles
        return TiledImage(reader, self._scales[name], um_per_px)

    def _read_view(self, name: str, box: Box) -> np.ndarray:
        return self.open_image(name).read_view(box)

    def _detect_candidates(self, name: str, box: Box, model: NucleiModel) -> list[Instance]:
        image = self.open_image(name)
        left, top, _, _ = image.get_view_box(box)
        zoom = image.scale if model.estimates_scale else model.compute_zoom(self._paths[name], image.um_per_px)
        candidates = model.detect_candidates(self.read_view(name, box), zoom)
        translated = [nucleus.translate_by(left, top) for nucleus in candidates]
        return [nucleus for nucleus in translated if is_inside_box(box, *get_centroid_pixel(nucleus))]


def get_centroid_pixel(nucleus: Instance) -> tuple[int, int]:
    """Return the x and y indices of the pixel nearest to a nucleus's centroid."""
    x, y = nucleus.centroid_xy
    return round(x), round(y)
