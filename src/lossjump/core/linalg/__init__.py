"""Jacobian operators, and the linear least-squares problems that are solved with them."""
