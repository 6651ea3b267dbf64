"""Sources that the rank sampler runs."""
