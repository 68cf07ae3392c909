"""Tables and claim checks computed from stored runs. Nothing here imports torch."""
