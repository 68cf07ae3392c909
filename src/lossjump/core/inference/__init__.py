"""Parameter estimation, noise models, covariance, lack-of-fit tests and the verdict, in NumPy."""
