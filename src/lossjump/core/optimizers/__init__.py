"""Single optimization steps: Adam, gradient descent, L-BFGS and Levenberg-Marquardt."""
