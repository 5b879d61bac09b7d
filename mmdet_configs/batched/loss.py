"""The five terms of a standard Mask R-CNN's loss. `matching` defines the letters in the shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision import ops

from dotseg.mmdet_configs.batched.matching import (
    IGNORED,
    GroundTruth,
    SamplingResult,
    gather_rows,
    match_candidates,
    sample_candidates,
)
from dotseg.mmdet_configs.batched.rpn import compute_anchor_outputs


def compute_batched_losses(model: Any, inputs: Tensor, data_samples: Sequence[Any]) -> dict[str, Tensor]:
    """Compute the terms of `model.loss` for (B, 3, H, W) inputs, with other random draws of the candidates.

    The result also has the counts that `sample_counts.COUNT_NAME_BY_LOSS` names.
    Requires `suitability.is_supported_model` and `suitability.is_supported_batch`.
    """
    instances = [sample.gt_instances for sample in data_samples]
    truth, maps = GroundTruth.from_instances(instances), model.extract_feat(inputs)
    with torch.no_grad():
        score_maps, delta_maps = model.rpn_head(maps)
    scores = [_flatten_anchor_outputs(level, 1) for level in score_maps]
    deltas = [_flatten_anchor_outputs(level, 4) for level in delta_maps]
    anchors = model.rpn_head.prior_generator.grid_priors([level.shape[2:] for level in maps], device=inputs.device)
    losses = _compute_rpn_losses(model.rpn_head, truth, torch.cat(anchors), maps)

    proposals, usable = _generate_proposals(model, anchors, scores, deltas, inputs.shape[2:])
    heads = model.roi_head
    matches = match_candidates(heads.bbox_assigner, truth, proposals, usable)
    if heads.bbox_sampler.add_gt_as_proposals:
        self_matches = torch.where(truth.is_valid, truth.is_valid.cumsum(1), IGNORED)
        proposals, matches = torch.cat([truth.boxes, proposals], 1), torch.cat([self_matches, matches], 1)
    samples = sample_candidates(heads.bbox_sampler, matches)
    boxes = gather_rows(proposals, samples.candidate_indices)
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
    rois = torch.cat([image_indices, boxes], 2)  # (B, S, 5)
    host_masks = np.concatenate([image_instances.masks.masks for image_instances in instances])
    masks = torch.from_numpy(host_masks).to(inputs.device, non_blocking=True)
    return (
        losses
        | _compute_box_losses(heads, maps, truth, samples, rois)
        | _compute_mask_loss(heads, maps, truth, samples, rois, masks)
    )


def _flatten_anchor_outputs(level: Tensor, values_per_anchor: int) -> Tensor:
    """Reshape (B, A values, h, w) to (B, anchors, values)."""
    return level.permute(0, 2, 3, 1).reshape(len(level), -1, values_per_anchor)


def _compute_rpn_losses(
    head: Any, ground_truth: GroundTruth, anchors: Tensor, maps: Sequence[Tensor]
) -> dict[str, Tensor]:
    anchors = anchors.expand(len(maps[0]), -1, -1)
    all_valid = torch.ones(anchors.shape[:2], dtype=torch.bool, device=anchors.device)
    samples = sample_candidates(head.sampler, match_candidates(head.assigner, ground_truth, anchors, all_valid))
    logits, deltas = compute_anchor_outputs(head, maps, samples.candidate_indices)
    positive = samples.is_positive
    entropy = functional.binary_cross_entropy_with_logits(
        logits, positive.float(), samples.is_valid.float(), reduction="sum"
    )
    error = _compute_box_l1_loss(head, deltas, gather_rows(anchors, samples.candidate_indices), ground_truth, samples)
    # MMDetection counts at least one sample of each kind in each image.
    count = positive.sum(1).clamp(min=1).sum() + (samples.is_valid & ~positive).sum(1).clamp(min=1).sum()
    return {
        "loss_rpn_cls": head.loss_cls.loss_weight * entropy / count,
        "loss_rpn_bbox": head.loss_bbox.loss_weight * error / count,
        "anchor_count": count.float(),
    }


def _compute_box_l1_loss(
    head: Any, deltas: Tensor, boxes: Tensor, ground_truth: GroundTruth, samples: SamplingResult
) -> Tensor:
    """Sum, over the positives, the L1 error of the deltas from their (B, S, 4) `boxes` to their targets."""
    targets = head.bbox_coder.encode(
        boxes.flatten(0, 1), gather_rows(ground_truth.boxes, samples.target_indices).flatten(0, 1)
    )
    positive = samples.is_positive[..., None]
    targets = torch.where(positive, targets.view_as(boxes), 0)  # the others' may be infinite
    return ((deltas - targets).abs() * positive).sum()


@torch.no_grad()
def _generate_proposals(
    model: Any, anchors: Sequence[Tensor], scores: Sequence[Tensor], deltas: Sequence[Tensor], shape_hw: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return (B, P, 4) proposals and their (B, P) validity, from each level's anchors and outputs."""
    settings, parts = model.train_cfg["rpn_proposal"], []
    for level, (level_anchors, level_scores, level_deltas) in enumerate(zip(anchors, scores, deltas, strict=True)):
        best, indices = level_scores[..., 0].topk(min(settings["nms_pre"], len(level_anchors)))
        parts.append(
            (best, level_anchors[indices], gather_rows(level_deltas, indices), torch.full_like(indices, level))
        )
    best, starts, steps, levels = (torch.cat(values, 1) for values in zip(*parts, strict=True))
    boxes = model.rpn_head.bbox_coder.decode(starts.flatten(0, 1), steps.flatten(0, 1), max_shape=tuple(shape_hw))
    boxes = boxes.view_as(starts)
    has_area = (boxes[..., 2:] > boxes[..., :2]).all(2)  # an empty one suppresses no other, and is ranked last
    best = best.masked_fill(~has_area, -torch.inf)
    kept = [  # NMS synchronises with the host
        ops.batched_nms(*image_values, settings["nms"]["iou_threshold"])[: settings["max_per_img"]]
        for image_values in zip(boxes, best, levels, strict=True)
    ]
    indices = pad_sequence(kept, batch_first=True, padding_value=-1)
    is_kept, indices = indices >= 0, indices.clamp(min=0)
    return gather_rows(boxes, indices), is_kept & has_area.gather(1, indices)


