"""A wrapper around any torch optimizer that prevents the loss jump."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lossjump.core.optimizers.guard_failures import Failure, FailureFlag
from lossjump.core.optimizers.guard_rules import (
    GuardOptions,
    compute_penalty_weight,
    compute_step_fraction,
    update_step_scale,
)
from lossjump.core.residuals.output_checks import (
    check_prediction,
    parse_validation_mse,
    to_real_outputs,
)
from lossjump.errors import InputError

_STATE_KEY = "guard"
_MAX_SKETCH_SIZE = 2**16  # gradient entries from which the curvatures are estimated
# A run is blocked if its step scale falls under MIN_SCALE. So is one whose loss, at
# STALL_CHECK_STEP, is still that of its first steps. Each pair in STALL_LIMITS is a relative change
# of the loss, and the scale under which a smaller change counts as none.
MIN_SCALE = 1e-15
STALL_CHECK_STEP, INITIAL_STEP_COUNT = 200, 10
STALL_LIMITS = ((0.01, 0.1), (0.1, 0.01))


@dataclass
class _GuardState:
    """What the guard keeps between steps. Outputs are in units of sqrt(validation_mse).

    Attributes:
        reference: The outputs u0 at the switch, in the user's units.
        offset: u - u0.
        deviation: u minus its running mean.
        scale: The factor on the inner optimizer's update.
        loss: The running mean of the loss's magnitude.
        initial_loss: Its mean over the first INITIAL_STEP_COUNT steps.
        gradient_changes: The running mean square of the change between two steps, for the loss's
            gradient and for the drift's, (2,).
        sketches: A sample of the entries of those two gradients at the last step, (2, n).
        drift_gradients: The drift's gradient, by the parameter's index.
        momenta: The running mean of the updates, by the parameter's index.
        step_count: The number of steps taken.
        max_rate: The largest sum of the groups' learning rates so far.
        rate_ratio: That sum in the last step, over `max_rate`.
    """

    reference: Tensor
    offset: Tensor
    deviation: Tensor
    scale: Tensor
    loss: Tensor
    initial_loss: Tensor
    gradient_changes: Tensor
    sketches: Tensor | None = None
    drift_gradients: dict[int, Tensor] = field(default_factory=dict)
    momenta: dict[int, Tensor] = field(default_factory=dict)
    step_count: int = 0
    max_rate: float = 0.0
    rate_ratio: float = 1.0


class GuardedOptimizer(torch.optim.Optimizer):
    """Runs `optimizer` on a physics loss without losing the accuracy of a pretrained model.

    It penalizes the outputs' distance from those at its first step, with a weight that vanishes
    with the loss, and shortens any update that would move them abruptly. A step costs one more
    forward and backward pass through `predict`, and never waits for a GPU.

    Args:
        optimizer: Any torch optimizer. Its parameter groups and state are shared with this one.
        predict: Returns the outputs to protect as one tensor, such as `lambda: model(inputs)`. It
            must be differentiable, and use the same inputs in every call.
        validation_mse: The mean squared error of those outputs after pretraining, within about a
            factor of 2.

    Raises:
        InputError: An argument is invalid.
    """

    options = GuardOptions()

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        predict: Callable[[], Tensor],
        validation_mse: float | Tensor | None = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"optimizer = {optimizer!r}: expected an instance of torch.optim.Optimizer, such "
                "as torch.optim.Adam(model.parameters())"
            )
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _require_single_process(torch.distributed.get_world_size())
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.optimizer, self._predict = optimizer, predict
        self.validation_mse = parse_validation_mse(validation_mse)
        self._share_inner_state()
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._guard: _GuardState | None = None
        self._failure = FailureFlag(self._check_prediction().device)

    def step(
        self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None
    ) -> Any:
        """Update the parameters from their gradients, and return the loss.

        Args:
            closure: Computes the loss and its gradients, and returns the loss.
            loss: The loss whose gradients have been computed, if there is no `closure`.

        Raises:
            InputError: There is no loss.
            LossjumpError: The loss, its gradient or the outputs are not finite, or the guard
                permits no progress. The parameters are those before the failed step. On a GPU the
                error may come a few steps later, and those steps change no parameter.
        """
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if loss is None:  # as Lightning skips a batch
                return None
        elif loss is None or self._needs_closure:
            expected = "step(closure)" if self._needs_closure else "step(loss=loss)"
            raise InputError(f"GuardedOptimizer needs the loss: call {expected}")
        guard = self._guard = self._guard or self._create_state()
        parameters = self._get_parameters()
        with torch.no_grad():
            self._record_loss(guard, loss, parameters)
            weight, momentum_gain = self._add_penalty_gradient(guard, parameters)
            previous = {index: parameter.clone() for index, parameter in parameters.items()}
        try:
            if closure is None:
                self.optimizer.step()
            else:
                self.optimizer.step(self._create_penalized_closure(guard, closure, loss, weight))
            self._scale_update(guard, parameters, previous, momentum_gain)
            self._limit_output_change(guard, parameters, previous)
        except BaseException:  # Ctrl-C too must not leave an unguarded update in the model
            for index, parameter in parameters.items():
                parameter.detach().copy_(previous[index])
            guard.momenta.clear()
            raise
        guard.step_count += 1
        self._check_progress(guard)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's state, and that of the guard under "guard"."""
        guard = self._guard and vars(self._guard) | {"validation_mse": self.validation_mse}
        return self.optimizer.state_dict() | {_STATE_KEY: guard}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore `state_dict`. With that of an unguarded optimizer, the guard starts afresh."""
        inner_state = dict(state_dict)
        saved = inner_state.pop(_STATE_KEY, None)
        self.optimizer.load_state_dict(inner_state)
        self._share_inner_state()
        self._guard = None
        if saved:
            parameters = [p for group in self.param_groups for p in group["params"]]
            values: dict[str, Any] = {
                name: value.to(self._failure.code.device, copy=True)
                if torch.is_tensor(value)
                else value
                for name, value in saved.items()
            }
            for name in ("drift_gradients", "momenta"):
                values[name] = {i: t.to(parameters[i], copy=True) for i, t in saved[name].items()}
            self.validation_mse = values.pop("validation_mse")
            self._guard = _GuardState(**values)

    def _share_inner_state(self) -> None:
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state

    def _get_parameters(self) -> dict[int, Tensor]:
        """Return the trainable parameters, by their index among those of all groups."""
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        return {index: each for index, each in enumerate(parameters) if each.requires_grad}

    def _check_prediction(self) -> Tensor:
        parameters = list(self._get_parameters().values())
        return check_prediction(self._predict, parameters, self.validation_mse)

    def _create_state(self) -> _GuardState:
        # Weights may have been loaded, or moved to another device, since the constructor ran.
        reference = self._check_prediction()
        self._failure = FailureFlag(reference.device)
        return _GuardState(
            reference=reference,
            offset=torch.zeros_like(reference),
            deviation=torch.zeros_like(reference),
            scale=reference.new_full((), self.options.initial_scale),
            loss=reference.new_zeros(()),
            initial_loss=reference.new_zeros(()),
            gradient_changes=reference.new_zeros(2),
        )

    def _record_loss(
        self, guard: _GuardState, loss: Tensor | float, parameters: dict[int, Tensor]
    ) -> None:
        """Check `loss` and the gradients of `parameters`, and update the loss's running means."""
        value = torch.as_tensor(loss).detach().to(guard.loss).abs()
        if value.numel() != 1:
            raise InputError(f"loss has the shape {tuple(value.shape)}: expected one number")
        gradients = [p.grad for p in parameters.values() if p.grad is not None]
        if not gradients:
            raise InputError("No parameter has a gradient: call loss.backward() before step()")
        value = value.reshape(())
        total = value + torch.nn.utils.get_total_norm(gradients, torch.inf)
        self._failure.raise_if(~total.isfinite(), Failure.NON_FINITE_LOSS, self.validation_mse)
        guard.loss = guard.loss.lerp(value, 1 - self.options.loss_decay if guard.step_count else 1)
        if guard.step_count < INITIAL_STEP_COUNT:
            guard.initial_loss = guard.initial_loss.lerp(value, 1 / (guard.step_count + 1))

    def _add_penalty_gradient(
        self, guard: _GuardState, parameters: dict[int, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Add the penalty's gradient to that of `parameters`; return its weight and momentum gain.

        A first-order method is slowed by the step scale, and by about the factor by which the
        penalty is more curved than the loss. The gain restores its speed where curvature is low.
        """
        options = self.options
        pairs = [
            (gradient, guard.drift_gradients[index])
            for index, parameter in parameters.items()
            if (gradient := parameter.grad) is not None and index in guard.drift_gradients
        ]
        guard.drift_gradients = {}
        if pairs:
            sketches = _sample_entries(pairs).to(guard.loss)
            if guard.sketches is not None and guard.sketches.shape == sketches.shape:
                changes = (sketches - guard.sketches).square().sum(1)
                guard.gradient_changes = guard.gradient_changes.lerp(
                    changes, 1 - options.curvature_decay
                )
            guard.sketches = sketches
        # Both gradients changed under the same updates, so this is the ratio of the curvatures.
        balanced_weight = (guard.gradient_changes[0] / guard.gradient_changes[1]).sqrt()
        drift = guard.offset.square().mean()
        weight = compute_penalty_weight(guard.loss, drift, balanced_weight, options)
        for gradient, drift_gradient in pairs:
            gradient.addcmul_(drift_gradient, weight)
        slowdown = (weight / balanced_weight).fmax(1 / guard.scale - 1)
        return weight, slowdown.clamp(max=options.max_momentum_gain)

    def _create_penalized_closure(
        self, guard: _GuardState, closure: Callable[[], Any], loss: Tensor | float, weight: Tensor
    ) -> Callable[[], Any]:
        """Return `closure` plus the penalty. Its first call returns what is already computed."""
        pending_objectives = [loss + weight * guard.offset.square().mean()]

        @torch.enable_grad()
        def compute_objective() -> Any:
            if pending_objectives:
                return pending_objectives.pop().detach()
            trial_loss = closure()
            penalty = weight * self._compute_offset(guard).square().mean()
            penalty.backward(inputs=list(self._get_parameters().values()))
            return (trial_loss + penalty).detach()

        return compute_objective

    def _compute_offset(self, guard: _GuardState) -> Tensor:
        outputs = to_real_outputs(self._predict())
        if outputs.shape != guard.reference.shape:
            raise InputError(
                f"The outputs of `predict` changed their shape from {tuple(guard.reference.shape)} "
                f"to {tuple(outputs.shape)}. Use the same inputs in every call."
            )
        return (outputs - guard.reference) * self.validation_mse**-0.5

    @torch.no_grad()
    def _scale_update(
        self,
        guard: _GuardState,
        parameters: dict[int, Tensor],
        previous: dict[int, Tensor],
        momentum_gain: Tensor,
    ) -> None:
        """Replace the update from `previous` to `parameters` by scale (update + gain momentum)."""
        for index, parameter in parameters.items():
            if index not in guard.momenta:
                guard.momenta[index] = torch.zeros_like(parameter)
            update, momentum = parameter.sub_(previous[index]), guard.momenta[index]
            momentum.lerp_(update, 1 - self.options.momentum_decay)
            update.addcmul_(momentum, momentum_gain).mul_(guard.scale).add_(previous[index])

    @torch.no_grad()
    def _limit_output_change(
        self, guard: _GuardState, parameters: dict[int, Tensor], previous: dict[int, Tensor]
    ) -> None:
        """Move `parameters` back towards `previous` until the outputs are near their running mean.

        The outputs are taken as linear along the update, so one pass gives both the fraction to
        keep and the drift's gradient for the next step.
        """
        options = self.options
        rate = sum(float(group.get("lr") or 0) for group in self.param_groups)
        guard.max_rate = max(guard.max_rate, rate)
        rate_ratio = max(rate / guard.max_rate, options.min_rate_ratio) if guard.max_rate else 1.0
        deviation = guard.deviation * min(1.0, rate_ratio / guard.rate_ratio)
        guard.rate_ratio, limit = rate_ratio, options.max_deviation * rate_ratio**2

        with torch.enable_grad():
            trial_offset = self._compute_offset(guard)
        change = trial_offset - guard.offset
        self._failure.raise_if(
            ~change.sum().isfinite(), Failure.NON_FINITE_OUTPUTS, self.validation_mse
        )
        fraction = compute_step_fraction(deviation, change, limit)
        # A GPU runs on until a failure reaches the host, and must keep its parameters meanwhile.
        fraction.masked_fill_(self._failure.code != Failure.NONE, 0)
        change = change.nan_to_num_(0.0, 0.0, 0.0).mul_(fraction)
        offset = guard.offset + change
        gradients = torch.autograd.grad(
            trial_offset,
            list(parameters.values()),
            offset * (2 / offset.numel()),
            allow_unused=True,
        )
        momentum_factor = 1 - options.momentum_damping * (1 - fraction)
        for index, parameter in parameters.items():
            update = parameter.sub_(previous[index]).nan_to_num_(0.0, 0.0, 0.0)
            update.mul_(fraction).add_(previous[index])
            guard.momenta[index].mul_(momentum_factor)
        guard.drift_gradients = {
            index: gradient
            for index, gradient in zip(parameters, gradients, strict=True)
            if gradient is not None
        }
        deviation += change
        relative_deviation = deviation.square().mean() / limit
        guard.scale = update_step_scale(guard.scale, fraction, relative_deviation, options)
        guard.offset, guard.deviation = offset, deviation * options.output_decay

    def _check_progress(self, guard: _GuardState) -> None:
        is_blocked = guard.scale < MIN_SCALE
        if guard.step_count == STALL_CHECK_STEP:
            loss_change = (guard.loss / guard.initial_loss - 1).abs()
            for max_change, max_scale in STALL_LIMITS:
                is_blocked |= (loss_change < max_change) & (guard.scale < max_scale)
        self._failure.raise_if(is_blocked, Failure.BLOCKED, self.validation_mse)


def _require_single_process(process_count: int) -> None:
    if process_count > 1:
        raise InputError(
            f"GuardedOptimizer supports one process, and torch.distributed has {process_count}: "
            "each would choose its own step length, so their models would diverge."
        )


def _sample_entries(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return the same regular sample of the entries of each side of `pairs`, (2, n)."""
    # An odd stride does not keep to a few columns of a matrix whose width is a power of 2.
    stride = (sum(first.numel() for first, _ in pairs) // _MAX_SKETCH_SIZE) | 1
    samples = [tensor.flatten()[::stride] for side in zip(*pairs, strict=True) for tensor in side]
    entries = torch.cat(samples)
    return (torch.view_as_real(entries) if entries.is_complex() else entries).view(2, -1)
