"""The paths of a plan's results, and the runs that each figure and table reads."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from lossjump.workflow.jobs.job import Job
from lossjump.workflow.manifest import ExperimentManifest, ManifestEntry
from lossjump.workflow.plan import Comparison, Plan, RunId
from lossjump.workflow.store.keys import compute_run_key
from lossjump.workflow.store.results import PRETRAIN, SETTINGS_FILE
from lossjump.workflow.sweep_runs import SweepBranch, add_sweep_runs

STORE_DIRECTORY = Path("results/store")

FIGURE_EXPERIMENTS: dict[str, tuple[str, ...]] = {
    "figure1": ("poisson_tanh", "poisson_relu3"),
    "figure1_tanh": ("poisson_tanh",),
    "figure1_relu3": ("poisson_relu3",),
    "figure2": ("burgers",),
    "figure3": ("heat",),
    "figure4": ("diffusion", "wave"),
    "figure5": ("diffusion", "wave"),
    "figure6": ("multistage",),
    "figure7": (),
    "kernels": (),
    "flow": (),
}
PAPER_FIGURES = tuple(f"figure{number}" for number in range(1, 8))
SPECTRUM_FIGURES = ("figure3", "figure5")
SWEEP_FIGURES = ("figure6_sweep", "figure6_chosen")

# Claims 5 and 6 are read from these experiments.
MODES_EXPERIMENT, STAGES_EXPERIMENT = "poisson_tanh", "multistage"
_CLAIM_FIGURE_EXPERIMENT = {"modes": MODES_EXPERIMENT, "signs": STAGES_EXPERIMENT}
# The claims whose controls each of these figures shows.
_CONTROL_FIGURE_CLAIMS = {
    "controls": (1, 2, 3, 4),
    "orders": (4,),
    "peaks": (1,),
    "prediction": (1,),
}
CLAIM_FIGURES = (*_CONTROL_FIGURE_CLAIMS, *_CLAIM_FIGURE_EXPERIMENT, "kernels", "flow")
FIGURES = (
    *FIGURE_EXPERIMENTS,
    *SWEEP_FIGURES,
    *_CONTROL_FIGURE_CLAIMS,
    *_CLAIM_FIGURE_EXPERIMENT,
    "remedies",
)


class ResultsLayout:
    """The directories of the runs in `plan`, under `root`.

    `get_job(run_id)` returns a run's training job, and is cached. `sweep_branches` has the
    branches of each experiment's target, whose runs are validated and added to `plan` here.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.root = f"results/{plan.config.scale}"
        self.get_job = cache(self._create_job)
        self.sweep_branches = {name: add_sweep_runs(plan, name) for name in plan.config.experiments}

    def get_run_directory(self, run_id: RunId) -> str:
        """Return the directory that receives the result files of `run_id`."""
        return f"{self.root}/runs/{run_id.experiment}/seed{run_id.seed}/{run_id.name}"

    def get_run_directories(
        self, runs: Iterable[tuple[str, list[str]]], seeds: Sequence[int]
    ) -> list[str]:
        """Return the distinct directories of `runs`, (experiment, run names) pairs, at `seeds`."""
        run_ids = (
            RunId(experiment, seed, name)
            for experiment, names in runs
            for seed in seeds
            for name in names
        )
        return [self.get_run_directory(run_id) for run_id in dict.fromkeys(run_ids)]

    def _create_job(self, run_id: RunId) -> Job:
        run = self.plan.get_run(run_id)
        parent_directory = (
            Path(self.get_run_directory(run_id._replace(name=PRETRAIN))) if run.parent else None
        )
        output_directory = Path(self.get_run_directory(run_id))
        return Job(
            run=run,
            key=compute_run_key(run),
            store=STORE_DIRECTORY,
            output_directory=output_directory,
            parent_directory=parent_directory,
        )

    def is_stored(self, job: Job) -> bool:
        """Return whether the store has a finished entry for `job`, without verifying checksums."""
        return (STORE_DIRECTORY / job.key / SETTINGS_FILE).exists()

    def get_seeds(self, experiment: str) -> tuple[int, ...]:
        """Return the seeds of the figures and tables of `experiment`."""
        return self.config.experiments[experiment].seeds or self.config.seeds

    def create_manifest(self, experiment: str) -> ExperimentManifest:
        """Return the runs of the target experiment_`experiment`, with their swept values."""
        seeds = self.get_seeds(experiment)

        def list_directories(branch: SweepBranch, name: str | None) -> list[str]:
            return self.get_run_directories([(branch.experiment, [name])], seeds) if name else []

        entries = [
            ManifestEntry(
                values=branch.values,
                grid_index=branch.grid_index,
                factors=branch.factors,
                run_directories=list_directories(branch, branch.branch),
                control_directories=list_directories(branch, branch.control_run),
            )
            for branch in self.sweep_branches[experiment]
        ]
        return ExperimentManifest(name=experiment, scale=self.config.scale, entries=entries)

    def get_figure_runs(self, figure: str) -> list[str]:
        """Return the directories of the runs that `figure` reads."""
        if figure == "remedies":
            return self.get_mitigation_runs()
        if figure == "prediction":
            return self.get_prediction_runs()
        if claims := _CONTROL_FIGURE_CLAIMS.get(figure):
            return self._get_control_runs(
                comparison
                for comparison in self.plan.comparisons
                if comparison.control.claim in claims
            )
        if figure in _CLAIM_FIGURE_EXPERIMENT:
            return self.get_figure_spectra(figure)
        if figure in SWEEP_FIGURES:
            return self.get_stage_runs()
        return self._get_experiment_runs(FIGURE_EXPERIMENTS[figure])

    def get_figure_spectra(self, figure: str) -> list[str]:
        """Return the directories of the runs whose spectra `figure` reads.

        The paper's figures show those of the first seed's pretraining and main branch.
        """
        if figure in _CLAIM_FIGURE_EXPERIMENT:
            return self._get_claim_branch_runs([_CLAIM_FIGURE_EXPERIMENT[figure]])
        names = FIGURE_EXPERIMENTS[figure] if figure in SPECTRUM_FIGURES else ()
        return [
            self.get_run_directory(RunId(name, self.get_seeds(name)[0], run_name))
            for name in names
            for run_name in (PRETRAIN, self.plan.branches[name][0])
        ]

    def serialize_figure_layout(self, figure: str) -> str:
        """Return, as JSON, what `figure` needs besides its runs: claim rows or remedy names."""
        if figure in _CONTROL_FIGURE_CLAIMS:
            return self.serialize_claim_rows()
        experiment = _CLAIM_FIGURE_EXPERIMENT.get(figure)
        names = (experiment,) if experiment else FIGURE_EXPERIMENTS.get(figure, ())
        remedies = {name: self.config.experiments[name].remedy for name in names}
        return json.dumps(
            {"remedies": {name: remedy for name, remedy in remedies.items() if remedy}}
        )

    def get_jump_runs(self) -> list[str]:
        """Return the directories of the runs in the paper's figures, which jumps.csv reads."""
        return self._get_experiment_runs(
            experiment for figure in PAPER_FIGURES for experiment in FIGURE_EXPERIMENTS[figure]
        )

    def get_stage_runs(self) -> list[str]:
        """Return the directories of Figure 6's sweep: each multistage_* experiment's branches."""
        runs = (
            item
            for item in self.plan.branches.items()
            if item[0].startswith(f"{STAGES_EXPERIMENT}_")
        )
        return self.get_run_directories(runs, self.config.claim_seeds)

    def get_claim_spectra(self) -> list[str]:
        """Return the directories of the runs whose spectra the claims table reads."""
        return self._get_claim_branch_runs([MODES_EXPERIMENT, STAGES_EXPERIMENT])

    def get_claim_runs(self) -> list[str]:
        """Return the directories of all runs that the claims table reads."""
        runs = self._get_control_runs(self.plan.comparisons) + self.get_claim_spectra()
        return list(dict.fromkeys(runs + self.get_prediction_runs()))

    def get_prediction_runs(self) -> list[str]:
        """Return the directories of claim 1's branches and of their linearizations."""
        runs = (
            (comparison.control.experiment, [comparison.branch, comparison.prediction])
            for comparison in self.plan.comparisons
            if comparison.prediction
        )
        return self.get_run_directories(runs, self.config.claim_seeds)

    def serialize_claim_rows(self) -> str:
        """Return, as JSON, the runs that the claims table and the controls figure compare."""
        rows = [
            comparison.control.model_dump(exclude={"switch"})
            | {"branch": comparison.branch, "sham": comparison.control_run}
            | {"prediction": comparison.prediction}
            for comparison in self.plan.comparisons
        ]
        claim_branches = {
            key: {"experiment": name, "branch": self._get_claim_branch(name)}
            for key, name in (("modes", MODES_EXPERIMENT), ("stages", STAGES_EXPERIMENT))
        }
        return json.dumps({"controls": rows, **claim_branches}, sort_keys=True)

    def get_mitigation_runs(self) -> list[str]:
        """Return the directories of the runs that compare the remedies."""
        return self.get_run_directories(self.plan.mitigations.items(), self.config.seeds)

    def _get_control_runs(self, comparisons: Iterable[Comparison]) -> list[str]:
        runs = (
            (comparison.control.experiment, [comparison.branch, comparison.control_run])
            for comparison in comparisons
        )
        return self.get_run_directories(runs, self.config.claim_seeds)

    def _get_claim_branch(self, experiment: str) -> str:
        """Return the claim 1 branch of `experiment`, which may stop early, else its main branch."""
        comparisons = (
            comparison
            for comparison in self.plan.comparisons
            if comparison.control.experiment == experiment
        )
        return next(
            (comparison.branch for comparison in comparisons if comparison.control.claim == 1),
            self.plan.branches[experiment][0],
        )

    def _get_claim_branch_runs(self, experiments: Iterable[str]) -> list[str]:
        runs = ((name, [PRETRAIN, self._get_claim_branch(name)]) for name in experiments)
        return self.get_run_directories(runs, self.config.claim_seeds)

    def _get_experiment_runs(self, experiments: Iterable[str]) -> list[str]:
        return [
            directory
            for name in dict.fromkeys(experiments)
            for directory in self.get_run_directories(
                [(name, [PRETRAIN, *self.plan.branches[name]])], self.get_seeds(name)
            )
        ]
