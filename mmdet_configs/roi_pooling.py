"""RoIAlign for CPUs, as weighted sums of whole feature vectors.

torchvision's CPU kernel goes one channel at a time on one thread, and takes longer than the heads that it feeds.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def pool_rois(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    """Compute a SingleRoIExtractor's output, channels last, from (B, C, H, W) maps and (R, 5) RoIs.

    The cells of all levels become the rows of one table, and each bin of each RoI is a weighted sum of a few rows.
    """
    layer = extractor.roi_layers[0]
    if rois.is_cuda or not (len(rois) and layer.aligned and layer.pool_mode == "avg"):
        return type(extractor).forward(extractor, [level.float() for level in maps], rois)
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in maps])  # (cells, C)
    table = table.float() if table.requires_grad else table  # bfloat16 would lose small gradients in their sums
    grids = _compute_roi_grids(extractor, maps, rois)

    # RoIs with the same sample count per bin are processed as a group, and scattered to their offsets.
    counts = grids.sample_counts_yx.amax(1).clamp(min=1).long()  # (R,)
    lengths = (4 * counts**2).repeat_interleave(math.prod(layer.output_size))  # of each bin's bag
    offsets = lengths.cumsum(0) - lengths
    rows = torch.empty(int(lengths.sum()), dtype=torch.long)
    weights = torch.empty(len(rows))
    for count in counts.unique().tolist():
        group = (counts == count).nonzero()[:, 0]
        group_rows, group_weights = _compute_embedding_bags(grids.select_rois(group), layer.output_size, count)
        entries = offsets.view(len(rois), -1)[group].view(-1, 1) + torch.arange(4 * count**2)
        rows[entries], weights[entries] = group_rows, group_weights
    sums = functional.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights.to(table.dtype))
    return sums.view(len(rois), *layer.output_size, -1).permute(0, 3, 1, 2)


class _RoiGrids(NamedTuple):
    """RoIs in the cell coordinates of their levels. All fields but the first are (R, 2)."""

    row_offsets: Tensor  # (R,) where the map of each roi's image and level starts in the table
    shapes_yx: Tensor  # of that map
    starts_yx: Tensor
    bin_sizes_yx: Tensor  # the size of a bin
    sample_counts_yx: Tensor  # per bin

    def select_rois(self, indices: Tensor) -> "_RoiGrids":
        return _RoiGrids(*(values[indices] for values in self))


def _compute_roi_grids(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> _RoiGrids:
    layer, levels = extractor.roi_layers[0], extractor.map_roi_levels(rois, len(maps))
    shapes_yx = torch.tensor([level.shape[2:] for level in maps])
    cells = shapes_yx.prod(1)  # per level, of one image
    level_starts = len(maps[0]) * (cells.cumsum(0) - cells)
    first_rows = level_starts[levels] + rois[:, 0].long() * cells[levels]
    scales = torch.tensor([each.spatial_scale for each in extractor.roi_layers])[levels, None]
    starts_yx = rois[:, [2, 1]] * scales - 0.5
    stops_yx = rois[:, [4, 3]] * scales - 0.5
    bins_yx = (stops_yx - starts_yx) / torch.tensor(layer.output_size)
    samples_yx = torch.full_like(bins_yx, layer.sampling_ratio) if layer.sampling_ratio > 0 else bins_yx.ceil()
    return _RoiGrids(first_rows, shapes_yx[levels], starts_yx, bins_yx, samples_yx)


def _compute_embedding_bags(rois: _RoiGrids, bin_counts_yx: Sequence[int], sample_count: int) -> tuple[Tensor, Tensor]:
    """Return the table rows that each bin reads, and their weights, both (R bins, 4 sample_count²)."""
    ys, y_weights = _compute_interpolation_taps(rois, 0, bin_counts_yx[0], sample_count)
    xs, x_weights = _compute_interpolation_taps(rois, 1, bin_counts_yx[1], sample_count)
    line_starts = rois.row_offsets[:, None, None] + ys * rois.shapes_yx[:, 1, None, None]
    # Every tap along y meets every tap along x: (R, bins down, bins across, taps down, taps across).
    rows = line_starts[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    return rows.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2)


def _compute_interpolation_taps(rois: _RoiGrids, axis: int, bin_count: int, sample_count: int) -> tuple[Tensor, Tensor]:
    """Return the (R, bins, 2 sample_count) cells that each bin reads along `axis`, and their weights."""
    length, start, step, samples = (values[:, axis, None, None] for values in rois[1:])
    sample_index = torch.arange(sample_count)
    bin_starts = start + torch.arange(bin_count)[:, None] * step
    position = bin_starts + (sample_index + 0.5) * step / samples.clamp(min=1)  # (R, bins, sample_count)
    is_used = (sample_index < samples) & (position >= -1) & (position <= length)
    tap_weight = is_used / samples.clamp(min=1)
    position = position.clamp(min=0).minimum(length - 1)
    below = position.long()
    above = (below + 1).minimum(length - 1)
    return torch.cat([below, above], 2), torch.cat(
        [tap_weight * (1 - position.frac()), tap_weight * position.frac()], 2
    )
