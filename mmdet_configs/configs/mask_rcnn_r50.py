"""Mask R-CNN with ResNet-50, for nuclei at 20x to 40x. The other configs build on this one."""

custom_imports = dict(imports=["dotseg.mmdet_configs.adapter"])
default_scope = "mmdet"

model = dict(
    type="MaskRCNN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=False,  # the pipelines load RGB
        pad_size_divisor=32,
    ),
    backbone=dict(
        type="TimmBackbone", model_name="resnet50.tv_in1k", out_indices=(1, 2, 3, 4), pretrained=True, norm_eval=True
    ),
    neck=dict(type="FPN", in_channels=[256, 512, 1024, 2048], out_channels=256, num_outs=4),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=256,
        # Anchors run from 10 px, a lymphocyte at 20x, to 112 px. The stock ones start at 32.
        anchor_generator=dict(type="AnchorGenerator", scales=[2.5, 3.5], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[1.0] * 4),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0, use_torchvision=True),
            out_channels=256,
            featmap_strides=[4, 8, 16, 32],
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=256,
            fc_out_channels=1024,
            roi_feat_size=7,
            num_classes=1,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_means=[0.0] * 4, target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="L1Loss"),
        ),
        mask_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=14, sampling_ratio=0, use_torchvision=True),
            out_channels=256,
            featmap_strides=[4, 8, 16, 32],
        ),
        mask_head=dict(
            type="FCNMaskHead",
            num_convs=4,
            in_channels=256,
            conv_out_channels=256,
            num_classes=1,
            loss_mask=dict(type="CrossEntropyLoss", use_mask=True),
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
            sampler=dict(type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(nms_pre=2000, max_per_img=2000, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
        rcnn=dict(
            assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, min_pos_iou=0.5),
            sampler=dict(type="RandomSampler", num=512, pos_fraction=0.25, add_gt_as_proposals=True),
            mask_size=28,
            pos_weight=-1,
        ),
    ),
    # A 256 px patch can hold 400 nuclei; the stock caps are 1,000 proposals and 100 detections.
    test_cfg=dict(
        rpn=dict(nms_pre=6000, max_per_img=3000, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
        rcnn=dict(
            score_thr=0.05,
            nms=dict(type="nms", iou_threshold=0.5, class_agnostic=True),  # a nucleus has one class
            max_per_img=1000,
            mask_thr_binary=0.5,
        ),
    ),
)

# Images keep their own scale. dotseg runs the steps that do not load files.
train_pipeline = [
    dict(type="LoadRGBImage"),
    dict(type="LoadLabelImage"),
    dict(type="Augment", crop_px=256),
    dict(type="SplitLabelImage"),
    dict(type="PackDetInputs", meta_keys=("img_shape",)),
]
train_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="CocoDataset",
        metainfo=dict(classes=("nucleus",)),
        ann_file="coco.json",
        data_prefix=dict(img="images/"),
        filter_cfg=dict(filter_empty_gt=False, min_size=0),  # images without nuclei teach background
        pipeline=train_pipeline,
    ),
)

train_cfg = dict(type="IterBasedTrainLoop", max_iters=15_000)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=8e-5, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
    clip_grad=dict(max_norm=10.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=300),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.0, by_epoch=False, begin=300, end=15_001),
]

# The rest is read by mmengine's Runner alone.
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="CocoDataset",
        metainfo=dict(classes=("nucleus",)),
        ann_file="coco.json",
        data_prefix=dict(img="images/"),
        test_mode=True,
        pipeline=[dict(type="LoadRGBImage"), dict(type="PackDetInputs")],
    ),
)
test_evaluator = dict(type="DumpDetResults", out_file_path="detections.pkl")
test_cfg = dict(type="TestLoop")
default_hooks = dict(
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=1000, max_keep_ckpts=1),
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
