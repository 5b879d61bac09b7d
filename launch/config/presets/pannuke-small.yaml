# The same stages in minutes, for a CPU.
compared_detectors: [mask-rcnn-light, dense]
entropy:
  steps: 600
dense:
  steps: 1000
mask_rcnn:
  steps: 1000
