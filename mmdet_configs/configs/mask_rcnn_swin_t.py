"""Mask R-CNN with Swin-T, the paper's "small" Swin."""

_base_ = "mask_rcnn_r50.py"

model = dict(
    backbone=dict(
        model_name="swin_tiny_patch4_window7_224.ms_in1k",
        out_indices=(0, 1, 2, 3),
        norm_eval=False,
        options=dict(strict_img_size=False, drop_path_rate=0.2),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(relative_position_bias_table=dict(decay_mult=0.0))))
