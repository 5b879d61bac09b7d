hardware: {devices: 1}
default: {width: 8, steps: 250, learning_rate: 0.01}
tracking: {mode: offline, group: demo}
