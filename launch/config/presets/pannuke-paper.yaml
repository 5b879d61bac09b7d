# The paper's experiment, for GPUs. The detectors' schedules are in their MMDetection configs.
entropy:
  encoder: resnet50.tv_in1k
  encoder_stages: 4
  crop_px: 256
  batch_size: 8
  steps: 8000
  learning_rate: 0.0005
