"""Read access to a directory of nuclei results: each image's nuclei, analysed tissue, regions and pixels."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely
from PIL import Image

from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import unescape_csv_formula
from dotseg.core.fingerprints import compute_file_digest, fingerprint_files
from dotseg.core.nuclei.table import Table
from dotseg.datamodules.nuclei.clicks.annotations import ImageAnnotations
from dotseg.datamodules.nuclei.images.files import list_source_files, open_image_reader
from dotseg.datamodules.nuclei.images.reader import ImageReader
from dotseg.datamodules.nuclei.region_files import find_region_sources
from dotseg.launch.commands.cohorts import resolve_path_reference
from dotseg.launch.runs.results import SUMMARY_FILE, ResultRecord, Row, get_attachment_file
from dotseg.postprocess.nuclei.named_regions import NamedRegions
from dotseg.postprocess.nuclei.tissue_map import TissueMap

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_PATTERN = "{}.csv"
TISSUE_ATTACHMENT, REGIONS_ATTACHMENT, TABLE_ATTACHMENT = "-tissue.png", "-regions.json", "-nuclei.csv"
TEXT_COLUMNS = ("class", "region")
_INTEGER_COLUMNS = ("id", "box_x", "box_y", "box_width", "box_height", "area_px", "dab_positive")


@dataclass(frozen=True)
class StoredResult:
    """The result of one image in `directory`.

    `record.details` has its `classes` and, unless release 0.2 or earlier wrote it, its `shape_hw`, `um_per_px` and
    `radius_px`.
    """

    directory: Path
    record: ResultRecord

    @property
    def summary_rows(self) -> list[Row]:
        """Its rows of summary.csv, one per region and class."""
        return self.record.rows[SUMMARY_FILE]

    @cached_property
    def region_names(self) -> list[str]:
        """The regions of its summary rows. Without drawn regions, that is `WHOLE_TISSUE`."""
        return list(dict.fromkeys(row["region"] for row in self.summary_rows))

    @property
    def um_per_px(self) -> float | None:
        """The pixel size of its measurements, if there is one and it was recorded."""
        return self.record.details.get("um_per_px")

    @cached_property
    def table_path(self) -> Path:
        """The per-nucleus table as dotseg wrote it. Where the user has saved over it, this is a hidden copy."""
        copy_path = self.directory / get_attachment_file(self.record.name, TABLE_ATTACHMENT)
        return copy_path if copy_path.exists() else self.directory / TABLE_PATTERN.format(self.record.name)

    def read_column_names(self) -> list[str]:
        """Read the header of the per-nucleus table."""
        return self._column_names

    @cached_property
    def _column_names(self) -> list[str]:
        with wrap_read_errors(self.table_path, "a table"), self.table_path.open(encoding="utf-8-sig") as file:
            return next(csv.reader(file))

    def read_arrow_table(self, columns: Sequence[str]) -> "pa.Table":
        """Read `columns` of the per-nucleus table."""
        import pyarrow.csv  # slow to import

        schema = build_arrow_schema(columns)
        options = pyarrow.csv.ConvertOptions(column_types=schema, include_columns=columns)
        with wrap_read_errors(self.table_path, "a table of nuclei"):
            table = pyarrow.csv.read_csv(self.table_path, convert_options=options)
        for name in set(columns) & set(TEXT_COLUMNS):
            texts, codes = encode_texts(table[name])
            if (unescaped := list(map(unescape_csv_formula, texts))) != texts:
                table = table.set_column(list(columns).index(name), name, pyarrow.array(unescaped).take(codes))
        return table

    def read_nuclei(self, columns: Sequence[str] = ("x", "y", "class")) -> Table:
        """Read `columns` of the per-nucleus table. `x` and `y` are centroids in pixel indices."""
        table = self.read_arrow_table(columns)
        return {name: table[name].to_numpy() for name in columns}

    def read_tissue_map(self) -> TissueMap | None:
        """Read where nuclei were counted, and what was excluded. None if an older release did not store it."""
        path = self.directory / get_attachment_file(self.record.name, TISSUE_ATTACHMENT)
        if not path.exists():
            return None
        with wrap_read_errors(path, "a tissue map"), Image.open(path) as image:
            return TissueMap(np.asarray(image))

    def read_regions(self) -> NamedRegions | None:
        """Read the regions that were counted in. None if there were none, or if an older release did not store them."""
        path = self.directory / get_attachment_file(self.record.name, REGIONS_ATTACHMENT)
        if not path.exists():
            return None
        with wrap_read_errors(path, "regions"):
            return NamedRegions({name: shapely.from_wkb(wkb) for name, wkb in json.loads(path.read_bytes()).items()})

    def locate_image(self) -> Path:
        """Return the path of the image, after checking that it has not changed since the prediction."""
        if not self.record.source:
            raise DotsegError(
                f"{self.directory}: the result of {self.record.label} is from an older release, which did not record "
                "its image; repeat the `dotseg nuclei predict` command that wrote it"
            )
        path = resolve_path_reference(self.record.source, self.directory)
        if fingerprint_files(list_source_files(path)) != self.record.input_fingerprint:
            raise DotsegError(f"{path}: has changed since it was predicted; repeat `dotseg nuclei predict`")
        return path

    def read_region_annotations(self, image_path: Path) -> ImageAnnotations | None:
        """Read the user's file of regions, after checking that it has not changed since the prediction."""
        if not self.record.options["--regions"]:
            return None
        path = resolve_path_reference(self.record.details["regions"], self.directory)
        if compute_file_digest(path) != self.record.input_options["--regions"]:
            raise DotsegError(f"{path}: has changed since {self.record.label} was predicted; restore it")
        return find_region_sources(path, {self.record.name: image_path})[self.record.name].read()

    def open_reader(self, image_path: Path | None = None) -> ImageReader:
        """Open the image with the channel and the intensity normalisation of the prediction.

        Args:
            image_path: Defaults to `locate_image()`, which reads the whole file to compare its digest.
        """
        image_path = image_path or self.locate_image()
        annotations = self.read_region_annotations(image_path)
        focus_areas = annotations.areas if annotations else ()
        options = self.record.details["reader_options"]
        return open_image_reader(image_path, self.record.options["--channel"], focus_areas=focus_areas, **options)


def build_arrow_schema(columns: Sequence[str]) -> "pa.Schema":
    """Return the types of columns of the per-nucleus table."""
    import pyarrow as pa

    types = dict.fromkeys(_INTEGER_COLUMNS, pa.int64()) | dict.fromkeys(TEXT_COLUMNS, pa.string())
    return pa.schema({name: types.get(name, pa.float64()) for name in columns})


def encode_texts(column: "pa.ChunkedArray") -> tuple[list[str], np.ndarray]:
    """Return the distinct texts of a column, and each row's index into them."""
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
