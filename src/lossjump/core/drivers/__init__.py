"""The training loop, and the solvers that combine a step with its controllers."""
