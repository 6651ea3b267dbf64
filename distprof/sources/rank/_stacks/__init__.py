"""The parts of stack sampling. All of it runs in the sampler, and none in the application."""
