"""A run: everything that determines the result of one training job."""

from pathlib import Path

from lossjump.core.schema import NonNegativeFloat, PositiveInt, Settings
from lossjump.core.settings import Device, SampleSettings, TrainingConfig
from lossjump.io.problem_file import ProblemFile


class Run(TrainingConfig):
    """A training config with its problem file and, for a branch, the run that it starts from.

    The paper's runs have a `grid`. The runs of a user's problem have none.
    """

    problem: ProblemFile
    samples: SampleSettings | None = None
    parent: "Run | None" = None
    switch_epoch: PositiveInt | None = None  # None: the parent's last epoch

    @property
    def has_diagnostics(self) -> bool:
        """Whether it solves a user's equations by Gauss-Newton, and so gets error estimates."""
        return not self.grid and self.stage.is_least_squares and self.stage.loss != "data"

    @property
    def has_reference(self) -> bool:
        """Whether its history is scored against the problem's reference after training."""
        return not self.grid and bool(self.problem.spec.reference)

    def without_reference(self) -> "Run":
        """Return a copy whose problem has no `reference`: the run as training sees it."""
        spec = self.problem.spec.model_copy(update={"reference": None})
        return self.model_copy(update={"problem": self.problem.model_copy(update={"spec": spec})})

    def list_data_files(self) -> list[Path]:
        """Return the files that the problem names: its data, its reference and its inputs."""
        spec = self.problem.spec
        sources = filter(None, [*spec.list_training_sources(), spec.reference])
        return [path for source in sources for path in source.list_files(self.problem.path.parent)]


class MachineSettings(Settings):
    """How a run is computed. These settings are not part of its key."""

    device: Device = "auto"
    threads: PositiveInt = 1
    compile: bool = True
    save_seconds: NonNegativeFloat = 30.0
    jobs_per_gpu: PositiveInt | None = None  # set if jobs share a workstation's GPUs
