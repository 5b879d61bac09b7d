# A rehearsal: a few steps of every stage of the paper preset, on generated data. Its scores are meaningless.
network: paper
stride_factor: 2
validation_share: 0
strides: [2, 3]
subsets: [2]
paper: {slab: [64, 64, 6], width: 2, steps: 1, batch_size: 1}
default: {width: 4, steps: 2}
tracking: {project: dotseg-tiny}
