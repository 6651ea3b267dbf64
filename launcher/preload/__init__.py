"""The product's C, and what builds it."""
