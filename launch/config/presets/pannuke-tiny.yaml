# A rehearsal: a few steps of every stage from random weights, on generated data. Its scores are meaningless.
compared_detectors: [mask-rcnn-r50, mask-rcnn-swin-t, dense]
min_score: 0.0
tracer: {steps: 2, rounds: 2, batch_size: 1}
entropy: {pretrained: false, encoder_stages: 2, width: 8, crop_px: 64, batch_size: 2, steps: 3}
dense: {pretrained: false, encoder: resnet18, encoder_stages: 2, width: 8, crop_px: 64, batch_size: 2, steps: 2}
mask_rcnn:
  pretrained: false
  crop_px: 64
  batch_size: 2
  steps: 1
  overrides:
    model.neck.out_channels: 16
    model.rpn_head.in_channels: 16
    model.rpn_head.feat_channels: 16
    model.roi_head.bbox_roi_extractor.out_channels: 16
    model.roi_head.bbox_head.in_channels: 16
    model.roi_head.bbox_head.fc_out_channels: 16
    model.roi_head.mask_roi_extractor.out_channels: 16
    model.roi_head.mask_head.in_channels: 16
    model.roi_head.mask_head.conv_out_channels: 16
    model.train_cfg.rpn_proposal.nms_pre: 50
    model.train_cfg.rcnn.sampler.num: 16
    model.test_cfg.rpn.nms_pre: 50
    model.test_cfg.rpn.max_per_img: 10
tracking: {project: dotseg-tiny, share_files: false}  # the weights are random
