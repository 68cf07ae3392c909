"""A stage's loss as a list of weighted terms. Equation numbers are those of the paper."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
import sympy
from torch import Tensor

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.expressions import make_symbol, parse_number
from lossjump.core.pde.grids import make_cartesian_grid, make_grid_axes
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.structure import find_poisson_source
from lossjump.core.residuals.collocation import CollocationBuilder, compute_region_fractions
from lossjump.core.residuals.quadrature import compute_gauss_rule
from lossjump.core.residuals.sampling import FixedSampler, MinibatchSampler, Sampler, make_batch
from lossjump.core.task import Task

POINTS_PER_LINE = 128  # points along x in each line of the frequency-weighted residual
_MAX_SINGLE_LINE_POINTS = 1024  # the same for a problem with one axis, which has only one line
_CEILING_TOLERANCE = 1e-9  # keeps rounding error from adding a point to an integer count


@dataclass(frozen=True)
class LossTerm:
    """weight * the mean over points of the sum of the expressions' squares.

    Attributes:
        name: The term's column in the history. Several terms may have the same name.
        weight: Its multiplier in the loss.
        expressions: The residuals.
        sampler: The source of the points.
        known_columns: The names of a batch's precomputed columns, which follow the coordinates.
        is_paired: Whether a residual is the value at point 2i minus that at point 2i + 1.
        is_squared: False for an energy, whose expressions are averaged without squaring.
        mixing_matrix: A symmetric matrix that multiplies each group of consecutive residuals.
        condition_region: Where the points are sampled, or None for a grid or for data.
    """

    name: str
    weight: float
    expressions: tuple[sympy.Expr, ...]
    sampler: Sampler
    known_columns: tuple[str, ...] = ()
    is_paired: bool = False
    is_squared: bool = True
    mixing_matrix: Tensor | None = None
    condition_region: ConditionRegion | None = None


@dataclass(frozen=True)
class LossTermBuilder:
    """Builds the terms of the stage of `task`.

    With `node_count`, each long grid axis is replaced by a Gauss rule with that many nodes.
    """

    task: Task
    node_count: int | None = None

    def build_term_groups(self) -> list[list[LossTerm]]:
        """Return the stage's terms with nonzero weights, as one list for each forward pass.

        The data term has a list of its own, because it needs no derivatives.
        """
        stage = self.task.config.stage
        if stage.loss == "data":
            return [[self.build_data_term(1.0)]]
        groups = [[term for term in self.build_model_terms() if term.weight]]
        if stage.weights.data:
            groups.append([self.build_data_term(stage.weights.data)])
        return groups

    def build_data_term(self, weight: float) -> LossTerm:
        """Return `weight` times the data loss on the training rows (Eq. 1)."""
        task, batch_size = self.task, self.task.config.stage.points.data
        rows, quadrature_weights = task.data.training, None
        if task.config.grid and self.node_count and len(rows) <= batch_size:
            points, quadrature_weights = self._build_grid()
            rows = ObservationTable(points, task.original_problem.evaluate_solution(points))
        term = self._build_misfit_term("data", weight, rows, quadrature_weights)
        if isinstance(term.sampler, FixedSampler) and len(rows) > batch_size:
            return replace(term, sampler=MinibatchSampler(term.sampler.batch, batch_size))
        return term

    def build_model_terms(self) -> list[LossTerm]:
        """Return the interior, condition and supervised terms of the model loss (Eq. 4).

        The derivative loss (Eq. 2) or the Ritz energy (Eq. 6) replaces the equations' residual if
        it is the stage's loss.
        """
        match self.task.config.stage.loss:
            case "derivative":
                interior_terms = self._build_derivative_terms()
            case "ritz":
                interior_terms = [self._build_energy_term()]
            case _:
                interior_terms = [self._build_residual_term()]
        return [*interior_terms, *self._build_condition_terms(), *self._build_supervised_terms()]

    def _build_residual_term(self) -> LossTerm:
        """Return the equations' term, with sine mode n along x divided by n^frequency_power."""
        problem, stage = self.task.problem, self.task.config.stage
        term = self._build_interior_term("residual", stage.weights.residual, problem.equations)
        if not stage.frequency_power:
            return term
        if len(problem.axes) > 1:
            line_size = POINTS_PER_LINE
            line_count = max(1, stage.points.residual // line_size)
        else:
            line_size, line_count = min(stage.points.residual, _MAX_SINGLE_LINE_POINTS), 1
        # The points form lines of cell centers along x, on which the sine modes are orthogonal.
        centers, modes = (np.arange(line_size) + 0.5) / line_size, np.arange(1.0, line_size + 1)
        sines = np.sin(np.pi * np.outer(centers, modes))
        sines /= np.linalg.norm(sines, axis=0)
        mixing_matrix = (sines * modes**-stage.frequency_power) @ sines.T
        corner, span = np.tile(problem.low, (line_count * line_size, 1)), problem.region.span
        corner[:, 0] += span[0] * np.tile(centers, line_count)
        span[0] = 0
        sampler = CollocationBuilder(self.task, "lines").create_box_sampler(corner, span, line_size)
        return replace(
            term, sampler=sampler, mixing_matrix=self.task.tensor_template.new_tensor(mixing_matrix)
        )

    def _build_derivative_terms(self) -> list[LossTerm]:
        """Return, for each order with a weight, the error in all derivatives of that order."""
        problem = self.task.problem
        assert problem.solution is not None
        terms = []
        for order, weight in enumerate(self.task.config.stage.derivative_weights):
            differences = tuple(
                problem.get_symbol(field, multi_index)
                - differentiate(exact, *(make_symbol(problem.axes[axis]) for axis in multi_index))
                for field, exact in enumerate(problem.solution)
                for multi_index in combinations_with_replacement(range(len(problem.axes)), order)
            )
            if weight:
                terms.append(self._build_interior_term(f"derivative{order}", weight, differences))
        return terms

    def _build_energy_term(self) -> LossTerm:
        """Return mean(|grad u|^2 / 2 + f u), which is minimal where Laplace(u) = f."""
        problem, weight = self.task.problem, self.task.config.stage.weights.residual
        squared_gradient = sum(
            problem.get_symbol(0, (axis,)) ** 2 for axis in range(len(problem.axes))
        )
        energy = squared_gradient / 2 + find_poisson_source(problem) * problem.get_symbol(0)
        # The solution minimizes the energy's integral. A mean over a grid that includes the end
        # points gives them twice their weight, and so rewards a network for being flat there.
        term = self._build_interior_term("energy", weight, (energy,), use_cell_centers=True)
        return replace(term, is_squared=False)

    def _build_condition_terms(self) -> list[LossTerm]:
        """Return a term for each region that has conditions.

        Regions with the same term name divide the stage's points and weight by their measures.
        """
        problem, stage = self.task.problem, self.task.config.stage
        named_regions = self._list_condition_regions()
        fractions = {
            name: iter(
                compute_region_fractions(
                    problem.region, [region for other, region in named_regions if other == name]
                )
            )
            for name, _ in named_regions
        }
        terms = []
        for index, (name, region) in enumerate(named_regions):
            fraction = next(fractions[name])
            setting = "initial" if name == "initial" else "boundary"
            size = math.ceil(getattr(stage.points, setting) * fraction - _CEILING_TOLERANCE)
            weight = getattr(stage.weights, setting) * fraction
            terms.append(self._build_region_term(name, weight, region, size, f"face {index}"))
        return terms

    def _list_condition_regions(self) -> list[tuple[str, ConditionRegion]]:
        """Return the term name and the region of each set of conditions."""
        problem = self.task.problem
        periodic_regions = {region.face[0]: region for region in problem.interfaces if region.face}
        for axis in set(problem.periodic) - periodic_regions.keys():
            periodic_regions[axis] = ConditionRegion(
                fixed_coordinates=((axis, problem.low[axis]),),
                conditions=tuple(problem.get_periodic_symbols(axis)),
                is_paired=True,
            )
        named_regions = [
            ("initial" if problem.is_initial(region) else "boundary", region)
            for region in problem.condition_regions
        ]
        named_regions += [("periodic", periodic_regions[axis]) for axis in problem.periodic]
        named_regions += [("interface", region) for region in problem.interfaces if not region.face]
        return [(name, region) for name, region in named_regions if region.conditions]

    def _build_region_term(
        self, name: str, weight: float, region: ConditionRegion, size: int, stream: str
    ) -> LossTerm:
        collocated = CollocationBuilder(self.task, stream).build_for_region(
            region, size, oversample_layers=name == "residual"
        )
        mixing_matrix = None
        if region.is_paired:
            # Both points of a pair get the difference, so the mean over points is that over pairs.
            mixing_matrix = self.task.tensor_template.new_tensor([[1, -1], [-1, 1]])
        return LossTerm(
            name,
            weight,
            *collocated,
            is_paired=region.is_paired,
            mixing_matrix=mixing_matrix,
            condition_region=region,
        )

    def _build_supervised_terms(self) -> list[LossTerm]:
        """Return the error at the stage's `supervised` points, if it has any."""
        problem, stage = self.task.original_problem, self.task.config.stage
        if not stage.supervised:
            return []
        points = np.array(
            [[parse_number(point[axis]) for axis in problem.axes] for point in stage.supervised]
        )
        rows = ObservationTable(points, problem.evaluate_solution(points))
        return [self._build_misfit_term("supervised", stage.weights.supervised, rows)]

    def _build_misfit_term(
        self,
        name: str,
        weight: float,
        rows: ObservationTable,
        quadrature_weights: np.ndarray | None = None,
    ) -> LossTerm:
        """Return the misfit to `rows`, which are in the user's units. Missing values add 0."""
        rows = self.task.units.normalize_observations(rows)
        differences, columns = [], {}
        for field, values in enumerate(rows.values.T):
            is_observed = np.isfinite(values)
            if is_observed.any():
                value_name, mask_name = f"#value{field}", f"#seen{field}"
                columns[value_name] = np.where(is_observed, values, 0.0)
                differences.append(self.task.problem.get_symbol(field) - make_symbol(value_name))
                if not is_observed.all():
                    columns[mask_name] = is_observed
                    differences[-1] *= make_symbol(mask_name)
        batch = make_batch(
            self.task.tensor_template,
            rows.points,
            *columns.values(),
            quadrature_weights=quadrature_weights,
        )
        return LossTerm(name, weight, tuple(differences), FixedSampler(batch), tuple(columns))

    def _build_interior_term(
        self,
        name: str,
        weight: float,
        expressions: tuple[sympy.Expr, ...],
        use_cell_centers: bool = False,
    ) -> LossTerm:
        task, stage = self.task, self.task.config.stage
        region = ConditionRegion(conditions=expressions)
        if stage.sampling != "grid":
            return self._build_region_term(name, weight, region, stage.points.residual, "interior")
        points, quadrature_weights = self._build_grid(use_cell_centers)
        collocated = CollocationBuilder(task, "interior").build_for_points(
            region, task.units.axes.normalize(points), quadrature_weights
        )
        return LossTerm(name, weight, *collocated)

    def _build_grid(self, use_cell_centers: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the grid's points in the user's units, and their weights or None if all equal."""
        assert self.task.config.grid is not None
        problem = self.task.original_problem
        grid_axes = make_grid_axes(problem, self.task.config.grid, use_cell_centers)
        if not self.node_count or problem.excluded_regions:
            points = make_cartesian_grid(grid_axes)
            return points[problem.contains(points)], None
        rules = [compute_gauss_rule(coordinates, self.node_count) for coordinates in grid_axes]
        nodes, weights = zip(*rules, strict=True)
        return make_cartesian_grid(nodes), make_cartesian_grid(weights).prod(axis=1)
