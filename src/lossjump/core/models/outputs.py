"""The outputs of any `Model`, its fields and definitions, and their response to perturbations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.definitions import Definitions
from lossjump.core.models.jets import plan_jets
from lossjump.core.models.model import Model
from lossjump.core.pde.formula import Formula, evaluate_formula
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.core.pde.units import Units

type Scope = dict[str, Any]  # the value of each symbol, by name

_CHUNK_SIZE = 3000  # points
_DIFFERENCE_STEP = 1e-7  # the largest change of a parameter in a finite difference
_INTERFACE_MARGIN = 1e-9  # in the network's units
# Each differentiation is assumed to multiply the solver's error by this, in the network's units.
ERROR_WAVENUMBER = 10.0


class OutputEvaluator:
    """Evaluates the fields of `model` and the `definitions`, in the user's units.

    Args:
        problem: Gives the names of the axes, the fields and the fitted constants.
        units: The maps between the user's units and those of `model`.
        parameters: The model's weights, then the fitted constants, in the network's units.

    Attributes:
        names: The outputs: each field that is not an observed definition, then each definition.
    """

    def __init__(
        self,
        problem: PDE,
        definitions: Definitions,
        model: Model,
        units: Units,
        parameters: Tensor,
    ) -> None:
        self._problem, self._units, self._parameters = problem, units, parameters
        self._level_sets, self._weight_count = definitions.interface_level_sets, model.size
        fields = {name: Derivative(index, ()) for index, name in enumerate(problem.fields)}
        self._derivatives = fields | definitions.derivatives
        self._formulas: dict[str, Formula] = {
            name: name for name in fields if name not in definitions.formulas
        }
        self._formulas |= definitions.formulas
        self.names = tuple(self._formulas)
        # With one derivative in each expression, no two share a channel.
        symbols = [problem.get_symbol(*derivative) for derivative in self._derivatives.values()]
        jets = plan_jets(problem, symbols)[0]
        self._channels = {operator[0][0]: index for index, operator in enumerate(jets.channels)}
        self._evaluator = model.create_evaluator(jets, parameters)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return the outputs at `points`, (n, axes), as (n, outputs). NaN where one is not real."""
        return np.concatenate(
            [
                self._apply_formulas(self._build_scope(self._parameters, chunk))
                for chunk in self.split_points(points)
            ]
        )

    def split_points(self, points: np.ndarray) -> list[np.ndarray]:
        """Return `points` in chunks that the other methods can take in bounded memory."""
        return np.array_split(points, len(points) // _CHUNK_SIZE + 1)

    def differentiate(self, points: np.ndarray, directions: Tensor) -> np.ndarray:
        """Return the outputs' derivatives at `points`, (n, outputs, q).

        They are forward differences along the columns of `directions`, (parameters, q).
        """
        values = self._apply_formulas(self._build_scope(self._parameters, points))
        derivatives = np.zeros((*values.shape, directions.shape[1]))
        for index, direction in enumerate(directions.T):
            step = _DIFFERENCE_STEP / (float(direction.abs().max()) or 1.0)
            scope = self._build_scope(self._parameters + step * direction, points)
            derivatives[..., index] = (self._apply_formulas(scope) - values) / step
        return derivatives

    def propagate_errors(
        self, points: np.ndarray, field_errors: Sequence[float], gauge_fields: Sequence[int]
    ) -> np.ndarray:
        """Return the variance that the solver's error causes in the outputs, (n, outputs).

        It is NaN for an output that depends on an error that is NaN, or on a gauge field's level.

        Args:
            points: Shape (n, axes).
            field_errors: Each field's RMS error, in the network's units.
            gauge_fields: The indices of the fields that are defined only up to a constant.
        """
        scope = self._build_scope(self._parameters, points)
        values = self._apply_formulas(scope)
        variance = np.zeros_like(values)
        for name, (field, multi_index) in self._derivatives.items():
            error = field_errors[field] * ERROR_WAVENUMBER ** len(multi_index)
            error = math.nan if field in gauge_fields and not multi_index else error
            perturbed = scope[name] + error * self._get_scale(field, multi_index)
            variance += (self._apply_formulas(scope | {name: perturbed}) - values) ** 2
        return variance

    def _get_scale(self, field: int, multi_index: tuple[int, ...]) -> float:
        """Return the value in the user's units of a derivative that is 1 in the network's."""
        units = self._units
        return units.fields.scale[field] / math.prod(units.axes.scale[axis] for axis in multi_index)

    def _build_scope(self, parameters: Tensor, points: np.ndarray) -> Scope:
        """Return the axes, fitted constants and derivatives at `points`, for these `parameters`."""
        units, points = self._units, self._move_off_interfaces(points)
        scaled_points = parameters.new_tensor(units.axes.normalize(points).T.copy())
        with torch.no_grad():
            outputs = self._evaluator.forward(parameters, scaled_points)[0].cpu().numpy()
        constants = units.unknowns.denormalize(parameters[self._weight_count :].cpu().numpy())
        scope: Scope = self._problem.split_coordinates(points)
        for name, value in zip(self._problem.unknowns, constants, strict=True):
            scope[name] = np.full(len(points), value)
        for name, (field, multi_index) in self._derivatives.items():
            shift = 0.0 if multi_index else units.fields.shift[field]
            scale = self._get_scale(field, multi_index)
            scope[name] = shift + scale * outputs[field, self._channels[multi_index]]
        return scope

    def _move_off_interfaces(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, with those on an interface moved just to its negative side.

        Otherwise rounding could pair one side's coefficient with the other side's derivative.
        """
        for level_set in self._level_sets:
            for step in np.diag(_INTERFACE_MARGIN * np.array(self._units.axes.scale)):
                above, below = (
                    evaluate_formula(level_set, self._problem.split_coordinates(each)) > 0
                    for each in (points + step, points - step)
                )
                points = points + np.outer(below.astype(float) - above, step)
        return points

    def _apply_formulas(self, scope: Scope) -> np.ndarray:
        point_count = len(scope[self._problem.axes[0]])
        with np.errstate(all="ignore"):
            columns = [evaluate_formula(formula, scope) for formula in self._formulas.values()]
        return np.column_stack([np.broadcast_to(column, point_count) for column in columns])
