"""The protocols that training requires of a model, whose parameters are one flat vector."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from lossjump.core.models.jets import Jets
from lossjump.core.models.waves import PlaneWaves


class JacobianEvaluator(Protocol):
    """Differentiates recorded outputs by the weights. A cotangent has the shape of the outputs."""

    def compute_jacobian(
        self, parameters: Tensor, tape: Any, cotangent: Tensor, out: Tensor
    ) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is the record of the outputs at `parameters`.
        """


class DerivativeEvaluator(JacobianEvaluator, Protocol):
    """A model specialized to a set of derivatives."""

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Any]:
        """Return the outputs (fields, channels, n) at `points` (axes, n), and a tape.

        The other methods take this tape, with the same `parameters`.
        """

    def compute_gradient(self, parameters: Tensor, tape: Any, cotangent: Tensor) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs), as segments to concatenate.

        This may consume `tape`. `tape` is what `forward` returned for `parameters`.
        """


class Model(Protocol):
    """A function from points to fields, with a flat vector of weights."""

    @property
    def size(self) -> int:
        """The number of weights. In the parameter vector, the fitted constants follow them."""

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the consecutive tensors that the weights consist of."""

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> DerivativeEvaluator:
        """Return an evaluator of the model.

        Args:
            jets: The derivatives to compute.
            tensor_template: A tensor with the dtype and the device to compute in.
            compile: Whether to use compiled kernels, if the model has any.
        """


@runtime_checkable
class SupportsFactoredJacobian(Protocol):
    """An evaluator whose Jacobian can be stored as per-layer factors."""

    @property
    def hidden_width(self) -> int:
        """The width of the widest hidden layer."""

    def compute_jacobian_factors(self, parameters: Tensor, tape: Any, cotangent: Tensor) -> Any:
        """Return the `JacobianFactors` of what `compute_jacobian` writes for these arguments.

        `tape` is what `forward` returned for `parameters`, and `cotangent` has the outputs' shape.
        """


@runtime_checkable
class SupportsWaves(Model, Protocol):
    """A model whose basis can be enriched with damped plane waves."""

    @property
    def waves(self) -> PlaneWaves:
        """The model's current waves."""

    @property
    def mlp_fields(self) -> list[int]:
        """The indices of the fields that the waves add to."""

    def get_wave_vectors(self, parameters: Tensor) -> Tensor:
        """Return the complex wave vectors in `parameters`, (waves, axes)."""

    def remove_mlp_output(self, parameters: Tensor) -> Tensor:
        """Return a copy of `parameters` in which the MLP's output is zero."""

    def with_waves(self, parameters: Tensor, vectors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Return the model and its `parameters` with a zero-amplitude wave at each of `vectors`."""


@runtime_checkable
class SupportsLinearization(Model, Protocol):
    """A model that can be replaced by its first-order expansion in the weights."""

    def linearize(self, parameters: Tensor) -> Self:
        """Return the model expanded about `parameters`."""

    def find_nonlinear_parameters(self, tensor_template: Tensor) -> Tensor:
        """Return a mask like `tensor_template`: 1 where the expansion is nonlinear, otherwise 0."""
