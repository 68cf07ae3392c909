"""Levenberg-Marquardt on the equations, with the controllers that act between its steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control import actions
from lossjump.core.control.actions import Action, FitStatus, Refinement
from lossjump.core.control.controller import Controller, StepInfo
from lossjump.core.control.error_estimate import REVIEW_INTERVAL, ErrorEstimator
from lossjump.core.control.estimation_schedule import EstimationSchedule
from lossjump.core.control.feature_sampling import FeatureSampling
from lossjump.core.control.reference_error import ErrorTarget, ReferenceErrorEstimator
from lossjump.core.control.refinement_schedule import RefinementSchedule
from lossjump.core.control.regularization_schedule import RegularizationSchedule
from lossjump.core.control.sample_growth import SampleGrowth
from lossjump.core.control.stopping_criterion import StoppingCriterion
from lossjump.core.drivers.forward_model import NetworkForwardModel
from lossjump.core.drivers.least_squares import LeastSquaresSolver
from lossjump.core.drivers.refinement import LinearizedRefinement
from lossjump.core.inference.best_fit import SearchResult
from lossjump.core.inference.estimator import ParameterEstimator
from lossjump.core.linalg.matching_pursuit import select_wave_vectors
from lossjump.core.models.layout import ParameterLayout
from lossjump.core.models.model import SupportsLinearization
from lossjump.core.optimizers.levenberg_marquardt import LinearizedProblem, LMStep
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.residuals.pde_objective import PDEObjective, SamplerState
from lossjump.core.residuals.regularization import RegularizerState, skips_joint_phase
from lossjump.core.residuals.transfers import upload_values
from lossjump.core.serialization import restore_state, serialize_state
from lossjump.core.task import Task

# Against a reference, an error that too few points hide cannot pass, so the run starts with fewer.
REFERENCE_SAMPLE_FACTOR = 0.5


class PDEResidualSolver(LeastSquaresSolver):
    """Minimizes the residuals of the problem in `task`, from `parameters`.

    Args:
        saved: A `state_dict()`, or empty.
        extra_controllers: Run after each step, before the solver's own.
        search: The search that gave the constants in `parameters`, if any. There is then no joint
            phase and, if it is accurate, no further estimation.

    Attributes:
        layout: Which parameters are estimated.
        objective: Samples each step's residual systems.
        error_estimator: Updated at each review.
        fit_status: The result of the last iteration of parameter estimation.
        controllers: In the order in which they run.
    """

    def __init__(
        self,
        task: Task,
        parameters: Tensor,
        saved: Mapping[str, Any],
        extra_controllers: Sequence[Controller] = (),
        search: SearchResult | None = None,
    ) -> None:
        super().__init__(task, parameters, saved)
        search = search or SearchResult()

        def restore_component[State](name: str, initial: State) -> State:
            return restore_state(initial, saved.get(name), parameters)

        self.layout = ParameterLayout.from_model(task.network, task.problem)
        self.error_estimator = _create_error_estimator(task, parameters, search)
        settings = ObjectiveSettings(
            are_estimates_frozen=search.minima is not None or skips_joint_phase(task.problem)
        )
        if self.has_reference and self.has_error_control:
            # The network has as far to move as its error is large.
            self.error_estimator.update_estimate(parameters, mean_residual=0.0)
            radius_squared = tuple((self.error_estimator.estimate.errors**2).tolist())
            settings = replace(
                settings,
                sample_factor=REFERENCE_SAMPLE_FACTOR,
                proximal_radius_squared=radius_squared,
            )
        self.objective = PDEObjective(
            task,
            restore_component("objective", settings),
            restore_component(
                "regularizer", RegularizerState(parameters.clone(), search.is_accurate)
            ),
            restore_component("sampler", SamplerState()),
        )
        self.error_estimator.state = restore_component("error", self.error_estimator.state)
        self._has_estimates = bool(self.layout.estimated_indices)
        has_data = bool(self.objective.regularizer.observations)
        self._is_fitting = self._has_estimates and has_data and not search.is_accurate
        status = FitStatus(step_length=math.inf if self._is_fitting else 0)
        if search.is_accurate and search.row_weights is not None:
            weight = search.row_weights @ np.square(task.units.fields.scale)
            status = FitStatus(data_error=float(weight**-0.5))
        self.fit_status = restore_component("fit", status)
        self._refinement = self._create_refinement_schedule()
        self.controllers = [*extra_controllers, *self._create_controllers()]
        for controller in self.controllers:
            controller.state = restore_component(type(controller).__name__, controller.state)

    @property
    def has_error_control(self) -> bool:
        """Whether the stage has a tolerance, and new points on which to test it."""
        stage = self.task.config.stage
        return bool(stage.tolerance) and stage.sampling == "fresh"

    @property
    def has_reference(self) -> bool:
        """Whether the error estimate is the true error, against a classical solution."""
        return isinstance(self.error_estimator, ReferenceErrorEstimator)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each component and controller by its name."""
        states = {
            "objective": self.objective.settings,
            "regularizer": self.objective.regularizer.state,
            "sampler": self.objective.sampler_state,
            "error": self.error_estimator.state,
            "fit": self.fit_status,
            **{type(controller).__name__: controller.state for controller in self.controllers},
        }
        return super().state_dict() | {name: serialize_state(each) for name, each in states.items()}

    def linearize(
        self, epoch: int, max_bytes: float = math.inf, freeze_estimates: bool = False
    ) -> LinearizedProblem:
        """Return the problem of step number `epoch`, which may take `max_bytes` of memory.

        With `freeze_estimates`, only the weights are free, in the joint phase too.
        """
        batches = self.objective.sample_batches(self.parameters, self._create_generator(epoch))
        damping_scale = None
        if self._has_estimates:
            damping_scale = self.parameters.new_ones(self.layout.weight_count)
            if not (freeze_estimates or self.objective.settings.are_estimates_frozen):
                estimate_scale = upload_values(self.layout.compute_damping_scale(), self.parameters)
                damping_scale = torch.cat([damping_scale, estimate_scale])
        return LinearizedProblem(batches, self.parameters, damping_scale, max_bytes)

    def finalize(self, epoch: int) -> bool:
        """Refine a run that has used its `epoch` steps; return whether it changed."""
        if self.termination or not self._refinement:
            return False
        if refinement := self._refinement.finalize(epoch, self.error_estimator.estimate):
            self._apply_action(refinement)
        return refinement is not None

    def _create_controllers(self) -> list[Controller]:
        stage, regularizer = self.task.config.stage, self.objective.regularizer
        is_guarded, controllers = stage.optimizer == "guarded", list[Controller]()
        if is_guarded or regularizer.observations:
            controllers.append(RegularizationSchedule(self._get_weights, self._can_relax_data))
        if self.has_error_control:
            controllers.append(FeatureSampling(self.objective.sampler.find_worst_feature))
        if self._is_fitting:
            controllers.append(self._create_estimation_schedule())
        growth = SampleGrowth(stage.points.growth, regularizer.is_underdetermined)
        controllers.append(growth)
        if stage.tolerance:
            controllers.append(StoppingCriterion(stage.tolerance, growth.can_grow))
        if stage.tolerance and isinstance(self.error_estimator, ReferenceErrorEstimator):
            errors = self.error_estimator.reference_errors
            controllers.append(ErrorTarget(errors, self.layout.constant_count))
        if self._refinement:
            controllers.append(self._refinement)
        if is_guarded:
            self.enrichment.state.steps_until_search = self.enrichment.options.short_interval
        return [*controllers, self.enrichment]

    def _create_estimation_schedule(self) -> EstimationSchedule:
        def create_forward_model(info: StepInfo) -> NetworkForwardModel:
            return NetworkForwardModel(
                self.task,
                info.step.problem,
                info.parameters,
                info.step.next_damping,
                self.objective.regularizer.is_underdetermined,
                info.error.errors,
            )

        return EstimationSchedule(
            ParameterEstimator(self.task.original_problem, self.task.data.measured),
            np.array(self.task.units.fields.scale),
            get_estimates=lambda parameters: parameters[self.layout.estimated],
            get_regularizer=lambda: self.objective.regularizer,
            create_forward_model=create_forward_model,
        )

    def _create_refinement_schedule(self) -> RefinementSchedule | None:
        def run_refinement(epoch: int, abort_error_ratio: float) -> Refinement:
            refinement = LinearizedRefinement(
                self.task, self.parameters, self.objective, self.error_estimator.state
            )
            return refinement.run(epoch, abort_error_ratio)

        stage = self.task.config.stage
        # Without damping, a solution that depends on the data would fit their noise.
        depends_on_data = self._has_estimates or self.objective.regularizer.is_underdetermined
        if depends_on_data or "polish" in stage.without or not self.has_error_control:
            return None
        if not isinstance(self.task.network, SupportsLinearization):
            return None
        return RefinementSchedule(stage.tolerance, run_refinement)

    def _get_weights(self) -> Tensor:
        return self.objective.regularizer.weights

    def _can_relax_data(self) -> bool:
        is_joint_phase = self._is_fitting and not self.objective.settings.are_estimates_frozen
        return self.enrichment.is_exhausted and not is_joint_phase

    def _run_controllers(self, epoch: int, step: LMStep) -> None:
        self.objective.keep_candidates()
        if bounds := self.task.problem.bounds:
            self.parameters = self.parameters.clone()
            self.parameters[self.layout.constants].clamp_(*upload_values(bounds, self.parameters).T)
        is_review = (epoch + 1) % REVIEW_INTERVAL == 0
        if self.has_reference:
            self.error_estimator.update_estimate(self.parameters, mean_residual=0.0)
        elif is_review:
            mean_residual = step.problem.validation.loss.compute_mean_absolute(self.parameters)
            self.error_estimator.update_estimate(self.parameters, mean_residual)
        info = self._create_step_info(epoch, step, is_review)
        for controller in self.controllers:
            if requested := controller.update(info):
                for action in requested:
                    self._apply_action(action)
                info = self._create_step_info(epoch, step, is_review)

    def _create_step_info(self, epoch: int, step: LMStep, is_review: bool) -> StepInfo:
        return StepInfo(
            index=epoch,
            step=step,
            parameters=self.parameters,
            losses=self.state.losses,
            objective=self.objective.settings,
            error=self.error_estimator.estimate,
            fit=self.fit_status,
            is_review_step=is_review and bool(self.state.losses),
            termination=self.termination,
        )

    def _apply_action(self, action: Action) -> None:
        match action:
            case actions.ChangeObjective(settings):
                self.objective.apply_settings(settings)
            case actions.TruncateLosses(count):
                self.state.losses = self.state.losses[-count:] if count else ()
            case actions.SetParameters(parameters):
                self.parameters, self.method.state.previous_step = parameters, None
                self.error_estimator.reset_reference(parameters)
            case actions.AddWaves(vectors):
                state, model = self.objective.regularizer.state, self._get_wave_model()
                _, state.reference_parameters = model.with_waves(
                    state.reference_parameters, vectors
                )
                self._add_waves(vectors)
            case actions.ReportResidual(mean_residual):
                estimator = self.error_estimator
                estimator.state = replace(estimator.state, mean_residual=mean_residual)
            case FitStatus():
                self.fit_status = action
            case Refinement():
                self._accept_refinement(action)
            case actions.Terminate(reason):
                self.state.termination = reason.value
            case _:
                assert_never(action)

    def _accept_refinement(self, refinement: Refinement) -> None:
        self.objective.regularizer.state.reference_parameters = self.parameters
        self.objective.sampler_state.candidates = ()
        self.parameters, self.error_estimator.state = refinement.parameters, refinement.error_state
        # The diagnostics need the absolute damping that the steps had.
        self.method.state.relative_damping *= refinement.loss_reduction
        self.method.state.previous_step = None
        self._set_task(replace(self.task, network=refinement.model))

    def _search_waves(self, step: LMStep) -> list[Tensor]:
        model, systems = self._get_wave_model(), (step.problem.training, step.problem.validation)
        limits = self.parameters.new_full((2, len(self.task.problem.axes)), math.inf)
        options = step.next_damping, limits
        vectors = select_wave_vectors(model, *systems, self.parameters, *options)
        if vectors or step.problem.training.regularization_terms:
            return vectors
        # An MLP that meets a condition and then decays hides the wave that should propagate it.
        parameters = model.remove_mlp_output(self.parameters)
        return select_wave_vectors(
            model, *systems, parameters, *options, oscillatory_only=True, refit=True
        )

    def _set_task(self, task: Task) -> None:
        self.task = self.error_estimator.task = task
        self.layout = ParameterLayout.from_model(task.network, task.problem)
        self.objective.set_task(task)


def _create_error_estimator(task: Task, parameters: Tensor, search: SearchResult) -> ErrorEstimator:
    if not search.is_accurate or search.reference is None or search.reference_error is None:
        return ErrorEstimator(task, parameters)
    units = task.units.fields
    errors = search.reference_error / np.abs(units.scale)
    return ReferenceErrorEstimator(task, parameters, units.normalize(search.reference), errors)
