"""The inputs of the training loop: a nondimensionalized problem, its data and a model."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.jets import VALUE_JETS, Jets
from lossjump.core.models.loading import load_model
from lossjump.core.models.model import DerivativeEvaluator, Model
from lossjump.core.observations import Dataset
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import Units, choose_units, nondimensionalize_problem
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.settings import TrainingConfig

# Points per forward pass in `evaluate_fields`. The CPU's chunks are sized to stay in its cache.
_CPU_CHUNK_SIZE = 3000
_GPU_CHUNK_SIZE = 2**20


@dataclass(frozen=True)
class Task:
    """Everything that is constant during one training run.

    Attributes:
        config: The settings of the network and of the stage.
        original_problem: The problem in the user's units.
        problem: The problem in the network's units.
        data: The observations, in the user's units.
        units: The affine maps between the two systems of units.
        network: The model. Its parameters are passed separately, as one flat vector.
        tensor_template: An empty tensor with the run's dtype and device.
        compile: Whether to use compiled kernels.
        random_stream: The name of the random stream of the fixed collocation points.
    """

    config: TrainingConfig
    original_problem: PDE
    problem: PDE
    data: Dataset
    units: Units
    network: Model
    tensor_template: Tensor
    compile: bool = False
    random_stream: str = "fixed points"

    @classmethod
    def from_problem(
        cls,
        original_problem: PDE,
        data: Dataset,
        config: TrainingConfig,
        device: str = "cpu",
        compile: bool = False,
        parent: dict[str, Any] | None = None,
    ) -> "Task":
        """Return the task that trains on `original_problem` and `data` as `config` specifies.

        Args:
            original_problem: The problem in the user's units.
            data: The observations, in the user's units.
            config: The settings of the network and of the stage.
            device: The name of a torch device.
            compile: Whether to use compiled kernels.
            parent: A checkpoint. Its architecture and units override `config.network`,
                because its weights are valid only in the units that they were trained in. A
                `linearized` stage expands the network about those weights.
        """
        if parent:
            units = Units.from_dict(parent["units"])
        else:
            units = choose_units(config.network.units, original_problem, data.training)
        problem = nondimensionalize_problem(original_problem, units)
        if parent:
            network = load_model(parent["architecture"])
            if config.stage.linearized:
                assert isinstance(network, CompositeModel)
                network = network.linearize(parent["weights"])
        else:
            network = CompositeModel.from_settings(config.network, problem, config.seed)
        template = torch.empty(0, dtype=getattr(torch, config.precision), device=device)
        return cls(config, original_problem, problem, data, units, network, template, compile)

    @property
    def is_exactly_periodic(self) -> bool:
        """Whether the model is periodic by construction, so that no loss term must enforce it.

        A periodic embedding is not sufficient if the model has a series or the problem has an
        interface: either can differ between the two ends of a periodic axis.
        """
        model = self.network
        if (
            not isinstance(model, CompositeModel)
            or model.series
            or self.problem.interface_level_sets
        ):
            return False
        return bool(model.mlp.embedding.periodic)

    def initialize_weights(self) -> Tensor:
        """Return the initial parameter vector: the model's weights, then the fitted constants.

        In the network's units, each constant's initial guess is 0.
        """
        assert isinstance(self.network, CompositeModel)
        generator = torch.Generator().manual_seed(derive_stream_seed(self.config.seed, "weights"))
        weights = self.network.initialize_weights(self.config.network.initialisation, generator)
        constants = weights.new_zeros(len(self.problem.unknowns))
        return torch.cat([weights, constants]).to(self.tensor_template)

    def with_stage(self, **overrides: Any) -> "Task":
        """Return a copy whose stage has the fields in `overrides`, which are not validated."""
        stage = self.config.stage.model_copy(update=overrides)
        return replace(self, config=self.config.model_copy(update={"stage": stage}))

    def create_evaluator(self, jets: Jets) -> DerivativeEvaluator:
        """Return an evaluator of the derivatives `jets`, with the run's dtype and device."""
        return self.network.create_evaluator(jets, self.tensor_template, self.compile)

    def evaluate_fields(self, parameters: Tensor, points: Tensor) -> Tensor:
        """Return the fields, (fields, n), of the model with `parameters` at `points`, (axes, n).

        The points and the fields are in the network's units.
        """
        evaluator = self.create_evaluator(VALUE_JETS)
        chunks = points.split(_GPU_CHUNK_SIZE if points.is_cuda else _CPU_CHUNK_SIZE, dim=1)
        return torch.cat([evaluator.forward(parameters, chunk)[0][:, 0] for chunk in chunks], dim=1)
