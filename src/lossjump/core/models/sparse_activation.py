"""An MLP of cubic ReLUs along one axis, reduced exactly to a small network on each interval.

An inactive neuron has zero value, derivatives and gradient, so it can be omitted. On an interval
of neighboring points about half are inactive, which leaves a quarter of each matrix.

A first-layer neuron that is active on the whole interval is a cubic polynomial there. Four
monomials replace all such neurons, and only those with a knot in the interval remain.

The *extended network* has the monomials of all intervals as additional first-layer neurons. Each
interval's network is then a selection of its rows and columns.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import Jets
from lossjump.core.models.kernels.products import multiply_matrices
from lossjump.core.models.mlp import Layers, MLPEvaluator, Tape

INTERVAL_POINT_COUNT = 528  # an odd number of SIMD vectors, which avoids cache conflicts
# Neuron counts are rounded up to a multiple of this, as oneDNN builds a kernel for each shape.
_NEURON_COUNT_MULTIPLE = 8
_MONOMIAL_COUNT = 4  # (x - center)^j / j! for j = 0, ..., 3


class MonomialExpansion:
    """The first layer, with `matrix` (neurons, 1) and `bias`, as polynomials on each interval.

    `bounds`, (intervals, 2), has the intervals' ends. The arithmetic is in NumPy, whose calls cost
    less than torch's on arrays this small.

    Attributes:
        centers: The intervals' centers, (intervals,).
        knot_neurons: For each interval, the indices of the neurons that are not expanded on it.
        coefficients: Row 4 i + j has each neuron's coefficient of monomial j on interval i.
    """

    @np.errstate(all="ignore")  # a diverging run overflows, which the training loop reports
    def __init__(self, matrix: Tensor, bias: Tensor, bounds: np.ndarray) -> None:
        slopes, offsets = matrix.numpy()[:, 0], bias.numpy()[:, 0]
        self.centers = bounds.mean(1)
        is_active, is_active_at_end = bounds.T[:, :, None] * slopes + offsets > 0
        self.knot_neurons = [_pad_selection(mask) for mask in is_active != is_active_at_end]
        for mask, neurons in zip(is_active, self.knot_neurons, strict=True):
            mask[neurons] = False
        # Multiplying by the mask, unlike selecting with it, propagates NaN.
        z = (self.centers[:, None] * slopes + offsets) * is_active
        # The activation's derivatives of orders 0 to 4 at the centers, (intervals, 5, neurons).
        derivatives = np.stack([z * z * z / 6, z * z / 2, z, is_active, 0 * z], axis=1)
        slope_powers = _compute_powers(slopes)
        self._by_bias = derivatives[:, 1:] * slope_powers
        self.coefficients = torch.from_numpy(derivatives[:, :-1] * slope_powers).flatten(0, 1)

    @np.errstate(all="ignore")
    def compute_gradient(self, coefficient_gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients for the slopes and the biases, given that for `coefficients`."""
        # Coefficient j is s^(j)(slope * center + bias) * slope^j, for the activation s.
        by_coefficient = coefficient_gradient.numpy().reshape(self._by_bias.shape)
        by_bias = (by_coefficient * self._by_bias).sum(1)
        degrees = np.arange(1, _MONOMIAL_COUNT, dtype=by_bias.dtype)
        by_slope_power = (by_coefficient[:, 1:] * self._by_bias[:, :-1]).sum(0)
        by_slope = self.centers @ by_bias + degrees @ by_slope_power
        return torch.from_numpy(by_slope), torch.from_numpy(by_bias.sum(0))


class IntervalTape(NamedTuple):
    """The record of a forward pass through one interval's network.

    Attributes:
        tape: That network's tape.
        layers: Its matrices and biases.
        neurons: The indices that it retains of the extended network's input and of each layer.
    """

    tape: Tape
    layers: Layers
    neurons: list[Tensor]


