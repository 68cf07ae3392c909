"""Solvers for a module whose residual is a Python function, and the choice between them."""
