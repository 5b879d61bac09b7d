"""Segmenting a scan with a network, in bounded memory for any scan size and number of classes.

A *cell* is one output position of the network, and covers `Plan.voxels_per_cell` voxels of the preprocessed image.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dotseg.core.volumes.geometry import Box
from dotseg.core.volumes.plan import Plan
from dotseg.lightning_modules.volumes.networks import Network
from dotseg.lightning_modules.volumes.windows import SlidingWindowPredictor
from dotseg.postprocess.volumes.components import remove_small_components
from dotseg.postprocess.volumes.correction import Correction
from dotseg.postprocess.volumes.soft_mask import SoftMask, encode_uncertainty

MAX_BLOCK_ELEMENTS = 2**28  # class probabilities in memory at the cells' resolution: 1 GiB
MAX_CHUNK_ELEMENTS = 2**24  # the same at the output resolution
_CERTAIN_BACKGROUND_PROBABILITY = 0.97  # above which a region is not interpolated to the output resolution


class Segmentation(NamedTuple):
    """The labels of one scan, with the network's uncertainty."""

    mask: SoftMask  # its labels are uint8: 0 for background, and i + 1 for the plan's class i
    uncertainties: np.ndarray  # (classes,): 1 minus the expected Dice under the network's probabilities

    @property
    def labels(self) -> np.ndarray:
        """The (X, Y, Z) labels of `mask`."""
        return self.mask.labels


def map_to_class_numbers(labels: np.ndarray, plan: Plan) -> np.ndarray:
    """Replace the consecutive labels of a `Segmentation` by the plan's class numbers."""
    lookup_table = np.array([0, *plan.classes], np.min_scalar_type(max(plan.classes)))
    return lookup_table[labels]


def predict_segmentation(
    network: Network, image: np.ndarray, shape: tuple[int, ...], corrections: Sequence[Correction]
) -> Segmentation:
    """Segment a scan and post-process it. Both `predict_step` and a loaded model call this.

    Args:
        image: (sequences, X, Y, Z), preprocessed according to the network's plan.
        shape: The shape of the labels, which cover the same physical extent as `image`.
        corrections: For each of the plan's classes, its logit offset and whether to remove small connected components.
    """
    mask, uncertainties = segment_volume(network, image, shape, [correction.offset for correction in corrections])
    return Segmentation(filter_components(mask, corrections), uncertainties)


def filter_components(mask: SoftMask, corrections: Sequence[Correction]) -> SoftMask:
    """Remove the small connected components of the classes whose `corrections` ask for it."""
    exponents = {
        label: correction.probability_exponent
        for label, correction in enumerate(corrections, 1)
        if correction.drops_strays
    }
    return remove_small_components(mask, exponents)


def segment_volume(
    network: Network, image: np.ndarray, shape: tuple[int, ...], offsets: Sequence[float] | None = None
) -> Segmentation:
    """Segment a scan without post-processing. `offsets` are added to the classes' logits, and default to zero."""
    return segment_with_offsets(network, image, shape, [offsets or [0.0] * len(network.plan.classes)])[0]


@torch.inference_mode()
def segment_with_offsets(
    network: Network, image: np.ndarray, shape: tuple[int, ...], offset_candidates: Sequence[Sequence[float]]
) -> list[Segmentation]:
    """Return one segmentation per candidate, from a single pass of the network.

    The probabilities are interpolated to `shape` before the argmax. If they do not fit in memory, the scan is
    processed in blocks, and a window that overlaps several blocks is run for each.

    Args:
        image: (sequences, X, Y, Z), preprocessed according to the network's plan.
        shape: The shape of the labels, which cover the same physical extent as `image`.
        offset_candidates: (candidates, classes) values to add to the logits.
    """
    channel_count = len(network.plan.classes) + 1
    grid_shape = tuple(np.floor_divide(image.shape[1:], network.plan.voxels_per_cell).tolist())
    cells_per_voxel = np.divide(grid_shape, shape)
    masks = [SoftMask.from_labels(np.zeros(shape, np.uint8, order="F")) for _ in offset_candidates]  # as in a file
    dice_sums = np.zeros((2, channel_count))
    predictor = SlidingWindowPredictor(network, image)
    full_box = tuple(slice(0, size) for size in shape)
    for block in _split_box(full_box, MAX_BLOCK_ELEMENTS / channel_count / cells_per_voxel.prod()):
        positions = _compute_cell_positions(block, cells_per_voxel, grid_shape)
        cell_box = _compute_enclosing_box(positions)
        probabilities = predictor.predict_probabilities(cell_box)
        dice_sums += _compute_expected_dice_sums(probabilities)
        applied_offsets = np.zeros(channel_count - 1)
        for mask, offsets in zip(masks, offset_candidates, strict=True):
            _apply_logit_offsets(probabilities, offsets - applied_offsets)
            applied_offsets = np.asarray(offsets, float)
            foreground_box = _find_foreground_box(probabilities, cell_box, block, positions)
            if not foreground_box:
                continue
            for chunk in _split_box(foreground_box, MAX_CHUNK_ELEMENTS / channel_count):
                chunk_positions = _compute_cell_positions(chunk, cells_per_voxel, grid_shape)
                local_positions = [values - span.start for values, span in zip(chunk_positions, cell_box, strict=True)]
                max_probabilities, labels = _interpolate_trilinear(probabilities, local_positions).max(0)
                mask.labels[chunk] = labels.cpu().numpy()
                mask.uncertainty[chunk] = encode_uncertainty(max_probabilities.cpu().numpy())
    uncertainties = 1 - dice_sums[0, 1:] / dice_sums[1, 1:].clip(1e-6)
    return [Segmentation(mask, uncertainties) for mask in masks]


