"""Detection of the settings that have no effect on a call of `solve` or `switch`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from lossjump.core.defaults import PRIMARY_BRANCH, SolverDefaults
from lossjump.core.schema import format_value, merge_mappings
from lossjump.core.settings import Stage
from lossjump.errors import InputError

type KeyPath = tuple[str, ...]
# The `reason` and `is_for_other_runs` of an UnusedSetting.
type _Cause = tuple[str, bool]

_FIRST_ORDER_KEYS = ("learning_rate", "decay", "warmup", "log_every")
_LEAST_SQUARES_KEYS = ("tolerance", "without", "points.growth")
_MODEL_LOSS_KEYS = (
    "weights",
    "anneal",
    "supervised",
    "sampling",
    "frequency_power",
    "points.residual",
    "points.initial",
    "points.boundary",
)
_PIPELINE_KEYS = ("checkpoint_every", "predictions", "compress")


class UnusedSetting(NamedTuple):
    """A setting that has no effect on a call.

    Attributes:
        key: Its dotted path, such as "switch.learning_rate".
        value: The value that the user set.
        reason: Why it has no effect.
        is_for_other_runs: Whether it can affect other runs, such as those of `lossjump study`, so
            that a problem file may contain it.
    """

    key: str
    value: Any
    reason: str
    is_for_other_runs: bool

    def __str__(self) -> str:
        return f"{self.key} = {self.value} has no effect: {self.reason}"


@dataclass(frozen=True)
class CallScope:
    """What one call of `solve` or `switch` trains.

    Attributes:
        defaults: The defaults with the problem's settings applied.
        stage: The stage of the primary branch.
        has_module: Whether the user's module replaces the network and its pretraining.
        has_data: Whether there are measured or sampled rows.
        is_sampled: Whether the rows are sampled from the problem's solution.
    """

    defaults: SolverDefaults
    stage: Stage
    has_module: bool
    has_data: bool
    is_sampled: bool

    @property
    def pretrains(self) -> bool:
        """Whether the call runs the pretraining stage."""
        return self.has_data and not self.has_module


def find_unused_settings(settings: Mapping[str, Any], scope: CallScope) -> list[UnusedSetting]:
    """Return each of the user's `settings` that has no effect within `scope`.

    A setting that only restates its default is not returned. The exception is `switch.optimizer`,
    whose default, adam, would otherwise be replaced silently by the primary branch's optimizer.
    """
    unused = []
    for path, value in _flatten_settings(settings):
        cause = _check_setting(path, value, scope)
        if cause and (path == ("switch", "optimizer") or not _is_default(settings, path)):
            unused.append(UnusedSetting(".".join(path), value, *cause))
    return unused


def _is_default(settings: Mapping[str, Any], path: KeyPath) -> bool:
    """Return whether `settings` resolve to the same values without the setting at `path`."""
    try:
        return _resolve_settings(settings) == _resolve_settings(_remove_setting(settings, path))
    except InputError:  # The other settings are invalid without it.
        return False


def _resolve_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults merged with `settings`, with each branch expanded to a full stage."""
    defaults = SolverDefaults.from_overrides(settings, "settings")
    values = defaults.model_dump()
    branches = {
        name: merge_mappings(values["switch"], overrides)
        for name, overrides in defaults.get_branch_overrides(is_pretrained=True).items()
    }
    primary = defaults.build_primary_config(seed=0, is_pretrained=True, source="settings")
    return values | {"branches": branches | {PRIMARY_BRANCH: primary.stage.model_dump()}}


