# Four strides and short runs of the default network, for a CPU.
strides: [5, 9, 15, 21]
validation_share: 0
default:
  steps: 300
