"""Kernel compilation, operator fusion and matrix products."""
