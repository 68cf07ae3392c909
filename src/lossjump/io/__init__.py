"""Reads and validates problem files, data files and checkpoints, and exports trained models."""
