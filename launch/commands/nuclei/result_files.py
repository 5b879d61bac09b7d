"""The files that `nuclei predict` and `nuclei measure` write for one image."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from dotseg.core.files import write_atomically, write_json
from dotseg.core.fingerprints import compute_fingerprint
from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.nuclei.images.raster import MAX_PIXELS, SMALL_PIXELS
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.inference.nuclei.predictor import MeasuredBand
from dotseg.launch.commands.nuclei.stored_results import REGIONS_ATTACHMENT, TABLE_PATTERN, TISSUE_ATTACHMENT
from dotseg.launch.runs.results import DENSITY_PATTERN, OVERLAY_PATTERN, get_attachment_file
from dotseg.postprocess.figures import save_image
from dotseg.postprocess.nuclei.close_ups import render_close_up, select_close_up_boxes
from dotseg.postprocess.nuclei.density import DensityMaps
from dotseg.postprocess.nuclei.figures import (
    draw_analysed_boundary,
    draw_excluded_hatching,
    render_centroid_overlay,
    render_overlay,
)
from dotseg.postprocess.nuclei.formats.bands import BandStore
from dotseg.postprocess.nuclei.formats.coco import CocoImage, write_coco
from dotseg.postprocess.nuclei.formats.exports import write_label_tiff, write_table
from dotseg.postprocess.nuclei.formats.outline_files import write_geojson, write_rois
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.tissue_map import TissueMap

LABELS_PATTERN = "{}.tif"
OUTLINES_PATTERN = "{}.geojson"
CLASSES_PATTERN = "classes/{}.tif"
ROIS_PATTERN = "rois/{}.zip"
UNCERTAIN_REGIONS_PATTERN = "places/{}.geojson"
CORRECTION_PATTERNS = (OUTLINES_PATTERN, LABELS_PATTERN, TABLE_PATTERN)
FILE_PATTERNS = (
    *CORRECTION_PATTERNS,
    OVERLAY_PATTERN,
    CLASSES_PATTERN,
    ROIS_PATTERN,
    DENSITY_PATTERN,
    UNCERTAIN_REGIONS_PATTERN,
)
_MAX_JPEG_SIDE_PX = 65_000
_MAX_SIDE_WITHOUT_CLOSE_UPS_PX = 768  # a report shows such an image nearly at full resolution


@dataclass(frozen=True)
class ImageContext:
    """The image that nuclei belong to, and where they were counted.

    Attributes:
        radius_px: The radius of a typical nucleus.
        regions: None if all tissue was counted.
    """

    reader: ImageReader
    classes: Sequence[str]
    um_per_px: float | None
    radius_px: float
    regions: NamedRegions | None


@dataclass
class ResultWriter:
    """Writes the files of one image from its bands, which it buffers in `temporary_file`.

    Attributes:
        label: The image's file name in coco.json.
        class_counts: The nuclei per class, each counted once however many regions contain it.
    """

    directory: Path
    name: str
    label: str
    context: ImageContext
    temporary_file: IO[bytes]
    with_rois: bool
    class_counts: Counter[str] = field(default_factory=Counter)

    def write_nuclei(self, measured_bands: Iterable[MeasuredBand]) -> None:
        """Write the outlines while the network computes the next bands, and then the labels and tables."""
        shape_hw = self.context.reader.shape_hw
        is_in_coco = math.prod(shape_hw) <= MAX_PIXELS
        candidates: list[Instance] = []

        def store_bands() -> Iterator[tuple[list[bytes], Table]]:
            for band in measured_bands:
                self._bands.append_band(band.top, band.nuclei, band.table)
                if is_in_coco:
                    candidates.extend(band.candidates)
                is_counted = band.table["region"] != "" if self.context.regions else slice(None)
                self.class_counts.update(band.table["class"][is_counted].tolist())
                yield band.geometries, band.table

        write_geojson(self._get_path(OUTLINES_PATTERN), store_bands(), self.context.classes)
        self._write_labels_and_table()
        if is_in_coco:
            file_name = self.label if self.label != self.name else f"{self.name}."  # readers strip a suffix
            image = CocoImage(file_name, shape_hw, candidates)
            write_coco(self.directory / get_attachment_file(self.name), [image], self.context.classes)

    def write_tissue_and_figures(
        self, tissue: TissueMap, close_up_centres_xy: Mapping[str, Sequence[float]]
    ) -> dict[str, Any]:
        """Write the remaining files after `write_nuclei`, and return the `details` of the image's record.

        Args:
            close_up_centres_xy: Positions to show besides the typical and the densest tissue, by caption.
        """
        context = self.context
        with write_atomically(self.directory / get_attachment_file(self.name, TISSUE_ATTACHMENT)) as path:
            Image.fromarray(tissue.labels).save(path, compress_level=1)
        if context.regions:
            shapes = {name: shape.wkb_hex for name, shape in context.regions.shapes.items()}
            write_json(self.directory / get_attachment_file(self.name, REGIONS_ATTACHMENT), shapes, indent=None)
        self._write_overlay(tissue)
        if self._is_large or context.reader.raster.is_slide:
            self._write_density_maps(tissue)
        has_close_ups = max(context.reader.shape_hw) > _MAX_SIDE_WITHOUT_CLOSE_UPS_PX
        return {
            "classes": list(context.classes),
            "class_counts": dict(self.class_counts),
            "class_fingerprint": fingerprint_classes(self._read_column("id").tolist(), self._read_column("class")),
            "shape_hw": list(context.reader.shape_hw),
            "um_per_px": context.um_per_px,
            "radius_px": context.radius_px,
            "excluded_fractions": tissue.compute_excluded_fractions(),
            "close_ups": self._write_close_ups(close_up_centres_xy) if has_close_ups else [],
        }

    def iterate_tables(self) -> Iterator[Table]:
        """Yield the table of each band that `write_nuclei` has received."""
        return self._bands.iterate_tables()

    @cached_property
    def _bands(self) -> BandStore:
        return BandStore(self.temporary_file)

    def _read_column(self, name: str) -> np.ndarray:
        return np.concatenate([table[name] for table in self._bands.iterate_tables()])

    def _get_path(self, pattern: str) -> Path:
        return self.directory / pattern.format(self.name)

    @property
    def _is_large(self) -> bool:
        return math.prod(self.context.reader.shape_hw) > SMALL_PIXELS

    def _write_labels_and_table(self) -> None:
        bands = self._bands
        classes = self.context.classes
        shape_hw = self.context.reader.shape_hw
        ids = self._read_column("id")
        write_label_tiff(self._get_path(LABELS_PATTERN), bands, shape_hw, self._is_large, ids)
        write_table(self._get_path(TABLE_PATTERN), bands.iterate_tables())
        if len(classes) > 1:
            class_ids = [classes.index(name) + 1 for table in bands.iterate_tables() for name in table["class"]]
            write_label_tiff(self._get_path(CLASSES_PATTERN), bands, shape_hw, self._is_large, class_ids)
        if self.with_rois:
            write_rois(self._get_path(ROIS_PATTERN), bands, classes, ids)

    def _write_overlay(self, tissue: TissueMap) -> None:
        context = self.context
        reader = context.reader
        tables = self._bands.iterate_tables()
        if self._is_large or max(reader.shape_hw) > _MAX_JPEG_SIDE_PX:
            overview = reader.overview
            overlay = render_centroid_overlay(overview.image, tables, overview.scale_factor, context.classes)
        else:
            dab_positive = self._read_column("dab_positive") if "dab_positive" in next(tables) else None
            overlay = render_overlay(reader.read(), list(self._bands), None, context.classes, dab_positive)
        draw_excluded_hatching(overlay, tissue)
        if context.regions or context.um_per_px:
            draw_analysed_boundary(overlay, tissue)
        save_image(self._get_path(OVERLAY_PATTERN), overlay)

    def _write_density_maps(self, tissue: TissueMap) -> None:
        context = self.context
        density_maps = DensityMaps(context.reader.shape_hw, context.classes)
        for table in self._bands.iterate_tables():
            density_maps.add_table(table)
        path = self._get_path(DENSITY_PATTERN)
        density_maps.save_plot(path, tissue.analysed_mask, context.radius_px, context.um_per_px)

    def _write_close_ups(self, centres_xy: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
        reader = self.context.reader
        centroids_xy = np.column_stack([self._read_column("x"), self._read_column("y")])
        close_ups: list[dict[str, Any]] = []
        for caption, box_xyxy in select_close_up_boxes(centroids_xy, reader.shape_hw, centres_xy).items():
            left, top, right, bottom = box_xyxy
            pixels = reader.read(np.s_[top:bottom, left:right])
            file = get_attachment_file(self.name, f"-close-up-{len(close_ups)}.jpg")
            save_image(self.directory / file, render_close_up(pixels, box_xyxy, self._bands, self.context.classes))
            close_ups.append({"caption": caption, "box_xyxy": box_xyxy, "file": file})
        return close_ups


def fingerprint_classes(ids: Iterable[int], classes: Iterable[str]) -> str:
    """Hash the class of each nucleus id, in any order of the nuclei."""
    return compute_fingerprint(";".join(f"{id_}:{name}" for id_, name in sorted(zip(ids, classes, strict=True))))