class SparseTape(NamedTuple):
    """The record of a forward pass through all intervals.

    Attributes:
        order: The permutation that sorts the points.
        expansion: The first layer's expansion on the intervals.
        layers: The extended network's matrices and biases.
        intervals: The intervals' records, in increasing order of the coordinate.
    """

    order: Tensor
    expansion: MonomialExpansion
    layers: Layers
    intervals: list[IntervalTape]


class SparseActivationMLP:
    """A `DerivativeEvaluator` that runs `dense_evaluator` on each interval's network.

    The MLP must have the coordinate as its only input, and at least two hidden layers.
    """

    def __init__(self, dense_evaluator: MLPEvaluator) -> None:
        self._dense_evaluator = dense_evaluator
        self._monomial_channels = _build_monomial_channels(dense_evaluator.jets)

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, SparseTape]:
        """Return the outputs (outputs, channels, n) at `points` (1, n), and the tape.

        `parameters` is the model's flat vector.
        """
        layers = self._dense_evaluator.split_layers(parameters)
        coordinates, order = points[0].sort(stable=True)
        intervals = [x.numpy() for x in coordinates.split(INTERVAL_POINT_COUNT)]
        expansion = MonomialExpansion(*layers[0], np.array([(x[0], x[-1]) for x in intervals]))
        tape = SparseTape(order, expansion, _extend_layers(layers, expansion.coefficients), [])
        outputs = torch.cat(
            [self._evaluate_interval(index, x, tape) for index, x in enumerate(intervals)], dim=2
        )
        return torch.empty_like(outputs).index_copy_(2, order, outputs), tape

    def _evaluate_interval(self, index: int, x: np.ndarray, sparse_tape: SparseTape) -> Tensor:
        """Return the outputs at the coordinates `x` of interval `index`; add to `sparse_tape`."""
        dense_evaluator, expansion = self._dense_evaluator, sparse_tape.expansion
        first_layer, *hidden_layers, (output_matrix, output_bias) = sparse_tape.layers
        monomials = expansion.coefficients.shape[1] + _MONOMIAL_COUNT * index
        rows = torch.from_numpy(
            np.r_[monomials : monomials + _MONOMIAL_COUNT, expansion.knot_neurons[index]]
        )
        tape, neurons = Tape([], []), [rows.new_zeros(1), rows]
        layers = [_select_rows(*first_layer, rows)]
        inputs = dense_evaluator.embed_points(torch.from_numpy(x[None]))
        h = dense_evaluator.apply_hidden_layer(*layers[0], inputs, tape)
        powers = _compute_powers(x - expansion.centers[index])
        h.numpy()[:_MONOMIAL_COUNT] = self._monomial_channels.astype(x.dtype) @ powers
        for whole_matrix, bias in hidden_layers:
            matrix = whole_matrix.index_select(1, neurons[-1])
            maxima = multiply_matrices(matrix, h[:, 0]).amax(1).numpy()
            is_inactive = maxima <= -bias.numpy()[:, 0]  # false for NaN
            neurons.append(torch.from_numpy(_pad_selection(~is_inactive)))
            layers.append(_select_rows(matrix, bias, neurons[-1]))
            h = dense_evaluator.apply_hidden_layer(*layers[-1], h, tape)
        layers.append((output_matrix.index_select(1, neurons[-1]), output_bias))
        neurons.append(torch.arange(len(output_matrix)))
        sparse_tape.intervals.append(IntervalTape(tape, layers, neurons))
        return dense_evaluator.apply_output_layer(*layers[-1], h, tape)

    def compute_gradient(
        self, parameters: Tensor, sparse_tape: SparseTape, cotangent: Tensor
    ) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs) for all weights, in segments.

        `sparse_tape` is what `forward` returned for `parameters`.
        """
        by_slope, by_bias, by_second_matrix, *later_gradients = self._compute_extended_gradient(
            sparse_tape, cotangent
        )
        second_matrix = self._dense_evaluator.split_layers(parameters)[1][0]
        expansion, width = sparse_tape.expansion, second_matrix.shape[1]
        by_neuron, by_monomial = by_second_matrix[:, :width], by_second_matrix[:, width:]
        expanded_by_slope, expanded_by_bias = expansion.compute_gradient(
            by_monomial.T @ second_matrix
        )
        return [
            expanded_by_slope + by_slope[:width, 0],
            expanded_by_bias + by_bias[:width, 0],
            torch.addmm(by_neuron, by_monomial, expansion.coefficients).flatten(),
            *(gradient.flatten() for gradient in later_gradients),
        ]

    def _compute_extended_gradient(
        self, sparse_tape: SparseTape, cotangent: Tensor
    ) -> list[Tensor]:
        """Return `compute_gradient` for each matrix and each bias of the extended network."""
        totals = [tensor.new_zeros(tensor.shape) for pair in sparse_tape.layers for tensor in pair]
        cotangents = cotangent.index_select(2, sparse_tape.order).split(INTERVAL_POINT_COUNT, dim=2)
        # In reverse, since the last interval's tape is still in the CPU cache.
        for interval_cotangent in reversed(cotangents):
            tape, layers, neurons = sparse_tape.intervals.pop()
            gradients = self._dense_evaluator.compute_layer_gradients(
                layers, tape, interval_cotangent.contiguous()
            )
            for layer_index, (columns, rows) in enumerate(pairwise(neurons)):
                by_matrix, by_bias = totals[2 * layer_index : 2 * layer_index + 2]
                indices = torch.add(columns, rows[:, None], alpha=by_matrix.shape[1])
                by_matrix.put_(indices, gradients[2 * layer_index], accumulate=True)
                by_bias.put_(rows, gradients[2 * layer_index + 1], accumulate=True)
        return totals

    def compute_jacobian(
        self, parameters: Tensor, sparse_tape: SparseTape, cotangent: Tensor, out: Tensor
    ) -> None:
        """Raise NotImplementedError: Gauss-Newton steps use the dense evaluator.

        `parameters`, `sparse_tape`, `cotangent` and `out` are unused.
        """
        raise NotImplementedError("Jacobians require the dense MLPEvaluator")


def _extend_layers(layers: Layers, coefficients: Tensor) -> Layers:
    """Return the extended network of `layers`, for the monomials with `coefficients`.

    The monomials' rows of its first layer are zero: their values are not computed from weights.
    """
    (first_matrix, first_bias), (second_matrix, second_bias), *later_layers = layers
    zeros = first_bias.new_zeros(len(coefficients), 1)
    # In float64, since a rounding error here is the same at all points of an interval.
    monomial_columns = (second_matrix.double() @ coefficients.double().T).to(second_matrix)
    return [
        (torch.cat([first_matrix, zeros]), torch.cat([first_bias, zeros])),
        (torch.cat([second_matrix, monomial_columns], dim=1), second_bias),
        *later_layers,
    ]


def _select_rows(matrix: Tensor, bias: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return matrix.index_select(0, rows), bias.index_select(0, rows)


def _build_monomial_channels(jets: Jets) -> np.ndarray:
    """Return M, such that channel c of the monomial x^j / j! is sum_k M[j, c, k] x^k."""
    table = np.zeros((_MONOMIAL_COUNT, len(jets.channels), _MONOMIAL_COUNT))
    for channel, operator in enumerate(jets.channels):
        for multi_index, coefficient in operator:
            for power in range(_MONOMIAL_COUNT - len(multi_index)):
                degree = power + len(multi_index)
                table[degree, channel, power] += coefficient / math.factorial(power)
    return table


def _compute_powers(values: np.ndarray) -> np.ndarray:
    """Return the powers 0 to 3 of `values`, (4, n)."""
    squares = values * values
    return np.array([np.ones_like(values), values, squares, squares * values])


def _pad_selection(is_selected: np.ndarray) -> np.ndarray:
    """Return the indices at which `is_selected` is true, then some others as padding."""
    multiples = np.count_nonzero(is_selected) // _NEURON_COUNT_MULTIPLE + 1
    return np.argsort(~is_selected, kind="stable")[: multiples * _NEURON_COUNT_MULTIPLE]
