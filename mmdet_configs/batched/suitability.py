"""The models and batches for which the batched loss is exact. All others use MMDetection's loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def is_supported_model(model: Any) -> bool:
    """Return whether a standard Mask R-CNN uses only the assigners, samplers and losses that are implemented."""
    rpn, heads, proposal_settings = model.rpn_head, model.roi_head, model.train_cfg.get("rpn_proposal")
    if not (proposal_settings and _has_type_name(heads.bbox_head, "Shared2FCBBoxHead")) or heads.with_shared_head:
        return False
    return all(
        [
            _has_standard_matching(rpn.assigner, rpn.sampler, rpn.train_cfg) and not rpn.sampler.add_gt_as_proposals,
            _has_standard_matching(heads.bbox_assigner, heads.bbox_sampler, heads.train_cfg),
            rpn.num_convs == 1 and _has_type_name(rpn, "RPNHead"),
            _has_standard_losses(rpn) and rpn.use_sigmoid_cls and rpn.train_cfg["allowed_border"] < 0,
            _has_standard_losses(heads.bbox_head) and not heads.bbox_head.loss_cls.use_sigmoid,
            _is_standard_cross_entropy(heads.mask_head.loss_mask) and heads.mask_head.loss_mask.use_mask,
            _has_type_name(rpn.prior_generator, "AnchorGenerator") and not rpn.prior_generator.use_box_type,
            not (heads.bbox_head.reg_class_agnostic or heads.train_cfg.get("soft_mask_target")),
            proposal_settings.get("nms_pre", 0) > 0 and proposal_settings.get("min_bbox_size") == 0,
            dict(proposal_settings["nms"])
            == {"type": "nms", "iou_threshold": proposal_settings["nms"].get("iou_threshold")},
        ]
    )


def is_supported_batch(inputs: Tensor, data_samples: Sequence[Any]) -> bool:
    """Return whether the batch has bitmap masks, no padding and no ignored instances."""
    for sample in data_samples:
        masks = sample.gt_instances.masks
        if not _has_type_name(masks, "BitmapMasks") or len(sample.get("ignored_instances", ())):
            return False
        if not tuple(sample.img_shape) == (masks.height, masks.width) == inputs.shape[2:]:
            return False
    return True


def _has_standard_matching(assigner: Any, sampler: Any, settings: Any) -> bool:
    if not (_has_type_name(assigner, "MaxIoUAssigner") and _has_type_name(sampler, "RandomSampler")):
        return False
    by_overlap = _has_type_name(assigner.iou_calculator, "BboxOverlaps2D") and isinstance(assigner.neg_iou_thr, float)
    has_default_options = assigner.gt_max_assign_all and not assigner.perm_repeat_gt_cfg and assigner.neg_iou_thr > 0
    return by_overlap and has_default_options and sampler.neg_pos_ub < 0 and settings["pos_weight"] <= 0


def _has_standard_losses(head: Any) -> bool:
    boxes = _has_type_name(head.bbox_coder, "DeltaXYWHBBoxCoder") and not (
        head.reg_decoded_bbox or head.bbox_coder.use_box_type
    )
    by_distance = _has_type_name(head.loss_bbox, "L1Loss") and head.loss_bbox.reduction == "mean"
    return boxes and by_distance and _is_standard_cross_entropy(head.loss_cls)


def _is_standard_cross_entropy(loss: Any) -> bool:
    return _has_type_name(loss, "CrossEntropyLoss") and loss.class_weight is None and loss.reduction == "mean"


def _has_type_name(component: Any, type_name: str) -> bool:
    return type(component).__name__ == type_name
