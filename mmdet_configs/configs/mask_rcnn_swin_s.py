"""Mask R-CNN with Swin-S, the paper's "full size" Swin."""

_base_ = "mask_rcnn_swin_t.py"

model = dict(backbone=dict(model_name="swin_small_patch4_window7_224.ms_in1k"))
