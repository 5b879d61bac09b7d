"""From raw detections to final nuclei: score calibration, overlap removal and thresholding.

Both `predict_step` and a loaded model go through `select_nuclei`, so they return the same nuclei.
"""

from collections.abc import Sequence

from dotseg.core.nuclei.instances import Instance, resolve_overlaps
from dotseg.postprocess.nuclei.calibration import Calibration
from dotseg.postprocess.nuclei.tiling import Window


def select_nuclei(
    detections: Sequence[Instance], window: Window, min_score: float
) -> tuple[list[Instance], list[Instance]]:
    """Remove the overlaps of calibrated `detections` in `window`, and split them at `min_score`.

    Returns:
        Those that reach `min_score` and those that do not, each by descending score.
    """
    rows, columns = window
    shape_hw = rows.stop - rows.start, columns.stop - columns.start
    disjoint = resolve_overlaps(detections, shape_hw, origin_xy=(columns.start, rows.start))
    nucleus_count = sum(nucleus.score >= min_score for nucleus in disjoint)
    return disjoint[:nucleus_count], disjoint[nucleus_count:]


def postprocess_detections(
    detections: list[Instance], shape_hw: Sequence[int], calibration: Calibration, min_score: float
) -> list[Instance]:
    """Return the non-overlapping nuclei of an image that was processed as one block, highest score first."""
    window = slice(0, shape_hw[0]), slice(0, shape_hw[1])
    return select_nuclei(calibration.calibrate_detections(detections), window, min_score)[0]
