# Generated tissue is easy enough to learn from random weights, so the demo downloads nothing.
minutes: 1.2
hardware: {devices: 1}
tracer: {steps: 150, rounds: 2}
dense: {pretrained: false, encoder: resnet18, encoder_stages: 2, width: 32, crop_px: 96, batch_size: 4}
tracking: {mode: offline, group: demo}
