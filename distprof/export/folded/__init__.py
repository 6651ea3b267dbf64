"""Folded stacks, as flame-graph tools read them."""
