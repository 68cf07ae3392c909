"""Layers that a user's module may contain, each mapping (n, WIDTH) to (n, WIDTH)."""

import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

WIDTH = 6


class Apply(nn.Module):
    """Computes `function(hidden, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, hidden):
        return self.function(hidden, *self.layers)


def apply_to_sequence(layer, select=lambda output: output):
    return Apply(lambda h, inner: select(inner(h.view(-1, 2, 3))).flatten(1), layer)


def apply_deprecated_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


def create_linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def compute_attention(hidden):
    return functional.scaled_dot_product_attention(*[hidden.view(-1, 1, 2, 3)] * 3).flatten(1)


def solve_linear_system(hidden):
    matrices = hidden[:, :4].view(-1, 2, 2) + 3 * torch.eye(2)
    return torch.linalg.solve(matrices, hidden[:, 4:, None])[..., 0].repeat(1, 3)


class Cube(torch.autograd.Function):
    """Has no forward-mode rule. Its backward rule is right if `factor` is 3."""

    @staticmethod
    def forward(context, values, factor):
        context.save_for_backward(values)
        context.factor = factor
        return values**3

    @staticmethod
    def backward(context, cotangent):
        return context.factor * context.saved_tensors[0] ** 2 * cotangent, None


ACTIVATIONS = ["GELU", "SiLU", "Softplus", "Mish", "Sigmoid", "LogSigmoid", "ELU", "Softsign"]
LAYERS = {name: getattr(nn, name) for name in ACTIVATIONS} | {
    "GELU_tanh": lambda: nn.GELU("tanh"),
    "Softmax": lambda: nn.Softmax(1),
    "LogSoftmax": lambda: nn.LogSoftmax(1),
    "GLU": lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH, eps=1e-6),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "BatchNorm": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "InstanceNorm": lambda: apply_to_sequence(nn.InstanceNorm1d(2, affine=True)),
    "normalize": lambda: Apply(functional.normalize),
    "Conv1d": lambda: apply_to_sequence(nn.Conv1d(2, 2, 3, padding=1)),
    "GRU": lambda: apply_to_sequence(nn.GRU(3, 3, batch_first=True), lambda output: output[0]),
    "attention": lambda: Apply(compute_attention),
    "Transformer": lambda: apply_to_sequence(
        nn.TransformerEncoderLayer(3, 1, 4, activation="gelu", batch_first=True).eval()
    ),
    "weight_norm": lambda: parametrizations.weight_norm(create_linear()),
    "weight_norm_hook": lambda: apply_deprecated_weight_norm(create_linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(create_linear()),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(create_linear()),
    "orthogonal": lambda: parametrizations.orthogonal(create_linear()),
    "complex": lambda: Apply(
        lambda h, inner: inner(h.to(torch.cfloat)).sin().imag, create_linear(dtype=torch.cfloat)
    ),
    "float_cast": lambda: Apply(lambda h, inner: inner(h.float()), create_linear()),
    "linear_solve": lambda: Apply(solve_linear_system),
    "custom_function": lambda: Apply(lambda h: Cube.apply(h, 3.0)),
}
