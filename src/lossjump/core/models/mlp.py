"""An MLP over one flat vector of weights, with derivatives propagated in Taylor mode.

Every array of activations is (neurons, channels, points): all channels go through a layer in one
matrix product, and the elementwise work runs along the points, whatever the width.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.models.embedding import Embedding, EmbeddingEvaluator
from lossjump.core.models.jets import Jets
from lossjump.core.models.kernels.products import multiply_matrices
from lossjump.core.models.taylor import TaylorRule, build_taylor_rule

type Layers = list[tuple[Tensor, Tensor]]  # each layer's matrix and bias

# The "spread" initialization.
SPREAD_BIAS_BOUND = 0.7
SPREAD_OUTPUT_SCALE = 0.01


class Tape(NamedTuple):
    """The intermediate values of a forward pass that the backward pass needs.

    Attributes:
        inputs: Each layer's input.
        products: Each hidden layer's matrix times its input, before the bias and the activation.
    """

    inputs: list[Tensor]
    products: list[Tensor]


class JacobianFactors(NamedTuple):
    """Per-point gradients with respect to the weights, in factored form.

    Attributes:
        layers: For each layer, the cotangent g of its preactivation and its input h. At each point,
            the matrix has the gradient sum_c g[:, c] h[:, c]^T, and the bias has g[:, 0].
        dense_rows: The gradients for the weights that follow the MLP's, (weights, n).
        includes_biases: Whether a bias follows each matrix. If not, they are in `dense_rows`.
    """

    layers: list[tuple[Tensor, Tensor]]
    dense_rows: Tensor
    includes_biases: bool = True


@dataclass(frozen=True)
class MLP:
    """A multilayer perceptron. Its weights are each layer's matrix, then that layer's bias.

    Attributes:
        embedding: The map from the coordinates to the first layer's inputs.
        hidden: The width of each hidden layer.
        outputs: The number of outputs.
        activation: A key of `ACTIVATIONS`.
        base: If not empty, the model is the MLP's first-order expansion about these weights.
    """

    embedding: Embedding
    hidden: tuple[int, ...]
    outputs: int
    activation: str
    base: tuple[float, ...] = ()

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape (outputs, inputs) of each layer's matrix."""
        sizes = [self.embedding.size, *self.hidden, self.outputs]
        return [(fan_out, fan_in) for fan_in, fan_out in pairwise(sizes)]

    @property
    def size(self) -> int:
        """The number of weights."""
        return sum(row_count * (column_count + 1) for row_count, column_count in self.shapes)

    def initialize_weights(self, initialization: str, generator: torch.Generator) -> Tensor:
        """Return random float64 weights, drawn from `generator`.

        `initialization` is one of:

        - "glorot": Glorot normal matrices and zero biases.
        - "fan_in": matrices and biases uniform in +-1/sqrt(fan-in).
        - "spread": LeCun normal matrices and uniform biases, so that the neurons are nonlinear
          inside [-1, 1]. The output layer is scaled by SPREAD_OUTPUT_SCALE.
        """
        weights = torch.zeros(self.size, dtype=torch.float64)
        for matrix, bias in self.split_layers(weights):
            bound = 1 / math.sqrt(matrix.shape[1])
            if initialization == "glorot":
                matrix.normal_(0, math.sqrt(2 / sum(matrix.shape)), generator=generator)
            elif initialization == "fan_in":
                for tensor in (matrix, bias):
                    tensor.uniform_(-bound, bound, generator=generator)
            else:
                matrix.normal_(0, bound, generator=generator)
                bias.uniform_(-SPREAD_BIAS_BOUND, SPREAD_BIAS_BOUND, generator=generator)
        if initialization == "spread":
            weights[-self.outputs * (self.hidden[-1] + 1) :] *= SPREAD_OUTPUT_SCALE
        return weights

    def split_layers(self, parameters: Tensor) -> Layers:
        """Return views of each matrix (outputs, inputs) and bias (outputs, 1) in `parameters`."""
        layers, start = [], 0
        for row_count, column_count in self.shapes:
            end = start + row_count * column_count
            matrix = parameters[start:end].view(row_count, column_count)
            layers.append((matrix, parameters[end : end + row_count, None]))
            start = end + row_count
        return layers

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> "MLPEvaluator":
        """Return an evaluator of `jets`. The arguments are as in `Model.create_evaluator`.

        `tensor_template` gives the dtype and device, and `compile` selects compiled kernels.
        """
        rule = build_taylor_rule(
            jets, self.activation, tensor_template.dtype, tensor_template.device, compile
        )
        if self.base:
            linearization_point = torch.tensor(
                self.base, dtype=tensor_template.dtype, device=tensor_template.device
            )
            return LinearizedMLPEvaluator(self, jets, rule, linearization_point)
        return MLPEvaluator(self, jets, rule, tensor_template)


