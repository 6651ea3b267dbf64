"""Tests that need a real NVIDIA GPU, nvcc and Open MPI. Without a GPU they skip, in CI too."""
