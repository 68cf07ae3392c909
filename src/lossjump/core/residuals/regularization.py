"""The two penalties that prevent the loss jump: a proximal term and a data term.

With L the model loss, u the network and u0 the network at the switch, a step minimizes

    L(u) + L mean((u - u0)^2) / R^2 + c L mean((u - data)^2) / D,

where the factors L, and the mean squared misfit D on validation rows, are those before the step.
For a linear equation, the first two terms are minimal at the error (1 + R^2 P / L)^-1 times that of
u0, with P >= 0. So as L falls, every mode of the error shrinks, and none grows to lower another.
Both penalties vanish with L, unless the data are as accurate as the equations' solution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import is_underdetermined, needs_data
from lossjump.core.residuals.adaptive_sampling import (
    CandidateSet,
    compact_batch,
    count_drawn_points,
)
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.residuals.observations import Observations
from lossjump.core.residuals.system import DataResiduals
from lossjump.core.residuals.transfers import read_tensors, upload_values
from lossjump.core.task import Task

MIN_ACTIVE_WEIGHT = 1e-5  # a penalty with less weight gets no rows
MIN_REQUIRED_DATA_WEIGHT = 1e-3  # applies where only the data determine the solution or constants
MAX_DATA_WEIGHT = 1e4
MAX_MISFIT_ROWS = 2000  # on which D is evaluated
# With frozen estimates, the data term is dropped once L is under this fraction of D.
DATA_RELEASE_LOSS_RATIO = 0.3
RADIUS_MISFIT_RATIO = 0.1  # the initial R^2 / D
UNOBSERVED_MISFIT = 1.0  # D of a field that the data lack
NO_DATA_MISFIT_LOSS_RATIO = 3e-4  # D / min(L, 1) when there are no data
MIN_MISFIT, MIN_RADIUS_SQUARED = 1e-30, 1e-28


@dataclass
class RegularizerState:
    """The parameters of u0, and whether the estimates were final at the switch."""

    reference_parameters: Tensor
    has_final_estimates: bool = False


def skips_joint_phase(problem: PDE) -> bool:
    """Return whether the estimates of `problem` are frozen from the start, with no data term.

    A fit to an observed definition says nothing about the fields. If they must follow it, they
    can do so by driving a constant far from its optimum.
    """
    has_estimates = bool(problem.observed_definitions) and needs_data(problem)
    return has_estimates and not is_underdetermined(problem)


class ProximalRegularizer:
    """Computes the weights and the residual rows of the two penalties for `task`.

    Attributes:
        state: The part that is saved with the run.
        is_underdetermined: Whether the conditions are too few to determine the solution.
        observations: The rows of the data term, or None if there is no such term.
        misfit: D for each field, or NaN for one that is not observed.
        weights: The factor of each field's mean square in the proximal term and in the data term,
            (2, fields). It is on the host.
    """

    def __init__(self, task: Task, state: RegularizerState) -> None:
        self._task, self.state, stage, data = task, state, task.config.stage, task.data
        self.is_underdetermined = is_underdetermined(task.problem)
        self._skips_joint_phase = skips_joint_phase(task.problem)
        self._evaluator = task.create_evaluator(VALUE_JETS)
        is_guarded = stage.optimizer == "guarded"
        self._has_proximal_term = is_guarded and "guard" not in stage.without
        has_data_term = (
            needs_data(task.problem)
            or stage.weights.data
            or (is_guarded and not task.config.grid and "data" not in stage.without)
        )
        self.observations = self._validation = None
        if has_data_term and len(data.measured):
            splits = [data.training, *filter(None, [data.held_out])]
            rows = ObservationTable(
                np.vstack([s.points for s in splits]), np.vstack([s.values for s in splits])
            )
            rows = data.measured if self.is_underdetermined else rows
            self.observations = Observations.from_rows(task, rows)
            validation_rows = (data.validation or data.training).subsample_rows(MAX_MISFIT_ROWS)
            self._validation = Observations.from_rows(task, validation_rows)
        self.weights = torch.zeros(2, len(task.problem.fields), dtype=task.tensor_template.dtype)
        self.misfit = task.tensor_template.new_full((len(task.problem.fields),), torch.nan)

    def update_weights(
        self, parameters: Tensor, loss: Tensor, settings: ObjectiveSettings
    ) -> ObjectiveSettings:
        """Compute `misfit` and `weights` at `parameters`, whose model loss is the scalar `loss`.

        While the estimates are frozen, the solution must follow from the equations alone, so both
        penalties are dropped as soon as possible. If they were final from the start, the proximal
        term stays, and there is no data term.

        Returns:
            `settings`, with the initial R^2 if it had none.
        """
        is_frozen, data_weight = settings.are_estimates_frozen, torch.zeros_like(self.misfit)
        if self._validation and self.observations:
            training = self.observations.select_rows(slice(MAX_MISFIT_ROWS))
            misfits = (
                rows.apply_robust_weights(parameters)[1] for rows in (self._validation, training)
            )
            self.misfit = torch.fmax(*misfits) + MIN_MISFIT
            factor = settings.data_weight_factor
            weight = (factor * loss * self.misfit.reciprocal()).nan_to_num(0.0)
            if is_frozen:
                is_released = weight.max() <= DATA_RELEASE_LOSS_RATIO * factor
                weight *= ~is_released & (
                    not (self.state.has_final_estimates or self._skips_joint_phase)
                )
            is_required = self.is_underdetermined or (
                bool(self._task.problem.unknowns) and not is_frozen
            )
            weight = weight.clamp(MIN_REQUIRED_DATA_WEIGHT * is_required, MAX_DATA_WEIGHT)
            data_weight[:] = self._task.config.stage.weights.data or weight
        if not settings.proximal_radius_squared:
            initial_radius = self._initialize_radius(float(loss))
            settings = replace(settings, proximal_radius_squared=initial_radius)
        radius_squared = upload_values(settings.proximal_radius_squared, parameters)
        has_proximal_term = self._has_proximal_term and (
            self.state.has_final_estimates or not is_frozen
        )
        proximal_weight = has_proximal_term * loss * radius_squared.reciprocal()
        self.weights = torch.stack([proximal_weight, data_weight]).cpu()
        return settings

    def sample_penalties(
        self,
        parameters: Tensor,
        candidates: CandidateSet,
        sizes: Sequence[int],
        generator: torch.Generator,
    ) -> list[list[DataResiduals]]:
        """Return an independent sample of the penalties for each size in `sizes`.

        A sample is the data term on 2 size rows, then the proximal term on size `candidates`. A
        term with a negligible weight is left out. `parameters` sets the data's robust weights, and
        `generator` draws the rows and points.
        """
        weights = self.weights.where(self.weights > MIN_ACTIVE_WEIGHT, 0.0)
        proximal_scale, data_scale = upload_values(weights.tolist(), parameters).sqrt()[..., None]
        has_proximal_rows, has_data_rows = (weights > 0).tolist()
        data_terms, drawn_batches = [], []
        for size in sizes:
            if self.observations and any(has_data_rows):
                sample = self.observations.sample_rows(2 * size, generator)
                residuals = sample.apply_robust_weights(parameters)[0]
                data_terms.append(replace(residuals, scale=data_scale * residuals.scale))
            if any(has_proximal_rows):
                drawn_batches.append(candidates.draw_points(size, generator))
        counts = read_tensors(
            [term.scale.count_nonzero(1) for term in data_terms]
            + [count_drawn_points(batch) for batch in drawn_batches]
        )
        penalties: list[list[DataResiduals]] = [[] for _ in sizes]
        for index, term in enumerate(data_terms):
            penalties[index].append(replace(term, row_counts=counts.pop(0)))
        for index, drawn in enumerate(drawn_batches):
            batch = compact_batch(drawn, counts.pop(0))
            row_counts = [has_rows * batch.shape[1] for has_rows in has_proximal_rows]
            penalties[index].append(self._create_proximal_term(batch, proximal_scale, row_counts))
        return penalties

    def _create_proximal_term(
        self, batch: Tensor, field_scale: Tensor, row_counts: Sequence[int]
    ) -> DataResiduals:
        points = batch[: len(self._task.problem.axes)]
        return DataResiduals(
            evaluator=self._evaluator,
            points=points,
            targets=self._evaluator.forward(self.state.reference_parameters, points)[0][:, 0],
            scale=field_scale * batch[-1].sqrt(),
            constant_count=len(self._task.problem.unknowns),
            row_counts=row_counts,
        )

    def _initialize_radius(self, loss: float) -> tuple[float, ...]:
        default_misfit = NO_DATA_MISFIT_LOSS_RATIO * min(loss, 1.0)
        misfit = self.misfit.nan_to_num(UNOBSERVED_MISFIT if self.observations else default_misfit)
        # An observed definition follows from the fields, not from its fit at the sensors.
        problem = self._task.problem
        misfit[[problem.fields.index(name) for name in problem.observed_definitions]] = torch.inf
        return tuple((RADIUS_MISFIT_RATIO * misfit).clamp(min=MIN_RADIUS_SQUARED).tolist())
