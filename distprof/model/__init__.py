"""A capture, read as one job on one clock."""
