"""Coarse-to-fine sliding-window inference: a coarse pass locates the organs, and a fine pass covers only those."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.plan import Plan
from dotseg.lightning_modules.volumes.losses import prepend_background_logit
from dotseg.lightning_modules.volumes.networks import Ensemble, Network
from dotseg.postprocess.volumes.adaptation import adapt_probabilities

_COARSE_STRIDE_FRACTION, _FINE_STRIDE_FRACTION = 0.75, 0.5  # of the window size
_MAX_CELLS_PER_BATCH = 2**18
_FOREGROUND_THRESHOLD = 0.25  # the coarse foreground probability above which a cell gets the fine pass


class SlidingWindowPredictor:
    """Computes class probabilities for regions of one scan. The constructor runs the coarse pass.

    All boxes are in cells, the network's output positions.

    Args:
        image: (sequences, X, Y, Z) voxels, preprocessed according to the network's plan.
    """

    def __init__(self, network: Network, image: np.ndarray) -> None:
        self.network = network
        self.image = image
        self.plan = network.plan
        grid_shape = np.floor_divide(image.shape[1:], self.plan.voxels_per_cell).tolist()
        self.image_box = tuple(slice(0, size) for size in grid_shape)
        self.window_shape = _compute_window_shape(self.plan, grid_shape)
        self.blend_weights = self._create_blend_weights(next(network.parameters()).device)
        self.foreground_mask: Tensor | None = None  # (X, Y, Z) bool; None if the coarse pass would save nothing
        coarse_windows, self.fine_windows = _list_pass_windows(self.plan, grid_shape)
        if coarse_windows:
            self.foreground_mask = self._predict_foreground_probability(coarse_windows) > _FOREGROUND_THRESHOLD

    def predict_probabilities(self, region: Box) -> Tensor:
        """Return the (C + 1, X, Y, Z) probabilities in `region`, blended over windows. Channel 0 is background."""
        total = self.blend_weights.new_zeros(len(self.plan.classes) + 1, *(span.stop - span.start for span in region))
        foreground_windows = []
        for window in self.fine_windows:
            if overlap := _intersect_boxes(window, region):
                if self.foreground_mask is None or self.foreground_mask[self._get_central_region(window)].any():
                    foreground_windows.append(window)
                else:
                    total[0][_to_relative_box(overlap, region)].addcmul_(
                        ~self.foreground_mask[overlap], self.blend_weights[_to_relative_box(overlap, window)]
                    )
        for window, probabilities in self._predict_windows(self.network, foreground_windows):
            overlap = _intersect_boxes(window, region)
            inner = _to_relative_box(overlap, window)
            total[:, *_to_relative_box(overlap, region)].addcmul_(probabilities[:, *inner], self.blend_weights[inner])
        total.div_(total.sum(0))
        return self._adapt_to_scan(total, region) if self.plan.adapts_to_scan else total

    def _adapt_to_scan(self, probabilities: Tensor, region: Box) -> Tensor:
        """Apply `adapt_probabilities` to those of `region`, with each cell's mean intensity in the first sequence."""
        voxels = torch.tensor(self.image[:1, *_to_voxel_box(region, self.plan)], dtype=torch.float)
        cells = functional.avg_pool3d(voxels, self.plan.voxels_per_cell)[0]
        adapted = probabilities.cpu()
        adapt_probabilities(adapted.numpy(), cells.numpy())
        return adapted.to(probabilities.device)

    def _predict_foreground_probability(self, windows: list[Box]) -> Tensor:
        """Return the (X, Y, Z) probability of any organ. Of an ensemble, only the first member is run."""
        network = self.network.members[0] if isinstance(self.network, Ensemble) else self.network
        weighted_sum = self.blend_weights.new_zeros([span.stop for span in self.image_box])
        weight_sum = torch.zeros_like(weighted_sum)
        for window, probabilities in self._predict_windows(network, windows):
            overlap = _intersect_boxes(window, self.image_box)
            inner = _to_relative_box(overlap, window)
            weighted_sum[overlap].addcmul_(1 - probabilities[0][inner], self.blend_weights[inner])
            weight_sum[overlap] += self.blend_weights[inner]
        return weighted_sum.div_(weight_sum)

    def _predict_windows(self, network: torch.nn.Module, windows: list[Box]) -> Iterator[tuple[Box, Tensor]]:
        """Yield each window with its (C + 1, *window_shape) probabilities. Small windows are batched."""
        batch_size = max(_MAX_CELLS_PER_BATCH // math.prod(self.window_shape), 1)
        for start in range(0, len(windows), batch_size):
            batch = windows[start : start + batch_size]
            logits = network(torch.stack(list(map(self._extract_patch, batch))))
            yield from zip(batch, prepend_background_logit(logits).softmax(1), strict=True)

    def _extract_patch(self, window: Box) -> Tensor:
        """Return the window's (sequences, X, Y, Z) voxels, zero-padded outside the image."""
        overlap = _intersect_boxes(window, self.image_box)
        patch = self.blend_weights.new_zeros(len(self.image), *self.plan.to_voxel_shape(self.window_shape))
        voxels = torch.tensor(self.image[:, *_to_voxel_box(overlap, self.plan)], device=patch.device)
        patch[:, *_to_voxel_box(_to_relative_box(overlap, window), self.plan)] = voxels
        return patch

    def _get_central_region(self, window: Box) -> Box:
        """Return the window without the border that its neighbours dominate. These regions cover the image."""
        spans = []
        for span, image_span, size in zip(window, self.image_box, self.window_shape, strict=True):
            start = span.start + size // 8 if span.start > 0 else 0
            stop = span.stop - size // 8 if span.stop < image_span.stop else image_span.stop
            spans.append(slice(start, stop))
        return tuple(spans)

    def _create_blend_weights(self, device: torch.device) -> Tensor:
        """Create a Hann window, which down-weights the borders, or uniform weights for the paper's network."""
        if self.plan.network == "paper":
            return torch.ones(self.window_shape, device=device)
        x, y, z = (torch.hann_window(size + 2, False, device=device)[1:-1] + 1e-3 for size in self.window_shape)
        return x[:, None, None] * y[:, None] * z


def count_window_cells(plan: Plan, grid_shape: list[int]) -> tuple[int, int]:
    """Return the number of cells in all coarse windows and in all fine windows of a scan of `grid_shape` cells."""
    coarse_windows, fine_windows = _list_pass_windows(plan, grid_shape)
    cell_count = math.prod(_compute_window_shape(plan, grid_shape))
    return len(coarse_windows) * cell_count, len(fine_windows) * cell_count


def _list_pass_windows(plan: Plan, grid_shape: list[int]) -> tuple[list[Box], list[Box]]:
    """Return the coarse and the fine windows. There are no coarse ones if that pass would save nothing."""
    coarse_windows = list(_generate_windows(plan, grid_shape, _COARSE_STRIDE_FRACTION))
    fine_windows = list(_generate_windows(plan, grid_shape, _FINE_STRIDE_FRACTION))
    return coarse_windows if len(coarse_windows) < len(fine_windows) else [], fine_windows


def _generate_windows(plan: Plan, grid_shape: list[int], stride_fraction: float) -> Iterator[Box]:
    """Cover the image with windows. One larger than the image is centred, and the paper's are one slice apart."""
    window_shape = _compute_window_shape(plan, grid_shape)
    steps = [stride_fraction * size for size in window_shape]
    if plan.network == "paper":
        steps = [_COARSE_STRIDE_FRACTION * window_shape[0], _COARSE_STRIDE_FRACTION * window_shape[1], 1]
    spans = []
    for length, size, step in zip(grid_shape, window_shape, steps, strict=True):
        max_start = length - size
        starts = (
            np.linspace(0, max_start, math.ceil(max_start / step) + 1).round() if max_start > 0 else [max_start // 2]
        )
        spans.append([slice(int(start), int(start) + size) for start in starts])
    return product(*spans)


def _compute_window_shape(plan: Plan, grid_shape: list[int]) -> list[int]:
    """Return the training patch size in cells, enlarged on axes where the image is only slightly larger.

    The centre of a much larger window would be further from the zero padding than in any training patch, which causes
    false positives in air.
    """
    sizes = []
    for length, size, multiple in zip(grid_shape, plan.patch, np.prod(plan.poolings, 0), strict=True):
        in_one_pass = plan.network == "default" and size < length <= 1.5 * size  # two windows would mostly overlap
        sizes.append(int(math.ceil(length / multiple) * multiple) if in_one_pass else size)
    return sizes


def _to_voxel_box(box: Box, plan: Plan) -> Box:
    starts = plan.to_voxel_shape([span.start for span in box])
    stops = plan.to_voxel_shape([span.stop for span in box])
    return tuple(map(slice, starts, stops))


def _intersect_boxes(a: Box, b: Box) -> Box:
    """Return the intersection, or () if it is empty."""
    box = tuple(slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True))
    return box if all(span.start < span.stop for span in box) else ()


def _to_relative_box(box: Box, reference_box: Box) -> Box:
    return tuple(slice(p.start - q.start, p.stop - q.start) for p, q in zip(box, reference_box, strict=True))
