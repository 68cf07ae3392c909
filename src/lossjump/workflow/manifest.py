"""The manifest of an experiment's target: the runs that its table and figures read."""

from lossjump.core.schema import Settings


class ManifestEntry(Settings):
    """One branch of one combination of a sweep, over all seeds.

    Attributes:
        values: The text of its value of each swept key.
        grid_index: The index of the combination's grid in `sweep`.
        factors: The text of each setting that distinguishes it within that grid.
        run_directories: The branch's directory for each seed.
        control_directories: Those of its control run, or none if it has no control run.
    """

    values: dict[str, str]
    grid_index: int
    factors: dict[str, str]
    run_directories: list[str]
    control_directories: list[str]


class ExperimentManifest(Settings):
    """The `entries` of the experiment `name` at `scale`, in the order of its sweep."""

    name: str
    scale: str
    entries: list[ManifestEntry]

    def list_run_directories(self) -> list[str]:
        """Return the distinct directories of all branches and control runs."""
        directories = (
            directory
            for entry in self.entries
            for directory in (*entry.run_directories, *entry.control_directories)
        )
        return list(dict.fromkeys(directories))