def _compute_box_losses(
    roi_head: Any, maps: Sequence[Tensor], ground_truth: GroundTruth, samples: SamplingResult, rois: Tensor
) -> dict[str, Tensor]:
    head, outputs = roi_head.bbox_head, roi_head._bbox_forward(maps, rois.flatten(0, 1))
    labels, count = ground_truth.labels.gather(1, samples.target_indices), samples.is_valid.sum().clamp(min=1)
    classes = torch.where(samples.is_positive, labels, head.num_classes)  # the last is the background
    entropies = functional.cross_entropy(outputs["cls_score"], classes.flatten(), reduction="none")
    by_class = outputs["bbox_pred"].view(-1, head.num_classes, 4)
    deltas = gather_rows(by_class, labels.view(-1, 1)).view(*labels.shape, 4)
    return {
        "loss_cls": head.loss_cls.loss_weight * (entropies * samples.is_valid.flatten()).sum() / count,
        "loss_bbox": head.loss_bbox.loss_weight
        * _compute_box_l1_loss(head, deltas, rois[..., 1:], ground_truth, samples)
        / count,
        "roi_count": count.float(),
    }


def _compute_mask_loss(
    roi_head: Any,
    maps: Sequence[Tensor],
    ground_truth: GroundTruth,
    samples: SamplingResult,
    rois: Tensor,
    masks: Tensor,
) -> dict[str, Tensor]:
    """Compute the mask loss. `masks` is (instances, H, W), concatenated over the images."""
    images, sample_indices = samples.is_positive.nonzero().T  # synchronises, but spares the head all the negatives
    rois, nuclei = rois[images, sample_indices], samples.target_indices[images, sample_indices]
    logits = roi_head._mask_forward(maps, rois)["mask_preds"]
    mask_count = {"mask_count": samples.is_positive.sum().float()}
    if not len(rois):
        return {"loss_mask": logits.sum()} | mask_count  # 0, with a gradient for every weight
    counts = ground_truth.is_valid.sum(1)
    mask_indices = (counts.cumsum(0) - counts)[images] + nuclei
    mask_rois = torch.cat([mask_indices[:, None], rois[:, 1:]], 1)
    targets = (
        ops.roi_align(masks[:, None].float(), mask_rois, roi_head.train_cfg["mask_size"], aligned=True)[:, 0] >= 0.5
    )
    class_logits = logits[torch.arange(len(rois), device=rois.device), ground_truth.labels[images, nuclei]]
    entropy = functional.binary_cross_entropy_with_logits(class_logits, targets.float())
    return {"loss_mask": roi_head.mask_head.loss_mask.loss_weight * entropy} | mask_count
