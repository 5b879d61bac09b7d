"""Assigning and sampling anchors or proposals with static shapes, and so without host synchronisation.

B is the image count, G the largest instance count of an image, P the candidates and S the samples per image.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

IGNORED, BACKGROUND = -1, 0  # any other match is a nucleus's number in its image, from 1
_MAX_IOU_MATRIX_ELEMENTS = 2**24


class GroundTruth(NamedTuple):
    """The target boxes of a batch, padded to one length."""

    boxes: Tensor  # (B, G, 4)
    labels: Tensor  # (B, G)
    is_valid: Tensor  # (B, G): false for the padding

    @classmethod
    def from_instances(cls, instances: Sequence[Any]) -> Self:
        """Stack each image's `gt_instances`."""
        max_count = max(1, *map(len, instances))
        boxes = torch.stack(
            [functional.pad(targets.bboxes, (0, 0, 0, max_count - len(targets))) for targets in instances]
        )
        labels = torch.stack(
            [functional.pad(targets.labels, (0, max_count - len(targets)), value=-1) for targets in instances]
        )
        return cls(boxes, labels.clamp(min=0), labels >= 0)


class SamplingResult(NamedTuple):
    """The sampled candidates. Each field is (B, S), and an image's positives come first."""

    candidate_indices: Tensor
    target_indices: Tensor  # of each positive's instance
    is_valid: Tensor  # false where an image had too few candidates
    is_positive: Tensor


def match_candidates(
    assigner: Any, ground_truth: GroundTruth, candidates: Tensor, is_valid_candidate: Tensor
) -> Tensor:
    """Return the (B, P) matches of a MaxIoUAssigner for (B, P, 4) boxes with (B, P) validity."""
    images = max(_MAX_IOU_MATRIX_ELEMENTS // (ground_truth.boxes.shape[1] * candidates.shape[1]), 1)
    inputs = ground_truth.boxes, ground_truth.is_valid, candidates, is_valid_candidate
    parts = zip(*(values.split(images) for values in inputs), strict=True)
    return torch.cat([_match_chunk(assigner, *part) for part in parts])


def _match_chunk(
    assigner: Any, boxes: Tensor, is_valid_target: Tensor, candidates: Tensor, is_valid_candidate: Tensor
) -> Tensor:
    is_valid_pair = is_valid_target[:, :, None] & is_valid_candidate[:, None]
    overlaps = box_iou(boxes, candidates).masked_fill_(~is_valid_pair, -1)  # (B, G, P)
    best, nearest = overlaps.max(1)
    matches = torch.where(best < assigner.neg_iou_thr, BACKGROUND, IGNORED)
    matches = torch.where(best >= assigner.pos_iou_thr, nearest + 1, matches)
    if assigner.match_low_quality:  # each nucleus claims its best candidates, and the last claim stands
        best_per_target = overlaps.amax(2, keepdim=True)
        claims = (overlaps == best_per_target) & (best_per_target >= assigner.min_pos_iou)
        target_numbers = torch.arange(1, boxes.shape[1] + 1, device=boxes.device, dtype=torch.int32)
        claimant = (claims * target_numbers[:, None]).amax(1)
        matches = torch.where(claimant > 0, claimant, matches)
    return matches.masked_fill_(~is_valid_candidate, IGNORED)


def sample_candidates(sampler: Any, matches: Tensor) -> SamplingResult:
    """Sample like a RandomSampler: positives up to `pos_fraction`, and then background up to `num`."""
    count = min(sampler.num, matches.shape[1])
    random_keys = torch.rand(matches.shape, device=matches.device)
    is_positive = matches > BACKGROUND
    drawn = (random_keys + is_positive).topk(min(int(sampler.num * sampler.pos_fraction), count)).indices
    is_drawn = torch.zeros_like(is_positive).scatter_(1, drawn, True) & is_positive
    ranks = torch.where(is_drawn, 4 + random_keys, torch.where(matches == BACKGROUND, 2 + random_keys, 0))
    ranks, candidates = ranks.topk(count)
    target_indices = (matches.gather(1, candidates) - 1).clamp(min=0)
    return SamplingResult(candidates, target_indices, is_valid=ranks > 0, is_positive=ranks >= 4)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gather (B, S, K) from (B, N, K) at (B, S) indices."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
