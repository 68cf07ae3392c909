"""A stage's total loss for first-order and quasi-Newton optimizers, and its grid compression."""

from dataclasses import replace

import torch
from torch import Tensor

from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.chunked_evaluator import ChunkedEvaluator
from lossjump.core.residuals.quadrature import is_compressible
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.core.task import Task

INITIAL_NODE_COUNT = 32  # Gauss nodes on each long axis
CHECK_INTERVAL_EPOCHS = 1000  # between two checks of the node count
_EARLY_CHECK_INTERVAL_EPOCHS = 100  # the same, during the first CHECK_INTERVAL_EPOCHS
# The tolerance for a float64 gradient over the rounding error of a float32 one. It allows for the
# rounding of the nodes themselves, which grows with the size of the grid.
_FLOAT64_TOLERANCE_RATIO = 1e-6


class Objective:
    """The loss of the stage of `task`, at the points that were last sampled.

    Args:
        node_count: The number of Gauss nodes that replace each long grid axis, or None.
        steps: The expected number of gradient evaluations, which decides what is compiled.

    Attributes:
        evaluators: That of the stage's loss, then that of an additional data term if there is one.
        generator: The source of the points.
    """

    def __init__(self, task: Task, node_count: int | None = None, steps: int = 0) -> None:
        self.task, self.node_count = task, node_count
        self.evaluators = [
            ChunkedEvaluator(task, terms, steps)
            for terms in LossTermBuilder(task, node_count).build_term_groups()
        ]
        self.generator = torch.Generator(task.tensor_template.device)
        self._is_stochastic = any(evaluator.is_stochastic for evaluator in self.evaluators)
        self._annealing_factor = task.tensor_template.new_ones(())
        self.begin_epoch(0)
        self.resample_points()

    def begin_epoch(self, epoch: int) -> None:
        """Set the seed and the annealing factor of `epoch`, without synchronizing the device."""
        config, stage = self.task.config, self.task.config.stage
        if self._is_stochastic:
            self.generator.manual_seed(derive_stream_seed(config.seed, "points", stage.loss, epoch))
        if stage.anneal != 1:
            self._annealing_factor.fill_(stage.anneal ** (epoch / stage.epochs))

    def resample_points(self) -> None:
        """Sample the points of each stochastic term from `generator`."""
        for evaluator in self.evaluators:
            evaluator.resample_points(self.generator)

    def compute_gradient(self, parameters: Tensor, with_loss: bool = False) -> Tensor:
        """Return the loss's gradient at `parameters`, followed by the loss if `with_loss`."""
        gradient = self.evaluators[0].compute_gradient(parameters, with_loss)
        for evaluator in self.evaluators[1:]:
            gradient += self._annealing_factor * evaluator.compute_gradient(parameters, with_loss)
        return gradient


class AdaptiveGaussQuadrature:
    """Selects how many Gauss nodes replace each long axis of the fixed grid of `task`."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._objectives: dict[tuple[int | None, torch.dtype], Objective] = {}

    @staticmethod
    def is_applicable(task: Task) -> bool:
        """Return whether `task` allows compression, and trains on a long grid axis on a CPU."""
        stage, grid = task.config.stage, task.config.grid
        uses_grid = stage.loss == "data" or stage.sampling == "grid"
        has_long_axis = grid is not None and is_compressible(max(grid.values()), INITIAL_NODE_COUNT)
        return stage.compress and uses_grid and has_long_axis and not task.tensor_template.is_cuda

    @staticmethod
    def is_check_due(epoch: int) -> bool:
        """Return whether the node count is checked at `epoch`."""
        # The network changes fastest at the start.
        is_early = epoch < CHECK_INTERVAL_EPOCHS
        return epoch % (_EARLY_CHECK_INTERVAL_EPOCHS if is_early else CHECK_INTERVAL_EPOCHS) == 0

    def select_node_count(self, parameters: Tensor, node_count: int) -> int | None:
        """Double `node_count` until the gradient at `parameters` matches that of the full grid.

        The tolerance is the rounding error of the full grid's gradient. It must be met with a
        quarter fewer nodes, which allows for the network to change before the next check.

        Returns:
            The node count, or None if the full grid is needed.
        """
        assert self._task.config.grid is not None
        reference = self._compute_gradient(parameters.double(), None)
        tolerance = (self._compute_gradient(parameters.float(), None) - reference).norm()
        if parameters.dtype == torch.float64:
            tolerance *= _FLOAT64_TOLERANCE_RATIO
        while is_compressible(max(self._task.config.grid.values()), node_count):
            gradient = self._compute_gradient(parameters.double(), node_count * 3 // 4)
            if (gradient - reference).norm() <= tolerance:
                return node_count
            node_count *= 2
        return None

    def _compute_gradient(self, parameters: Tensor, node_count: int | None) -> Tensor:
        key = node_count, parameters.dtype
        if key not in self._objectives:
            task = self._task
            if parameters.dtype != task.tensor_template.dtype:
                task = replace(task, tensor_template=parameters[:0], compile=False)
            self._objectives[key] = Objective(task, node_count)
        return self._objectives[key].compute_gradient(parameters)
