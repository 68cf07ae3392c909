"""A deterministic measure of the spline solver's cost, so that runs are reproducible."""

from dataclasses import dataclass

# The cost of each kind of operation, in units of about a second on one slow core.
CALL_COST = 1e-4  # the fixed cost of one term's product with a vector
ENTRY_COST = 2e-9  # of reading and writing one array entry
FLOP_COST = 1e-10  # of one floating-point operation in a matrix product


class WorkLimitError(Exception):
    """A solve would exceed its limit on work or memory."""


@dataclass
class WorkCounter:
    """The work so far, `total`, which may not exceed `limit`."""

    limit: float
    total: float = 0.0

    def add_work(self, calls: float = 0, entries: float = 0, flops: float = 0) -> None:
        """Count operations that are about to run.

        Raises:
            WorkLimitError: They would exceed the limit.
        """
        total = self.total + CALL_COST * calls + ENTRY_COST * entries + FLOP_COST * flops
        if total > self.limit:
            raise WorkLimitError
        self.total = total
