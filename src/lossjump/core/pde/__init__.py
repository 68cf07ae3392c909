"""Symbolic PDEs, their regions and their nondimensionalization. No module here imports torch."""
