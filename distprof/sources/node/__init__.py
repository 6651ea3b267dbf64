"""Sources that the node sampler runs."""
