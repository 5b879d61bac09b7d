"""Generated slides for audits. The stub model finds the dark nuclei, calls all tumour, and misses the pale ones."""

from collections import Counter
from pathlib import Path

import numpy as np
import tifffile

from dotseg.core.files import write_csv

SLIDE_SHAPE = (256, 448)
TISSUE_WIDTH_PX = 352  # glass lies to its right
NUCLEUS_COLOURS = {"dark": (60, 30, 120), "pale": (170, 120, 180)}
PREDICT = ("nuclei", "predict", "model", "slides", "--out", "out")


def write_slide(name, seed):
    """Write slides/NAME.tif and clicks/NAME.csv, and return the class of each nucleus by its centre (x, y)."""
    rng = np.random.default_rng(seed)
    pixels = np.full((*SLIDE_SHAPE, 3), 245, np.uint8)
    pixels[:, :TISSUE_WIDTH_PX] = np.array([220, 160, 200]) + rng.integers(
        -12, 12, (SLIDE_SHAPE[0], TISSUE_WIDTH_PX, 1)
    )
    classes = {}
    for y in range(10, SLIDE_SHAPE[0] - 8, 18):
        for x in range(10, TISSUE_WIDTH_PX - 8, 18):
            if rng.random() < 0.8:
                pixels[y - 3 : y + 4, x - 3 : x + 4] = NUCLEUS_COLOURS["pale" if rng.random() < 0.15 else "dark"]
                classes[x, y] = "stroma" if rng.random() < 0.3 else "tumour"
    Path("slides").mkdir(exist_ok=True)
    options = {"tile": (128, 128), "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(f"slides/{name}.tif", pixels, **options)
    write_csv(Path(f"clicks/{name}.csv"), ("x", "y", "class"), [(*xy, value) for xy, value in classes.items()])
    return classes


def count_classes(*slides):
    counts = Counter(name for classes in slides for name in classes.values())
    return {"tumour": counts["tumour"], "stroma": counts["stroma"], "all": counts.total()}
