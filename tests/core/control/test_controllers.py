"""Each controller on made-up steps, with no training."""

import ast
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lossjump.core import control
from lossjump.core.control.actions import (
    AddWaves,
    FitStatus,
    Refinement,
    ReportResidual,
    SetParameters,
    Terminate,
    TruncateLosses,
)
from lossjump.core.control.basis_enrichment import BasisEnrichment
from lossjump.core.control.controller import StepInfo
from lossjump.core.control.error_estimate import ErrorEstimate
from lossjump.core.control.estimation_schedule import EstimationSchedule
from lossjump.core.control.feature_sampling import FeatureSampling
from lossjump.core.control.loss_history import compute_loss_reduction
from lossjump.core.control.reference_error import ErrorTarget
from lossjump.core.control.refinement_schedule import RefinementSchedule
from lossjump.core.control.regularization_schedule import RegularizationSchedule
from lossjump.core.control.sample_growth import SampleGrowth
from lossjump.core.control.stopping_criterion import StoppingCriterion
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.residuals.system import ResidualSystem
from lossjump.core.residuals.unresolved_features import UnresolvedFeature
from lossjump.core.termination import TerminationReason

CONSTANT_LOSSES = (1.0,) * 100
FALLING_LOSSES = tuple(0.6**index for index in range(100))
CONVERGED, STALLED = Terminate(TerminationReason.CONVERGED), Terminate(TerminationReason.STALLED)


def create_info(error=1e-3, step_bytes=1e6, has_penalties=True, **changes):
    problem = SimpleNamespace(
        loss=1.0,
        training=ResidualSystem(None, [None] * has_penalties),
        linearization=SimpleNamespace(estimate_bytes=lambda factor: factor * step_bytes),
    )
    info = StepInfo(
        index=9,
        step=SimpleNamespace(problem=problem),
        parameters=torch.zeros(3),
        losses=CONSTANT_LOSSES,
        objective=ObjectiveSettings(proximal_radius_squared=(1.0,)),
        error=ErrorEstimate(np.array([error]), np.ones(1), np.ones(1), mean_residual=error),
        fit=FitStatus(),
        is_review_step=True,
        termination=None,
    )
    return replace(info, **changes)


def test_loss_reduction_ignores_a_spike_and_needs_enough_losses():
    assert compute_loss_reduction((8.0,) * 10 + (2.0, 1e9, 2.0), 10) == 4
    assert compute_loss_reduction((8.0,) * 12, 10) == math.inf


def run_regularization_check(weights, loss_ratio, can_relax_data=True, **changes):
    schedule = RegularizationSchedule(
        lambda: torch.tensor(weights)[:, None], lambda: can_relax_data, lambda *_: loss_ratio
    )
    *earlier, last = [schedule.update(create_info(**changes)) for _ in range(4)]
    assert not any(earlier)
    return [(a.settings.proximal_radius_squared[0], a.settings.data_weight_factor) for a in last]


@pytest.mark.parametrize(
    ("weights", "loss_ratio", "changes", "expected"),
    [
        ([0.5, 1.0], 0.5, {}, [(3, 0.3)]),
        ([0.5, 1.0], 0.1, {}, [(10, 0.3)]),
        ([0.5, 1.0], 0.9, {}, []),
        ([5.0, 1.0], 0.9, {}, [(3, 0.3)]),
        ([5.0, 1.0], 0.9, {"losses": FALLING_LOSSES}, []),
        ([0.5, 1.0], 0.1, {"losses": (1.0, 0.1)}, []),
        ([0.5, 1.0], 0.1, {"has_penalties": False}, []),
        ([1e-4, 1.0], 0.1, {}, [(1, 0.03)]),
        ([1e-4, 1.0], 0.1, {"can_relax_data": False}, []),
        ([1e-4, 1.0], 0.1, {"losses": FALLING_LOSSES}, []),
    ],
)
def test_regularization_relaxes_proximal_term_before_data(weights, loss_ratio, changes, expected):
    assert run_regularization_check(weights, loss_ratio, **changes) == expected


@pytest.mark.parametrize(
    ("size", "indicator", "is_added"),
    [(0.02, 0.02, True), (0.005, 1.0, False), (0.02, 1e-3, False)],
)
def test_feature_sampling_needs_a_large_residual_and_error(size, indicator, is_added):
    feature = UnresolvedFeature(size, indicator, [0.5], 2, batch := torch.ones(2, 4))
    actions = FeatureSampling(lambda parameters: feature).update(create_info())
    assert actions[1:] == [ReportResidual(size), TruncateLosses(0)] * is_added
    assert not is_added or actions[0].settings.feature_batches == ((2, batch),)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 1.42),
        ({"objective": ObjectiveSettings(sample_factor=3.5)}, 4),
        ({"objective": ObjectiveSettings(sample_factor=4)}, None),
        ({"losses": FALLING_LOSSES}, None),
        ({"is_review_step": False}, None),
        ({"step_bytes": 3e9}, None),
        ({"fit": FitStatus(data_error=0.01)}, None),
    ],
)
def test_sample_growth_respects_progress_memory_and_noise(changes, expected):
    actions = SampleGrowth(4, is_underdetermined=True).update(create_info(**changes))
    assert (actions[0].settings.sample_factor if actions else None) == expected


