"""The NumPy floating-point error handling under which the public functions run."""

import numpy as np

# A decorator. The solver relies on underflow, and tests for non-finite values itself.
with_default_errstate = np.errstate(all="warn", under="ignore")
