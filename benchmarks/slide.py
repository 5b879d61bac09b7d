"""Time and peak memory of `dotseg nuclei predict` on a generated slide, and on a region of it.

python -m benchmarks.slide MODEL SIDE_PX...
"""

import csv
import sys
import tempfile
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import shapely
import tifffile

from benchmarks.measure import DOTSEG, measure_command
from dotseg.core.files import write_json
from dotseg.datamodules.nuclei.synthetic import generate_tissue

TILE_PX = 512
TISSUE_FRACTION = 0.6
_REGION_XYXY_FRACTIONS = np.array([0.2, 0.45, 0.3, 0.55])


def write_slide(path: Path, side_px: int) -> None:
    """Write a square slide of JPEG tiles, with tissue in its left 60% and background in the rest."""
    rng = np.random.default_rng(0)
    tissue_tiles = [_encode_jpeg(generate_tissue((TILE_PX, TILE_PX), rng)[0]) for _ in range(16)]
    background_tile = _encode_jpeg(rng.normal(240, 1, (TILE_PX, TILE_PX, 3)).astype(np.uint8))
    tiles = (
        tissue_tiles[rng.integers(len(tissue_tiles))] if x < TISSUE_FRACTION * side_px else background_tile
        for _, x in product(range(0, side_px, TILE_PX), repeat=2)
    )
    shape = (side_px, side_px, 3)
    tifffile.imwrite(
        path, tiles, shape=shape, dtype=np.uint8, tile=(TILE_PX, TILE_PX), compression="jpeg", bigtiff=True
    )


def _encode_jpeg(tile: np.ndarray) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(tile, level=85))


def measure_slide(model: str, side_px: int, directory: Path) -> None:
    """Write a slide into the empty `directory`, and print the measurements of the whole slide and of 1% of it."""
    slide_path = directory / "slide.tif"
    write_slide(slide_path, side_px)
    region = shapely.box(*side_px * _REGION_XYXY_FRACTIONS)
    write_json(directory / "regions/slide.geojson", region.__geo_interface__)
    for title, options in (("whole", ()), ("1% of it", ("--regions", directory / "regions"))):
        output_directory = directory / "results" / title
        measurement = measure_command(
            *DOTSEG, "nuclei", "predict", model, slide_path, "--out", output_directory, *options
        )
        (row,) = csv.DictReader((output_directory / "ranking.csv").read_text().splitlines())
        print(f"{side_px}x{side_px}, {title}, {row['nuclei']} nuclei: {measurement}", flush=True)


def main(model: str, sides_px: list[int]) -> None:
    """Measure one slide of each size."""
    for side_px in sides_px:
        with tempfile.TemporaryDirectory() as directory:
            measure_slide(model, side_px, Path(directory))


if __name__ == "__main__":
    main(sys.argv[1], list(map(int, sys.argv[2:])))
