"""Jump ratios, spectra and plotting components, computed from arrays and DataFrames.

This package reads no stored run and does not import torch, so the API, the paper's workflow and
a study can all use it.
"""
