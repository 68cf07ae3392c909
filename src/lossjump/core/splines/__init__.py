"""Least-squares collocation on adaptive splines, for solutions that one network cannot hold."""
