"""Decides when to search for new waves, with exponential backoff after a failed search."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from lossjump.core.control.actions import Action, AddWaves
from lossjump.core.control.controller import StepInfo
from lossjump.core.optimizers.levenberg_marquardt import LMStep


@dataclass(frozen=True)
class EnrichmentOptions:
    """The intervals between searches, in steps. A search costs as much as several steps.

    Attributes:
        interval: Before the first search of a new network, and after the first failed one.
        short_interval: Before the first search of a pretrained network, and after a success.
        backoff_factor: Each further failure multiplies `interval` by this.
        max_backoff: The largest such multiplier.
    """

    interval: int = 10
    short_interval: int = 3
    backoff_factor: int = 2
    max_backoff: int = 6


@dataclass
class EnrichmentState:
    """The steps until the next search, and the number of consecutive failed ones."""

    steps_until_search: int = EnrichmentOptions.interval
    failed_search_count: int = 0


@dataclass
class BasisEnrichment:
    """Adds waves while the loss is at least `tolerance` squared.

    Attributes:
        search: Returns the vectors of the waves that would help a step, best first.
        get_capacity: Returns how many more waves the model may have.
    """

    tolerance: float
    search: Callable[[LMStep], list[Tensor]]
    get_capacity: Callable[[], int]
    options: EnrichmentOptions = field(default_factory=EnrichmentOptions)
    state: EnrichmentState = field(default_factory=EnrichmentState)

    @property
    def is_exhausted(self) -> bool:
        """Whether the last search failed, or the model may have no more waves."""
        return self.state.failed_search_count > 0 or self.get_capacity() <= 0

    def update(self, info: StepInfo) -> list[Action]:
        """Add waves if a search is due after the step in `info`, and finds some."""
        vectors = [] if info.termination else self.select_waves(info.step)
        return [AddWaves(vectors)] if vectors else []

    def select_waves(self, step: LMStep) -> list[Tensor]:
        """Count `step`, and return the vectors of the waves to add after it."""
        options, state, capacity = self.options, self.state, self.get_capacity()
        state.steps_until_search -= 1
        if state.steps_until_search > 0 or capacity <= 0 or step.problem.loss < self.tolerance**2:
            return []
        if vectors := self.search(step)[:capacity]:
            self.state = EnrichmentState(options.short_interval)
        else:
            backoff = min(options.backoff_factor**state.failed_search_count, options.max_backoff)
            self.state = EnrichmentState(options.interval * backoff, state.failed_search_count + 1)
        return vectors