def _apply_logit_offsets(probabilities: Tensor, offsets: np.ndarray) -> None:
    """Update (C + 1, X, Y, Z) probabilities in place, as if (C,) offsets had been added to the foreground logits."""
    if offsets.any():
        probabilities[1:] *= probabilities.new_tensor(offsets).exp().view(-1, 1, 1, 1)
        probabilities /= probabilities.sum(0)


def _compute_expected_dice_sums(probabilities: Tensor) -> np.ndarray:
    """Compute the (2, C + 1) numerators and denominators of each class's Dice, if the probabilities were calibrated."""
    max_probabilities, labels = (values.flatten().cpu().numpy() for values in probabilities.max(0))
    expected_intersections = np.bincount(labels, max_probabilities, len(probabilities))
    predicted_sizes = np.bincount(labels, minlength=len(probabilities))
    expected_sizes = probabilities.sum((1, 2, 3)).cpu().numpy()
    return np.array([2 * expected_intersections, predicted_sizes + expected_sizes])


def _find_foreground_box(probabilities: Tensor, cell_box: Box, block: Box, positions: list[np.ndarray]) -> Box:
    """Return the bounding box of the block's voxels that adjoin a possible organ, or () if there is none."""
    is_foreground = probabilities[0] < _CERTAIN_BACKGROUND_PROBABILITY
    spans = []
    for axis, (axis_positions, cell_span, block_span) in enumerate(zip(positions, cell_box, block, strict=True)):
        has_foreground = is_foreground.movedim(axis, 0).any((1, 2)).cpu().numpy()
        local_positions = axis_positions - cell_span.start
        is_adjacent = has_foreground[local_positions.astype(int)] | has_foreground[np.ceil(local_positions).astype(int)]
        indices = block_span.start + np.flatnonzero(is_adjacent)
        if not len(indices):
            return ()
        spans.append(slice(int(indices[0]), int(indices[-1]) + 1))
    return tuple(spans)


def _split_box(box: Box, max_voxels: float) -> Iterator[Box]:
    """Bisect a box along its longest axis until each part has at most `max_voxels`."""
    sizes = [span.stop - span.start for span in box]
    if math.prod(sizes) <= max(max_voxels, 1):
        yield box
        return
    axis = int(np.argmax(sizes))
    middle = box[axis].start + sizes[axis] // 2
    for half in (slice(box[axis].start, middle), slice(middle, box[axis].stop)):
        yield from _split_box((*box[:axis], half, *box[axis + 1 :]), max_voxels)


def _compute_cell_positions(box: Box, cells_per_voxel: np.ndarray, grid_shape: tuple[int, ...]) -> list[np.ndarray]:
    """Compute, per axis, the centres of the box's voxels as fractional cell indices."""
    return [
        ((np.arange(span.start, span.stop) + 0.5) * factor - 0.5).clip(0, size - 1)
        for span, factor, size in zip(box, cells_per_voxel, grid_shape, strict=True)
    ]


def _compute_enclosing_box(positions: list[np.ndarray]) -> Box:
    """Compute the cells that linear interpolation needs at these ascending positions."""
    return tuple(slice(int(values[0]), math.ceil(values[-1]) + 1) for values in positions)


def _interpolate_trilinear(values: Tensor, positions: list[np.ndarray]) -> Tensor:
    """Sample (C, X, Y, Z) values on the grid of these per-axis positions, one axis at a time."""
    values = values[:, *_compute_enclosing_box(positions)]
    for axis in (3, 2, 1):
        axis_positions = positions[axis - 1]
        indices = torch.tensor(axis_positions - int(axis_positions[0]), dtype=torch.float, device=values.device)
        if len(indices) != values.shape[axis] or indices.frac().any():
            lower = values.index_select(axis, indices.floor().long())
            upper = values.index_select(axis, indices.ceil().long())
            values = lower.lerp_(upper, indices.frac().view(-1, *[1] * (3 - axis)))
    return values
