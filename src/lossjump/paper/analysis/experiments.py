"""The results of an experiment's target: its runs by combination, and its jumps.csv."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lossjump.analysis.jumps import compute_sustained_rise, is_jump
from lossjump.analysis.spectra import compute_windowed_amplitudes
from lossjump.paper.analysis.jumps import build_jump_table
from lossjump.paper.analysis.runs import RunCollection
from lossjump.workflow.manifest import ExperimentManifest, ManifestEntry
from lossjump.workflow.store.results import StoredRun


@dataclass(frozen=True)
class BranchResults:
    """The `runs` of a manifest's `entry`, one per seed, and their `control_runs`, if any."""

    entry: ManifestEntry
    runs: list[StoredRun]
    control_runs: list[StoredRun]


class ExperimentResults:
    """The finished runs of `manifest`.

    Attributes:
        runs: All branches and control runs, each once.
        branches: One per entry of the manifest.
    """

    def __init__(self, manifest: ExperimentManifest) -> None:
        self.manifest = manifest
        directories = manifest.list_run_directories()
        self.runs = RunCollection(map(Path, directories))
        runs = dict(zip(directories, self.runs.all, strict=True))
        self.branches = [
            BranchResults(
                entry,
                [runs[directory] for directory in entry.run_directories],
                [runs[directory] for directory in entry.control_directories],
            )
            for entry in manifest.entries
        ]

    def build_table(self) -> pd.DataFrame:
        """Return the jump table, with a row per combination, branch and seed.

        It also has a column per swept key, the comparison with the control run if there is one,
        and each run's `directory`. A combination that several grids contain appears once.
        """
        table = pd.concat(map(_build_branch_table, self.branches), ignore_index=True)
        swept_keys = list(self.manifest.entries[0].values)
        table = table.drop_duplicates([*swept_keys, "directory"], ignore_index=True)
        middle_columns = table.columns.drop(["experiment", *swept_keys, "directory"])
        table = table.assign(experiment=self.manifest.name)
        return table[["experiment", *swept_keys, *middle_columns, "directory"]]


def _build_branch_table(branch: BranchResults) -> pd.DataFrame:
    table = build_jump_table(branch.runs).assign(**branch.entry.values)
    if branch.control_runs:
        rises = [compute_sustained_rise(run.history) for run in branch.runs]
        control_rises = [compute_sustained_rise(run.history) for run in branch.control_runs]
        table["sham_sustained_ratio"] = [rise.ratio for rise in control_rises]
        jumped = pd.Series(list(map(is_jump, rises, control_rises)), dtype="boolean")
        # Without a full window in both histories, the rule cannot be evaluated.
        ratios = table[["sustained_ratio", "sham_sustained_ratio"]]
        table["jumped"] = jumped.mask(ratios.isna().any(axis=1))
    return table.assign(directory=branch.entry.run_directories)


def compute_switch_and_peak_spectra(run: StoredRun) -> np.ndarray:
    """Return the windowed amplitudes of the error of `run`, (2, frequencies).

    They are those of the first field along the first axis, as the root mean square over the other
    axes. The first row is the switch, and the second the snapshot with the largest finite error.
    """
    predictions = run.predictions
    snapshot_errors = run.history.set_index("epoch")["error"][predictions.epochs].to_numpy()
    peak_index = int(np.nan_to_num(snapshot_errors, nan=0, posinf=0).argmax())
    errors = (predictions.values[[0, peak_index]] - predictions.truth)[..., 0].reshape(2, -1)
    # A grid with cuts is stored as a list of points. The error inside a cut is taken as zero.
    points = predictions.points.reshape(errors.shape[1], -1)
    indices = np.array([np.unique(column, return_inverse=True)[1] for column in points.T])
    grid_errors = np.zeros((2, *(indices.max(axis=1) + 1)))
    grid_errors[:, *indices] = errors
    slices = grid_errors.reshape(2, grid_errors.shape[1], -1)
    amplitudes = compute_windowed_amplitudes(slices, 1, run.stage["scoring"] is None)
    return np.sqrt((amplitudes**2).mean(axis=2))
