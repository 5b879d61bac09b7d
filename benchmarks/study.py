"""Time and peak memory of `dotseg nuclei summarize` on a million generated nuclei, in one slide and in many images.

python -m benchmarks.study IMAGE_COUNT...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import DOTSEG, measure_command
from dotseg.launch.runs.results import SUMMARY_FILE, ResultRecord, format_row, open_output_directory

NUCLEUS_COUNT = 1_000_000
CLASSES = ["tumour", "lymphocyte", "stroma"]
_UM_PER_PX, _NUCLEI_PER_MM2 = 0.25, 5000
_GEOJSON_BYTES_PER_NUCLEUS = 1000  # summarize reads that file to look for corrections
_INTEGER_COLUMNS = ("box_x", "box_y", "box_width", "box_height", "area_px")
_MEASURES = ("score", "area_um2", "perimeter_um", "major_axis_um", "minor_axis_um", "eccentricity", "solidity")
_STAINS = ("haematoxylin_od", "eosin_od", "dab_od")


def write_results(directory: Path, image_count: int) -> None:
    """Write records and tables as `predict` does. There are no images, so hot spots get no pictures."""
    rng = np.random.default_rng(0)
    count = NUCLEUS_COUNT // image_count
    area_mm2 = count / _NUCLEI_PER_MM2
    with open_output_directory(directory, "nuclei predict") as results:
        for name in map(str, range(image_count)):
            x, y = rng.uniform(0, 1000 * area_mm2**0.5 / _UM_PER_PX, (2, count)).round(2)
            table = {"id": np.arange(count) + 1, "x": x, "y": y, "class": rng.choice(CLASSES, count)}
            table |= {"region": np.full(count, "")} | {
                column: rng.integers(999, size=count) for column in _INTEGER_COLUMNS
            }
            table |= {column: rng.random(count).round(4) for column in (*_MEASURES, *_STAINS)}
            class_counts = {label: int((table["class"] == label).sum()) for label in CLASSES}
            rows = [format_row({"region": "tissue", "class": label, "area_mm2": area_mm2}) for label in CLASSES]
            details = {"classes": CLASSES, "class_counts": class_counts, "um_per_px": _UM_PER_PX}
            record = ResultRecord(name, results.command, name, rows={SUMMARY_FILE: rows}, details=details)
            with results.open_transaction(record) as staging_directory:
                pyarrow.csv.write_csv(pa.table(table), staging_directory / f"{name}.csv")
                with (staging_directory / f"{name}.geojson").open("wb") as file:
                    file.truncate(count * _GEOJSON_BYTES_PER_NUCLEUS)


if __name__ == "__main__":
    for image_count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_results(Path(temporary_directory), image_count)
            for options in ([], ["--hot-spot-cells", "500"], ["--hot-spot-mm2", "0.2"]):
                command = [*DOTSEG, "nuclei", "summarize", temporary_directory, "--dab-threshold", "0.8", *options]
                print(image_count, "images", *options, measure_command(*command))
