"""Dense training targets from grids: the masks of `dotseg volume fill`, with their confidence as the weight."""

import numpy as np

from dotseg.datamodules.volumes.cases import Case, encode_target
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.postprocess.volumes.fill import fill_grid
from dotseg.postprocess.volumes.soft_mask import MAX_UNCERTAINTY


def compute_filled_target(case: Case, scans: ScanSet) -> tuple[np.ndarray, np.ndarray]:
    """Return (X, Y, Z) uint8 target codes and float16 weights in [0, 1], on the cropped scan in RAS order.

    A partly labelled grid has weight 0, since its mask may lack a part of the organ.
    """
    scan = case.read_cropped_scan()
    grid = case.read_grid()
    if not grid.is_complete:
        return np.zeros(scan.geometry.shape, np.uint8), np.zeros(scan.geometry.shape, np.float16)
    mask = fill_grid(grid, [grid.geometry.from_ras(sequence) for sequence in case.read_sequences()])
    labels = grid.geometry.to_ras(mask.labels)[scan.box]
    labels = labels > 0 if scans.merge_labels else labels * np.isin(labels, scans.classes)
    weights = 1 - grid.geometry.to_ras(mask.uncertainty)[scan.box] / np.float32(MAX_UNCERTAINTY)
    return encode_target(labels.astype(np.uint16), scans.classes), weights.astype(np.float16)
