"""The content-addressed store of runs: their keys, their entries and their files."""
