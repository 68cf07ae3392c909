"""Default training settings for a user's problem, shared by the pipeline and the Python API."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import describe_data_requirement
from lossjump.core.schema import Identifier, Settings, merge_mappings, validate_settings
from lossjump.core.settings import (
    FIRST_ORDER_OPTIMIZERS,
    NetworkSettings,
    Precision,
    SampleSettings,
    Stage,
    TrainingConfig,
)
from lossjump.errors import InputError

PRIMARY_BRANCH = "guarded"  # the branch whose result is reported as the solution

_GAUSS_NEWTON_BRANCH = {
    "epochs": 300,
    "tolerance": 1e-6,
    "points": {"residual": 450, "initial": 60, "boundary": 140, "growth": 4},
}
_DEFAULTS: dict[str, Any] = {
    "network": {
        "depth": 4,
        "width": 32,
        "waves": 24,
        "units": "scaled",
        "initialisation": "spread",
    },
    "switch": {
        "loss": "model",
        "epochs": 3000,
        "learning_rate": 1e-4,
        "decay": {"factor": 0.95, "every": 150},
        "points": {"residual": 1024, "initial": 100, "boundary": 200, "data": 2000},
    },
    "branches": {
        "plain": {},
        "sham": {"loss": "data"},
        "joint": {"weights": {"data": 1}},
        PRIMARY_BRANCH: {"optimizer": "guarded", **_GAUSS_NEWTON_BRANCH},
        "scratch_gn": {"optimizer": "gauss_newton", "scratch": True, **_GAUSS_NEWTON_BRANCH},
    },
}
_GAUSS_NEWTON_PRETRAINING = {
    "optimizer": "gauss_newton",
    "epochs": 100,
    "patience": 12,
    "tolerance": 1e-5,
    "points": {"data": 800},
}
_ADAM_PRETRAINING = {
    "epochs": 12000,
    "learning_rate": 3e-3,
    "decay": {"factor": 0.92, "every": 300},
    "patience": 3000,
    "points": {"data": 2000},
}
_LEARNING_RATE_KEYS = {"learning_rate", "decay", "warmup"}


class SolverDefaults(Settings):
    """The training settings of a user's problem: the defaults, with the user's overrides applied.

    Attributes:
        network: The architecture of every run.
        samples: How data are sampled from the solution, if the problem has no data.
        pretrain: The stage that fits the data.
        switch: The stage that follows the pretraining, before a branch's overrides.
        branches: Each branch's overrides of `switch`. None removes the branch.
    """

    network: NetworkSettings
    samples: SampleSettings = SampleSettings()
    pretrain: Stage
    switch: Stage
    branches: dict[Identifier, dict[str, Any] | None]

    @classmethod
    def from_overrides(
        cls, overrides: Mapping[str, Any], source: str, *key_prefix: str
    ) -> "SolverDefaults":
        """Return the defaults merged with `overrides`.

        If `overrides` gives the pretraining a learning rate, decay or warmup but no optimizer, it
        uses Adam, because Gauss-Newton has no learning rate.

        Raises:
            InputError: A setting is invalid. The message names `source`, and the setting's key
                under `key_prefix`.
        """
        pretrain_overrides = overrides.get("pretrain")
        if not isinstance(pretrain_overrides, Mapping):
            pretrain_overrides = {}
        implied_optimizer = "adam" if _LEARNING_RATE_KEYS & set(pretrain_overrides) else None
        optimizer = pretrain_overrides.get("optimizer", implied_optimizer)
        is_first_order = optimizer in FIRST_ORDER_OPTIMIZERS
        pretrain = _ADAM_PRETRAINING if is_first_order else _GAUSS_NEWTON_PRETRAINING
        values = merge_mappings(_DEFAULTS, {"pretrain": pretrain}, overrides)
        return validate_settings(cls, values, source, *key_prefix)

    @field_validator("branches")
    @classmethod
    def _require_primary_branch(cls, branches: dict[str, Any]) -> dict[str, Any]:
        if branches[PRIMARY_BRANCH] is None:
            raise ValueError(f"{PRIMARY_BRANCH} gives the answer, so it must stay")
        return branches

    def build_pretraining_config(
        self, seed: int, precision: Precision = "float32"
    ) -> TrainingConfig:
        """Return the pretraining's configuration for `seed`.

        It uses `precision` unless the optimizer is Gauss-Newton, which always uses float64.
        """
        precision = "float64" if self.pretrain.is_least_squares else precision
        return TrainingConfig(
            network=self.network, seed=seed, precision=precision, stage=self.pretrain
        )

    def get_branch_overrides(self, is_pretrained: bool) -> dict[str, dict[str, Any]]:
        """Return the overrides of `switch` for each branch that is trained, by branch name.

        Unless `is_pretrained`, there is no network to regularize toward and no switch to compare.
        Only the primary branch is then trained, by plain Gauss-Newton from a new initialization.
        """
        if is_pretrained:
            return {
                name: overrides
                for name, overrides in self.branches.items()
                if overrides is not None
            }
        overrides = self.branches[PRIMARY_BRANCH] or {}
        return {PRIMARY_BRANCH: merge_mappings(overrides, {"optimizer": "gauss_newton"})}

    def build_primary_config(self, seed: int, is_pretrained: bool, source: str) -> TrainingConfig:
        """Return the primary branch's configuration for `seed`, in float64.

        `is_pretrained` is as in `get_branch_overrides`.

        Raises:
            InputError: The branch's overrides give an invalid stage. The message names `source`.
        """
        overrides = self.get_branch_overrides(is_pretrained)[PRIMARY_BRANCH]
        values = merge_mappings(self.switch.model_dump(), overrides)
        stage = validate_settings(Stage, values, source, "branches", PRIMARY_BRANCH)
        return TrainingConfig(network=self.network, seed=seed, precision="float64", stage=stage)


def require_data(problem: PDE, source: str) -> None:
    """Raise InputError, prefixed by `source`, if `problem` cannot be solved without data."""
    if reason := describe_data_requirement(problem):
        raise InputError(f"{source}: {reason}")
    if not problem.unknowns:
        return
    from lossjump.core.splines.eigenvalues import supports_eigenproblem  # scipy is slow to import

    if not supports_eigenproblem(problem):
        raise InputError(
            f"{source}: data is missing. Extra conditions determine {', '.join(problem.unknowns)} "
            "only with at most 3 axes, on which all fields depend; with no coefficient that jumps "
            "inside a derivative; and if not all conditions are at the first time"
        )