class MLPEvaluator:
    """The `DerivativeEvaluator` of `mlp` for `jets`.

    `rule` applies the activation, and `tensor_template` gives the dtype and device.
    """

    def __init__(self, mlp: MLP, jets: Jets, rule: TaylorRule, tensor_template: Tensor) -> None:
        self.mlp, self.jets, self.taylor_rule = mlp, jets, rule
        self.embed_points = EmbeddingEvaluator(mlp.embedding, jets, tensor_template)
        self.hidden_width = max(mlp.hidden)
        self._cached_views: tuple[Tensor | None, Layers] = None, []

    def split_layers(self, parameters: Tensor) -> Layers:
        """Return `MLP.split_layers(parameters)`, cached unless autograd tracks `parameters`."""
        if parameters.requires_grad:
            return self.mlp.split_layers(parameters)
        # Optimizers update `parameters` in place, so its views stay valid between steps.
        if self._cached_views[0] is not parameters:
            self._cached_views = parameters, self.mlp.split_layers(parameters)
        return self._cached_views[1]

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Tape]:
        """Return the outputs (outputs, channels, n) at `points` (axes, n), and the tape.

        `parameters` is the model's flat vector.
        """
        *hidden_layers, output_layer = self.split_layers(parameters)
        h, tape = self.embed_points(points), Tape([], [])
        for matrix, bias in hidden_layers:
            h = self.apply_hidden_layer(matrix, bias, h, tape)
        return self.apply_output_layer(*output_layer, h, tape), tape

    def apply_hidden_layer(self, matrix: Tensor, bias: Tensor, h: Tensor, tape: Tape) -> Tensor:
        """Return the channels of s(`matrix` @ `h` + `bias`), and record the layer in `tape`."""
        tape.inputs.append(h)
        tape.products.append(
            multiply_matrices(matrix, h.flatten(1)).view(len(matrix), *h.shape[1:])
        )
        return self.taylor_rule.activate(tape.products[-1], bias)

    def apply_output_layer(self, matrix: Tensor, bias: Tensor, h: Tensor, tape: Tape) -> Tensor:
        """Return the channels of `matrix` @ `h` + `bias`, and record `h` in `tape`."""
        tape.inputs.append(h)
        outputs = multiply_matrices(matrix, h.flatten(1)).view(len(matrix), *h.shape[1:])
        outputs[:, 0].add_(bias)
        return outputs

    def compute_gradient(self, parameters: Tensor, tape: Tape, cotangent: Tensor) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs) in segments, consuming `tape`.

        `tape` is what `forward` returned for `parameters`.
        """
        return self.compute_layer_gradients(self.split_layers(parameters), tape, cotangent)

    def compute_layer_gradients(
        self, layers: Layers, tape: Tape, cotangent: Tensor
    ) -> list[Tensor]:
        """Return `compute_gradient` for `layers`: one flat tensor for each matrix and each bias.

        `tape` is from their forward pass, and `cotangent` has the outputs' shape.
        """
        segments: list[Tensor] = []
        for g, h, bias_gradient in self._iter_layer_cotangents(layers, tape, cotangent):
            segments += [bias_gradient, multiply_matrices(g.flatten(1), h.flatten(1).T).flatten()]
        return segments[::-1]

    def compute_jacobian_factors(
        self, parameters: Tensor, tape: Tape, cotangent: Tensor
    ) -> JacobianFactors:
        """Return the factors of each point's gradient of sum(`cotangent` * outputs).

        `tape` is not consumed. `tape` is what `forward` returned for `parameters`, and `cotangent`
        has the outputs' shape.
        """
        tape_copy = Tape(list(tape.inputs), list(tape.products))
        layers = self.split_layers(parameters)
        factors = [(g, h) for g, h, _ in self._iter_layer_cotangents(layers, tape_copy, cotangent)]
        return JacobianFactors(factors[::-1], cotangent[:0, 0])

    def compute_jacobian(
        self, parameters: Tensor, tape: Tape, cotangent: Tensor, out: Tensor
    ) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is what `forward` returned for `parameters`.
        """
        start = 0
        for g, h in self.compute_jacobian_factors(parameters, tape, cotangent).layers:
            end = start + len(g) * len(h)
            matrix = out[start:end].view(len(g), len(h), -1)
            torch.mul(g[:, None, 0], h[None, :, 0], out=matrix)
            for channel in range(1, g.shape[1]):
                matrix.addcmul_(g[:, None, channel], h[None, :, channel])
            start = end + len(g)
            out[end:start] = g[:, 0]

    def _iter_layer_cotangents(
        self, layers: Layers, tape: Tape, cotangent: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each layer's g, h (see `JacobianFactors`) and bias gradient, last layer first.

        This consumes `tape`, so that its memory is reused while it is still in the CPU cache.
        """
        g, bias_gradient = cotangent, cotangent[:, 0].sum(1)
        for index in range(len(layers) - 1, 0, -1):
            h = tape.inputs.pop()
            yield g, h, bias_gradient
            output_cotangent = multiply_matrices(layers[index][0].T, g.flatten(1)).view(h.shape)
            product = tape.products.pop()
            g, bias_gradient = self.taylor_rule.pull_back(
                output_cotangent, product, h, layers[index - 1][1]
            )
        yield g, tape.inputs.pop(), bias_gradient


class LinearizedMLPEvaluator(MLPEvaluator):
    """Evaluates f(p) + J(p) (parameters - p), where p is `linearization_point`.

    Its tape, and so its Jacobian, are those of the MLP f at p.
    """

    def __init__(self, mlp: MLP, jets: Jets, rule: TaylorRule, linearization_point: Tensor) -> None:
        super().__init__(mlp, jets, rule, linearization_point)
        self._linearization_point = linearization_point

    def split_layers(self, parameters: Tensor) -> Layers:
        """Return the layers at the linearization point, whatever `parameters` is."""
        return super().split_layers(self._linearization_point)

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Tape]:
        """Return the expansion's outputs at `points` (axes, n), and the tape at p.

        `parameters` is the model's flat vector.
        """
        outputs, tape = super().forward(parameters, points)
        layers = self.split_layers(parameters)
        displacement = parameters[: len(self._linearization_point)] - self._linearization_point
        layer_tangents = self.mlp.split_layers(displacement)
        tangent = torch.zeros_like(tape.inputs[0])
        for index, (matrix, bias) in enumerate(layers):
            matrix_tangent, bias_tangent = layer_tangents[index]
            h = tape.inputs[index]
            direct_tangent = multiply_matrices(matrix_tangent, h.flatten(1))
            tangent = direct_tangent + multiply_matrices(matrix, tangent.flatten(1))
            tangent = tangent.view(len(matrix_tangent), *h.shape[1:])
            tangent[:, 0].add_(bias_tangent)
            if index < len(tape.products):
                tangent = self.taylor_rule.push_forward(
                    tangent, tape.products[index], tape.inputs[index + 1], bias
                )
        return outputs + tangent, tape
