# The paper's experiment, for GPUs. Its strides count pixels down-sampled by 2, and it holds no scan out.
network: paper
stride_factor: 2
validation_share: 0
