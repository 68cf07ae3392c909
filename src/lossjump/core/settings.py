"""The settings of a network and of its training.

Field names are configuration keys, which docs/configuration.md describes for users. Equation
numbers refer to the paper, arXiv:2405.03095.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lossjump.core.schema import (
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Settings,
    ZeroOrMore,
)

MAX_POINTS = 10_000_000
_MAX_DEPTH = 32
_MAX_WIDTH = 4096
_MAX_WAVES = 1000
_MAX_FOURIER_FEATURES = 1024
_MAX_FOURIER_SCALE = 1000
_MAX_DERIVATIVE_WEIGHTS = 5  # orders 0 to 4

FIRST_ORDER_OPTIMIZERS = ("adam", "sgd", "soap", "muon", "guarded_adam", "guarded_soap")
STATEFUL_OPTIMIZERS = ("adam", "soap", "muon")  # those whose state `restart: false` keeps

Precision = Literal["float32", "float64"]
OptimizerName = Literal[
    "adam",
    "sgd",
    "soap",
    "muon",
    "guarded_adam",
    "guarded_soap",
    "lbfgs",
    "gauss_newton",
    "guarded",
]
SolverComponent = Literal[
    "guard",
    "data",
    "momentum",
    "geodesic",
    "adaptive points",
    "horizon",
    "splines",
    "search",
    "polish",
]
Device = Literal["auto", "cpu", "cuda"]
PointCount = Annotated[PositiveInt, Field(le=MAX_POINTS)]


def _check_grid_size(grid: dict[str, int]) -> dict[str, int]:
    if math.prod(grid.values()) > MAX_POINTS:
        raise ValueError(f"expected at most {MAX_POINTS:,} points in all")
    return grid


# The number of points along each axis, by axis name.
Grid = Annotated[dict[str, Annotated[PositiveInt, Field(ge=2)]], AfterValidator(_check_grid_size)]


class FourierFeatureSettings(Settings):
    """Random Fourier features: cos(k . x) and sin(k . x) become inputs of the first layer.

    Attributes:
        count: The number of wave vectors k.
        scale: The standard deviation of each component of k, in radians per unit of the
            network's coordinates (see `NetworkSettings.units`).
    """

    count: Annotated[PositiveInt, Field(le=_MAX_FOURIER_FEATURES)]
    scale: Annotated[PositiveFloat, Field(le=_MAX_FOURIER_SCALE)]


class NetworkSettings(Settings):
    """The architecture and the initialization of the network.

    Attributes:
        depth: The number of hidden layers.
        width: The number of neurons in each hidden layer.
        activation: The activation function. relu3 is max(z, 0)^3 / 6, and gelu is the exact form,
            z Phi(z).
        fourier_features: The random Fourier features in front of the first layer, if any.
        initialisation: glorot: Glorot normal weights and zero biases. fan_in: weights and biases
            uniform in +-1/sqrt(fan-in). spread: LeCun normal weights, uniform biases, and an output
            layer multiplied by 0.01.
        units: given: the user's units. centred: the axes are shifted to the domain's center.
            scaled: axes, fields and equations are nondimensionalized to order 1.
        waves: The maximum number of plane waves that Gauss-Newton may add to the network.
    """

    depth: Annotated[PositiveInt, Field(le=_MAX_DEPTH)] = 5
    width: Annotated[PositiveInt, Field(le=_MAX_WIDTH)] = 40
    activation: Literal["tanh", "relu3", "sin", "gelu", "silu", "softplus"] = "tanh"
    fourier_features: FourierFeatureSettings | None = None
    initialisation: Literal["glorot", "fan_in", "spread"] = "glorot"
    units: Literal["given", "centred", "scaled"] = "given"
    waves: Annotated[NonNegativeInt, Field(le=_MAX_WAVES)] = 0


class LearningRateDecay(Settings):
    """A step schedule: the learning rate is multiplied by `factor` once per `every` epochs."""

    factor: Annotated[PositiveFloat, Field(le=1)] = 1.0
    every: PositiveInt = 1000


class LossWeights(Settings):
    """The weight of each loss term: the lambdas of Eq. 4.

    Attributes:
        residual: The residuals of the equations.
        initial: The initial conditions.
        boundary: The boundary conditions.
        supervised: The error at the points in `Stage.supervised`.
        data: The data loss, which a positive weight adds to the model loss.
    """

    residual: NonNegativeFloat = 1.0
    initial: NonNegativeFloat = 1.0
    boundary: NonNegativeFloat = 1.0
    supervised: NonNegativeFloat = 0.0
    data: NonNegativeFloat = 0.0


class PointCounts(Settings):
    """The number of points per step.

    Attributes:
        residual: Collocation points in the interior.
        initial: Points for the initial conditions.
        boundary: Points for the boundary conditions, divided among the faces.
        data: Data rows. A larger table is sampled in batches of this size.
        growth: The maximum factor by which Gauss-Newton may increase the number of points.
    """

    residual: PointCount = 1024
    initial: PointCount = 100
    boundary: PointCount = 100
    data: PointCount = MAX_POINTS
    growth: Annotated[PositiveFloat, Field(ge=1)] = 1.0


class SampleSettings(Settings):
    """How synthetic observations are sampled from a problem's solution.

    Attributes:
        rows: The number of rows.
        noise: The standard deviation of the added Gaussian noise, relative to that of each field.
        fields: The names of the observed fields. None means all.
    """

    rows: Annotated[NonNegativeInt, Field(le=MAX_POINTS)] = 2000
    noise: NonNegativeFloat = 0.0
    fields: OneOrMore[str] | None = None


class Stage(Settings):
    """One phase of training: a loss, an optimizer and their settings.

    Attributes:
        loss: data (Eq. 1), derivative (Eq. 2), model (Eq. 4) or ritz (Eq. 5-6).
        optimizer: gauss_newton is Levenberg-Marquardt. guarded adds a proximal penalty toward the
            pretrained network and a data penalty. muon updates the matrices between hidden layers,
            and leaves the other parameters to Adam. guarded_adam and guarded_soap run inside a
            `GuardedOptimizer`.
        epochs: The number of updates, or their maximum if the stage can stop early.
        learning_rate: The initial learning rate of a first-order optimizer.
        decay: The schedule of the learning rate.
        warmup: The number of epochs over which the learning rate increases linearly.
        restart: Whether the optimizer's state starts at zero. Otherwise it is the parent run's.
        linearized: Whether the network is replaced by its first-order expansion in the weights,
            about those at the switch.
        weights: The weight of each loss term.
        anneal: `weights.data` is multiplied by anneal^(epoch / epochs).
        derivative_weights: The weight of each derivative order in Eq. 2, from order 0.
        frequency_power: p, where the residual's n-th sine mode along x is multiplied by n^-p.
        supervised: The points at which the solution is prescribed, as expressions by axis name.
        sampling: The collocation points. fresh: resampled each epoch. fixed: sampled once. grid:
            the training grid.
        points: The number of points per step.
        compress: Whether a large fixed grid may be replaced by its Gauss quadrature rule.
        scoring: The number of cells along each axis. The error is computed at their centers.
        log_every: The number of epochs between rows of the history.
        checkpoint_every: The number of epochs between checkpoints. The last epoch always has one.
        predictions: Whether a prediction is stored for some rows of the history or for all.
        patience: The stage stops after this many epochs without a lower validation loss.
        tolerance: Gauss-Newton stops once its estimated relative error is below this.
        without: The components of the Gauss-Newton solver that are disabled.
    """

    loss: Literal["data", "model", "derivative", "ritz"] = "data"
    optimizer: OptimizerName = "adam"
    epochs: PositiveInt
    learning_rate: PositiveFloat = 1e-3
    decay: LearningRateDecay = LearningRateDecay()
    warmup: NonNegativeInt = 0
    restart: bool = True
    linearized: bool = False
    weights: LossWeights = LossWeights()
    anneal: Annotated[PositiveFloat, Field(le=1)] = 1.0
    derivative_weights: Annotated[
        OneOrMore[NonNegativeFloat], Field(max_length=_MAX_DERIVATIVE_WEIGHTS)
    ] = (0.0, 1.0)
    frequency_power: NonNegativeFloat = 0.0
    supervised: tuple[dict[str, str], ...] = ()
    sampling: Literal["fresh", "fixed", "grid"] = "fresh"
    points: PointCounts = PointCounts()
    compress: bool = True
    scoring: Grid | None = None
    log_every: PositiveInt = 100
    checkpoint_every: PositiveInt | None = None
    predictions: Literal["some", "all"] = "some"
    patience: PositiveInt | None = None
    tolerance: NonNegativeFloat = 0.0
    without: ZeroOrMore[SolverComponent] = ()

    @property
    def is_first_order(self) -> bool:
        """Whether the optimizer is one of FIRST_ORDER_OPTIMIZERS."""
        return self.optimizer in FIRST_ORDER_OPTIMIZERS

    @property
    def is_least_squares(self) -> bool:
        """Whether the optimizer is Gauss-Newton, with or without the penalties."""
        return self.optimizer in ("gauss_newton", "guarded")

    def can_continue_optimizer(self, parent: "Stage") -> bool:
        """Return whether the stage `parent` leaves a state that this stage's optimizer can load."""
        # Early stopping restores an epoch whose optimizer state was not saved.
        is_saved = parent.optimizer in STATEFUL_OPTIMIZERS and not parent.patience
        return is_saved and self.optimizer == parent.optimizer

    def is_checkpoint_epoch(self, epoch: int) -> bool:
        """Return whether a checkpoint is saved after `epoch` updates."""
        is_interval_multiple = (
            self.checkpoint_every is not None and epoch % self.checkpoint_every == 0
        )
        return epoch == self.epochs or (0 < epoch < self.epochs and is_interval_multiple)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.is_least_squares and (self.loss == "ritz" or self.frequency_power):
            raise ValueError("Gauss-Newton needs a pointwise sum of squares as its loss")
        if self.optimizer == "lbfgs" and self.sampling == "fresh" and self.loss != "data":
            raise ValueError("L-BFGS needs the same points at each step: set sampling to fixed")
        if not self.is_first_order and self.anneal != 1:
            raise ValueError("anneal needs the optimizer adam, sgd, soap or muon")
        if self.weights.supervised and not self.supervised:
            raise ValueError("weights.supervised needs a list of points under supervised")
        return self


class TrainingConfig(Settings):
    """The configuration of one training run.

    Attributes:
        network: The architecture and the initialization.
        seed: The seed from which every random stream of the run is derived.
        precision: The floating-point type.
        grid: If set, the training data are the solution on an equidistant grid of these sizes.
        stage: The loss, the optimizer and their settings.
    """

    network: NetworkSettings
    seed: NonNegativeInt
    precision: Precision
    grid: Grid | None = None
    stage: Stage
