"""Sources of the GPU sampler. A node has one for each set of GPUs that its ranks can see."""
