"""The pixels of many nuclei, packed into flat arrays."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dotseg.core.nuclei.instances import Instance


class PackedPixels:
    """The masks of `nuclei`, each padded by one pixel and flattened, concatenated in order.

    Attributes:
        flat_indices: (pixels,) the index of each foreground pixel in `packed_masks`.
        start_indices: (nuclei,) the index of each nucleus's first pixel in the per-pixel arrays.
        row_lengths: (pixels,) the width of each pixel's padded mask.
        x, y: (pixels,) coordinates within the nucleus's box.
    """

    def __init__(self, nuclei: Sequence[Instance]) -> None:
        self.nucleus_count = len(nuclei)
        boxes_xywh = [(nucleus.x, nucleus.y, *nucleus.mask.shape[::-1]) for nucleus in nuclei]
        self.boxes_xywh = np.array(boxes_xywh, np.int64).reshape(-1, 4)
        widths = self.boxes_xywh[:, 2] + 2
        heights = self.boxes_xywh[:, 3] + 2
        starts = np.r_[0, np.cumsum(widths * heights)]
        self.packed_masks = np.zeros(starts[-1], bool)
        for nucleus, (start, stop), width in zip(nuclei, pairwise(starts.tolist()), widths.tolist(), strict=True):
            self.packed_masks[start:stop].reshape(-1, width)[1:-1, 1:-1] = nucleus.mask
        self.flat_indices = np.flatnonzero(self.packed_masks).astype(np.int32)
        self.start_indices = np.searchsorted(self.flat_indices, starts[:-1])
        self.areas = np.diff(np.r_[self.start_indices, len(self.flat_indices)])
        self.row_lengths = self.repeat_per_pixel(widths)
        rows, columns = np.divmod(self.flat_indices - self.repeat_per_pixel(starts[:-1]), self.row_lengths)
        self.x = columns - 1
        self.y = rows - 1

    def repeat_per_pixel(self, per_nucleus: np.ndarray) -> np.ndarray:
        """Expand (nuclei,) integers to (pixels,)."""
        return np.repeat(per_nucleus.astype(np.int32), self.areas)

    def compute_means(self, per_pixel: np.ndarray) -> np.ndarray:
        """Average (pixels, ...) values within each nucleus, to (nuclei, ...)."""
        if not self.nucleus_count:
            return np.zeros((0, *per_pixel.shape[1:]))
        sums = np.add.reduceat(per_pixel, self.start_indices, dtype=np.float64)
        return (sums.T / self.areas).T

    def gather_values(self, image: np.ndarray, corner_xy: Sequence[int]) -> np.ndarray:
        """Return the (pixels, channels) values from an (h, w, channels) window whose top left pixel is `corner_xy`."""
        _, width, channel_count = image.shape
        origins = (self.boxes_xywh[:, 1] - corner_xy[1]) * width + self.boxes_xywh[:, 0] - corner_xy[0]
        pixel_indices = self.repeat_per_pixel(origins) + self.y * width + self.x
        return image.reshape(-1, channel_count).take(pixel_indices, axis=0)