def _remove_setting(settings: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
    """Return a copy of `settings` without the leaf at `path`."""
    remaining = {str(key): value for key, value in settings.items()}
    value = remaining.pop(path[0])
    if len(path) > 1:
        remaining[path[0]] = _remove_setting(value, path[1:])
    return remaining


def _flatten_settings(
    settings: Mapping[str, Any], prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf of `settings` with its path under `prefix`. A `scoring` grid is one leaf."""
    for key, value in settings.items():
        path = (*prefix, str(key))
        if isinstance(value, Mapping) and key != "scoring":
            yield from _flatten_settings(value, path)
        else:
            yield path, value


def _check_setting(path: KeyPath, value: Any, scope: CallScope) -> _Cause | None:
    """Return why `value` at `path` has no effect within `scope`, or None if it has one."""
    match path:
        case ("network", "units"):
            return None
        case ("network", key, *_) if scope.has_module and (
            key != "waves" or scope.defaults.network.waves
        ):
            return "switch keeps the architecture and the weights of the module", True
        case ("samples", key) if not scope.is_sampled and (
            key != "rows" or scope.defaults.samples.rows
        ):
            return (
                "rows are sampled only from a `solution`, if there are no `data` and rows > 0",
                True,
            )
        case ("pretrain", *_) if not scope.pretrains:
            prefix = "the module is already pretrained" if scope.has_module else "there are no data"
            return f"{prefix}, so there is no pretraining", True
        case ("pretrain", "scoring"):
            return "the history of the pretraining is not returned", True
        case ("pretrain", *keys):
            return _check_stage_setting(tuple(keys), value, scope.defaults.pretrain, scope)
        case ("switch", *keys):
            cause = _check_switch_setting(tuple(keys), value, scope)
            if cause is None:
                return None
            # Ignoring the requested optimizer would misrepresent the result, even if the
            # setting comes from a problem file.
            return cause[0], keys != ["optimizer"]
        case ("branches", name, *keys) if name == PRIMARY_BRANCH:
            return _check_stage_setting(tuple(keys), value, scope.stage, scope)
        case ("branches", _, _, *_):
            return f"only `lossjump study` trains other branches than {PRIMARY_BRANCH}", True
    return None


def _check_switch_setting(keys: KeyPath, value: Any, scope: CallScope) -> _Cause | None:
    """Check `keys` under `switch`, which the primary branch inherits unless it overrides them."""
    requested: Any = reduce(getitem, keys, scope.defaults.switch.model_dump())
    used: Any = reduce(getitem, keys, scope.stage.model_dump())
    if requested != used:
        key = ".".join(keys)
        reason = f"the branch {PRIMARY_BRANCH} is trained, which has {key} = {format_value(used)}"
        return f"{reason}; set branches.{PRIMARY_BRANCH}.{key} to change that", True
    return _check_stage_setting(keys, value, scope.stage, scope)


def _check_stage_setting(
    keys: KeyPath, value: Any, stage: Stage, scope: CallScope
) -> _Cause | None:
    """Return why `value` at `keys` has no effect on `stage`, or None if it has one."""
    key = ".".join(keys)

    def matches_key(*names: str) -> bool:
        return key in names or keys[0] in names

    if matches_key(*_PIPELINE_KEYS):
        return "it applies only to runs of the pipeline", True
    if key == "optimizer" and value not in (stage.optimizer, "guarded"):
        return f"without data, a fresh network is trained by {stage.optimizer}", False
    if matches_key(*_FIRST_ORDER_KEYS) and not stage.is_first_order:
        return (
            f"it applies to soap, muon, adam and sgd, and the optimizer is {stage.optimizer}",
            False,
        )
    if matches_key(*_LEAST_SQUARES_KEYS) and not stage.is_least_squares:
        return f"it applies to Gauss-Newton, and the optimizer is {stage.optimizer}", False
    if matches_key(*_MODEL_LOSS_KEYS) and stage.loss == "data":
        return "the loss is data", False
    if key == "derivative_weights" and stage.loss != "derivative":
        return f"the loss is {stage.loss}, not derivative", False
    data_settings = {"weights.data": stage.weights.data, "patience": stage.patience}
    if data_settings.get(key) and not scope.has_data:
        return "there are no data", False
    draws_batches = stage.loss == "data" or (stage.is_first_order and stage.weights.data)
    if key == "points.data" and not draws_batches:
        return "this stage draws no batches of the data", False
    if key == "anneal" and stage.anneal != 1 and not stage.weights.data:
        return "weights.data is 0", False
    if key == "restart" and not stage.restart:
        follows_pretraining = scope.pretrains and stage is scope.stage
        if not (follows_pretraining and stage.can_continue_optimizer(scope.defaults.pretrain)):
            return (
                "it needs the same optimizer after a pretraining by adam, soap or muon, "
                "without patience",
                False,
            )
    return None
