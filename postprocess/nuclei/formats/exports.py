"""Writers of label images, per-nucleus tables and entropy maps."""

import csv
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import ArrayLike

from dotseg.core.errors import wrap_read_errors
from dotseg.core.files import escape_csv_formula, open_text_atomically, write_atomically
from dotseg.core.nuclei.instances import Instance, rasterise_instances
from dotseg.core.nuclei.table import Table
from dotseg.postprocess.nuclei.formats.bands import BandStore

_TILE_PX = 512
_TILE_SHAPE = (_TILE_PX, _TILE_PX)


def write_label_tiff(
    path: Path, bands: BandStore, shape_hw: Sequence[int], tiled: bool, pixel_values: ArrayLike | None = None
) -> None:
    """Write a label image, with 16 bits if its values fit, since more programs open those.

    Args:
        tiled: Whether to write a tiled BigTIFF, which is never held in memory whole.
        pixel_values: One value per nucleus of `bands`. The default counts from 1.
    """
    values = np.arange(1, len(bands) + 1) if pixel_values is None else np.asarray(pixel_values, np.int64)
    dtype = np.uint16 if values.max(initial=0) < 2**16 else np.uint32
    with write_atomically(path) as temporary_path:
        if tiled:
            tiles = _iterate_label_tiles(bands, shape_hw, iter(values.tolist()), dtype)
            options = {"shape": tuple(shape_hw), "tile": _TILE_SHAPE, "bigtiff": True}
            tifffile.imwrite(temporary_path, tiles, dtype=dtype, compression="zlib", **options)  # type: ignore[arg-type]
        else:
            labels = rasterise_instances(zip(values.tolist(), bands, strict=True), 0, 0, shape_hw, dtype)
            tifffile.imwrite(temporary_path, labels, compression="zlib")


def _iterate_label_tiles(
    bands: BandStore, shape_hw: Sequence[int], pixel_values: Iterator[int], dtype: type
) -> Iterator[bytes]:
    """Yield the compressed tiles in row-major order. A band is loaded when its first tile row is reached."""
    pending_nuclei: dict[tuple[int, ...], list[tuple[int, Instance]]] = defaultdict(list)  # by tile row and column
    unread_bands = deque(enumerate(bands.top_rows))
    empty_tile = _compress_tile(np.zeros(_TILE_SHAPE, dtype), level=6)  # most tiles of a slide
    for row in range(math.ceil(shape_hw[0] / _TILE_PX)):
        while unread_bands and unread_bands[0][1] < (row + 1) * _TILE_PX:
            band_index, _ = unread_bands.popleft()
            for nucleus in bands.load_nuclei(band_index):
                value = next(pixel_values)
                x1, y1, x2, y2 = nucleus.box_xyxy
                for tile_index in product(_get_tile_range(y1, y2), _get_tile_range(x1, x2)):
                    pending_nuclei[tile_index].append((value, nucleus))
        for column in range(math.ceil(shape_hw[1] / _TILE_PX)):
            if nuclei := pending_nuclei.pop((row, column), None):
                tile = rasterise_instances(nuclei, column * _TILE_PX, row * _TILE_PX, _TILE_SHAPE, dtype)
                yield _compress_tile(tile, level=1)
            else:
                yield empty_tile


def _get_tile_range(start_px: int, stop_px: int) -> range:
    return range(start_px // _TILE_PX, (stop_px - 1) // _TILE_PX + 1)


def _compress_tile(tile: np.ndarray, level: int) -> bytes:
    return bytes(imagecodecs.deflate_encode(tile.tobytes(), level))


def write_entropy_map(path: Path, entropy: np.ndarray) -> None:
    """Write an (H, W) entropy map as a float16 TIFF."""
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(temporary_path, entropy.astype(np.float16))


def read_entropy_map(path: Path) -> np.ndarray:
    """Read an entropy map as (H, W) float32."""
    with wrap_read_errors(path, "an entropy map"):
        return tifffile.imread(path).astype(np.float32)


def write_table(path: Path, tables: Iterable[Table]) -> None:
    """Write one or more tables with the same columns as one CSV file. NaN becomes an empty cell."""
    tables = iter(tables)
    first_table = next(tables)
    with open_text_atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_formula, first_table))
        for table in chain([first_table], tables):
            writer.writerows(zip(*map(_format_csv_cells, table.values()), strict=True))


def _format_csv_cells(values: np.ndarray) -> list[object]:
    if values.dtype == object:
        return list(map(escape_csv_formula, values))
    if np.isnan(values).any():
        return ["" if math.isnan(value) else value for value in values.tolist()]
    return list(values.tolist())
