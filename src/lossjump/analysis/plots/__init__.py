"""The plot style and the components from which figures are built."""