@pytest.mark.parametrize(
    ("changes", "can_add_samples", "expected"),
    [
        ({"error": 1e-7}, True, [CONVERGED]),
        ({"error": 1e-7, "is_review_step": False}, True, []),
        ({}, True, []),
        ({}, False, [STALLED]),
        ({"losses": FALLING_LOSSES}, False, []),
        ({"fit": FitStatus(0.01, 0.1)}, True, [CONVERGED]),
        ({"fit": FitStatus(0.01, 0.5)}, True, []),
        ({"error": 1e-7, "fit": FitStatus(1e-9, 50)}, True, [CONVERGED]),
    ],
)
def test_stopping_criterion_distinguishes_convergence_from_stall(
    changes, can_add_samples, expected
):
    criterion = StoppingCriterion(1e-6, lambda info: can_add_samples)
    assert criterion.update(create_info(**changes)) == expected


def create_refinement(loss_reduction, error_ratio):
    return Refinement(None, None, None, loss_reduction, error_ratio, error_ratio)


def test_rejected_refinement_is_retried_once_the_loss_has_fallen():
    results = [create_refinement(100, 4), accepted := create_refinement(100, 0.5)]
    schedule = RefinementSchedule(1e-6, lambda *_: results.pop(0))
    assert schedule.update(create_info(error=0.05)) == [] and len(results) == 2
    assert schedule.update(create_info()) == [] and schedule.state.trial_loss == 1 / 8
    assert schedule.update(create_info(losses=(0.2,))) == [] and len(results) == 1
    assert schedule.update(create_info(losses=(0.1,))) == [accepted, CONVERGED]


@pytest.mark.parametrize(
    ("loss_reduction", "error_ratio", "is_accepted"),
    [(9, 50, True), (2, 50, False), (9, 2e4, False)],
)
def test_stalled_run_keeps_a_refinement_that_helps(loss_reduction, error_ratio, is_accepted):
    refinement = create_refinement(loss_reduction, error_ratio)
    schedule = RefinementSchedule(1e-6, lambda *_: refinement)
    info = create_info(termination=TerminationReason.STALLED)
    assert schedule.update(info) == [refinement] * is_accepted


def test_basis_enrichment_backs_off_after_failed_searches():
    results, search_steps = [["a", "b", "c"], [], [], [], [], []], []

    def search_waves(step):
        search_steps.append(len(actions) + 1)
        return results.pop(0)

    enrichment, actions = BasisEnrichment(1e-6, search_waves, lambda: 2), []
    while results:
        actions.append(enrichment.update(create_info()))
    assert search_steps == [10, 13, 23, 43, 83, 143] and enrichment.is_exhausted
    assert [each for each in actions if each] == [[AddWaves(["a", "b"])]]


def create_estimation_schedule(misfit):
    result = SimpleNamespace(
        inlier_mask=np.ones((4, 1)),
        noise=np.ones((4, 1)),
        parameters=np.zeros(1),
        standardized_step_length=0.5,
    )
    return EstimationSchedule(
        SimpleNamespace(step=lambda model: result),
        np.ones(1),
        get_estimates=lambda parameters: parameters[-1:],
        get_regularizer=lambda: SimpleNamespace(misfit=torch.tensor([misfit])),
        create_forward_model=lambda info: SimpleNamespace(parameters="moved"),
    )


@pytest.mark.parametrize(
    ("estimate", "misfit", "index", "is_frozen"),
    [
        (0.01, 2, 9, True),
        (0.5, 2, 9, False),
        (0.01, 0.5, 9, False),
        (0.01, 0.5, 49, True),
        (0.5, 2, 79, True),
    ],
)
def test_joint_phase_ends_when_estimates_are_steady(estimate, misfit, index, is_frozen):
    info = create_info(parameters=torch.tensor([7, estimate]), index=index)
    actions = create_estimation_schedule(misfit).update(info)
    assert [action.settings.are_estimates_frozen for action in actions] == [True] * is_frozen


def test_estimation_moves_frozen_estimates_at_review():
    info = create_info(objective=ObjectiveSettings(are_estimates_frozen=True))
    actions = create_estimation_schedule(misfit=3.0).update(info)
    assert actions == [FitStatus(0.5, 0.5), SetParameters("moved")]


@pytest.mark.parametrize(
    ("error", "data_error", "reference_error", "is_met"),
    [(1e-4, 1e-4, 0, True), (2e-4, 1e-4, 0, False), (2e-3, 1, 0, False), (3e-4, 0, 2e-4, True)],
)
def test_error_target_depends_on_noise_and_reference(error, data_error, reference_error, is_met):
    info = create_info(error, fit=FitStatus(data_error), is_review_step=False)
    assert bool(ErrorTarget(np.array([reference_error]), 4).update(info)) == is_met


def test_controllers_have_no_inline_thresholds():
    """Inside functions, a number may only be 0, 1, an index or an exponent."""
    for path in Path(control.__file__).parent.glob("*.py"):
        tree = ast.parse(path.read_text())
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            nodes = list(ast.walk(function))
            exempt = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
            exempt += [node.right for node in nodes if isinstance(getattr(node, "op", 0), ast.Pow)]
            numbers = [
                node.value
                for node in set(nodes) - {child for root in exempt for child in ast.walk(root)}
                if isinstance(node, ast.Constant) and isinstance(node.value, int | float)
            ]
            assert set(numbers) <= {0, 1}, f"{path.name}: {function.name}"
