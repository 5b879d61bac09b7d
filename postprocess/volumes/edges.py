"""Detection of organs that the edge of the scan may truncate, so that their volume is underestimated."""

import numpy as np
import scipy

from dotseg.core.volumes.geometry import Box

# A predicted mask ends about this far from an edge that truncates the organ.
_EDGE_TOLERANCE_VOXELS = 2
_EDGE_TOLERANCE_MM = 3.0


def is_near_scan_edge(organ_mask: np.ndarray, box: Box, intensities: np.ndarray, spacing_mm: np.ndarray) -> bool:
    """Return whether an organ is near the edge of the scan, or near zero padding within it.

    Args:
        organ_mask: The organ's voxels within its bounding box `box`.
        intensities: (X, Y, Z), the whole scan.
    """
    tolerance_voxels = np.maximum(np.ceil(_EDGE_TOLERANCE_MM / spacing_mm - 1e-3), _EDGE_TOLERANCE_VOXELS).astype(int)
    starts, stops = np.array([(span.start, span.stop) for span in box]).T
    if (starts < tolerance_voxels).any() or (stops > intensities.shape - tolerance_voxels).any():
        return True
    margins = tolerance_voxels + 1
    outer_box = tuple(map(slice, (starts - margins).clip(0), stops + margins))
    zeros = intensities[outer_box] == 0
    if zeros.mean() < 0.01:
        return False
    is_padding = scipy.ndimage.minimum_filter(zeros, 3)  # tissue has isolated zeros, but no 3x3x3 blocks
    is_near_padding = scipy.ndimage.maximum_filter(is_padding, 2 * margins + 1)
    spans = zip(box, outer_box, strict=True)
    inner_box = tuple(slice(span.start - outer.start, span.stop - outer.start) for span, outer in spans)
    return bool((is_near_padding[inner_box] & organ_mask).any())
