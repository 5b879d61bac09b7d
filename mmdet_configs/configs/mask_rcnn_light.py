"""A Mask R-CNN for CPUs: three stages of ResNet-18, narrow heads and small crops."""

_base_ = "mask_rcnn_r50.py"

model = dict(
    backbone=dict(model_name="resnet18.tv_in1k", out_indices=(1, 2, 3), norm_eval=False),
    neck=dict(in_channels=[64, 128, 256], out_channels=48, num_outs=3),
    rpn_head=dict(in_channels=48, feat_channels=48, anchor_generator=dict(scales=[3.5], strides=[4, 8, 16])),
    roi_head=dict(
        # Nuclei under 112 px would all be pooled from the finest level anyway.
        bbox_roi_extractor=dict(out_channels=48, featmap_strides=[4], roi_layer=dict(sampling_ratio=1)),
        bbox_head=dict(in_channels=48, fc_out_channels=256),
        mask_roi_extractor=dict(out_channels=48, featmap_strides=[4], roi_layer=dict(output_size=10, sampling_ratio=1)),
        mask_head=dict(num_convs=2, in_channels=48, conv_out_channels=48, roi_feat_size=10),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.6), sampler=dict(num=128)),
        rpn_proposal=dict(nms_pre=300, max_per_img=200),
        rcnn=dict(sampler=dict(num=64, pos_fraction=0.5), mask_size=20),
    ),
    test_cfg=dict(rpn=dict(nms_pre=3000, max_per_img=1500), rcnn=dict(nms=dict(iou_threshold=0.4))),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].crop_px = 128
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline))

train_cfg = dict(max_iters=6000)
optim_wrapper = dict(optimizer=dict(lr=1e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.5))))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=200),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.0, by_epoch=False, begin=200, end=6001),
]
