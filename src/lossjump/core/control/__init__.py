"""The rules that act between two Levenberg-Marquardt steps, one controller in each file."""
