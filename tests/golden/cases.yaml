# The commands that generate.py runs with the releases and that the tests repeat. Paths are relative to a directory that
# contains inputs/ and the extracted archives. A change here requires new archives.

# Format 1 is written by release 0.1, and format 2 by release 0.2.
grids:
  format1: volume grid inputs/scans --stride 4 --from-masks inputs/masks --seed 0
  format2: volume grid inputs/scans --stride 4 --from-masks inputs/masks --seed 0 --classes 1=pancreas
  format1-blank: volume grid inputs/test_scans --spacing-mm 9 --every 2 --seed 1
  format2-blank: volume grid inputs/test_scans --spacing-mm 9 --every 2 --seed 1 --classes liver,spleen

runs:
  format1-dense:
    command: &nuclei_train nuclei train inputs/images inputs/clicks
    config: &dense
      um_per_px: 0.5
      validation_share: 0.3
      tracer: {steps: 100, rounds: 1, batch_size: 1}
      dense: {pretrained: false, encoder_stages: 2, width: 8, crop_px: 64, batch_size: 2, steps: 250}
  format2-dense:
    command: *nuclei_train
    config: *dense
  format1-mask-rcnn:
    command: *nuclei_train
    config: &mask_rcnn
      labeller: entropy
      detector: mask-rcnn-light
      merge_classes: true
      entropy: {pretrained: false, encoder_stages: 2, width: 8, crop_px: 64, batch_size: 2, steps: 200}
      mask_rcnn:
        pretrained: false
        crop_px: 64
        batch_size: 2
        steps: 300
        overrides:
          model.backbone:  # release 0.1 rejects the new key model.backbone.options
            type: TimmBackbone
            model_name: resnet18.tv_in1k
            out_indices: [1, 2, 3]
            pretrained: false
            options: {channels: [8, 8, 8, 8], layers: [1, 1, 1, 1]}
          model.neck.in_channels: [8, 8, 8]
          model.neck.out_channels: 8
          model.rpn_head.in_channels: 8
          model.rpn_head.feat_channels: 8
          model.roi_head.bbox_roi_extractor.out_channels: 8
          model.roi_head.bbox_head.in_channels: 8
          model.roi_head.bbox_head.fc_out_channels: 24
          model.roi_head.mask_roi_extractor.out_channels: 8
          model.roi_head.mask_head.in_channels: 8
          model.roi_head.mask_head.conv_out_channels: 8
          model.test_cfg.rpn.max_per_img: 100
          optim_wrapper.optimizer.lr: 0.01
  format2-mask-rcnn:
    command: *nuclei_train
    config: {<<: *mask_rcnn, merge_classes: false}
  format1-volume:
    command: volume train inputs/scans grids/format1
    config:
      default: {width: 2, steps: 200, learning_rate: 0.02}
  format2-volume:
    command: volume train inputs/scans grids/format2
    config:
      validation_share: 0.5
      default: {width: 2, steps: 200, learning_rate: 0.02, networks: 2}
  format2-fine-tuned:  # stored without weights, for its stage fingerprints
    command: *nuclei_train
    config:
      tracer: {steps: 2, rounds: 1}
      dense: {steps: 2}

models:
  dense.dotseg: export runs/format2-dense
  volume.dotseg: export runs/format2-volume

# A name that ends in -int8 runs without DOTSEG_PRECISION, and every other with DOTSEG_PRECISION=float32.
predictions:
  format1-dense: nuclei predict runs/format1-dense inputs/test_images
  format2-dense: nuclei predict runs/format2-dense inputs/test_images
  # Without the fluorescence image, on which this model's scores are near min_score and so depend on the int8 kernels.
  format2-dense-int8: nuclei predict runs/format2-dense inputs/test_images/brightfield.png inputs/test_images/calibrated.tif
  format1-mask-rcnn: nuclei predict runs/format1-mask-rcnn inputs/test_images
  format2-mask-rcnn: nuclei predict runs/format2-mask-rcnn inputs/test_images
  dense-model-file: nuclei predict models/dense.dotseg inputs/test_images
  format1-volume: volume predict runs/format1-volume inputs/test_scans
  format2-volume: volume predict runs/format2-volume inputs/test_scans
  volume-model-file: volume predict models/volume.dotseg inputs/test_scans

# A release writes the results directory from inputs 0 and 1. The tests then predict inputs 1 and 2 into it.
results:
  format1-nuclei:
    command: nuclei predict runs/format1-dense
    inputs: &images [inputs/test_images/brightfield.png, inputs/test_images/calibrated.tif, inputs/test_images/fluorescence.tif]
  format2-nuclei:
    command: nuclei predict runs/format2-dense
    inputs: *images
  format1-volume:
    command: volume predict runs/format1-volume
    inputs: &scans [inputs/test_scans/axial.nii.gz, inputs/test_scans/reoriented.nii.gz, inputs/test_scans/truncated.nii.gz]
  format2-volume:
    command: volume predict runs/format2-volume
    inputs: *scans
