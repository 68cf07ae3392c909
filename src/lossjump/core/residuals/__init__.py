"""Loss terms, collocation points, residual vectors and regularization penalties."""
