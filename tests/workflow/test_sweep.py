"""The runs that an experiment's `sweep` expands into, and its error messages."""

from pathlib import Path

import pytest

from helpers import PROBLEM_DIRECTORY, ROOT
from lossjump.errors import InputError
from lossjump.workflow.config import load_config
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.sweep import MAX_SWEEP_SIZE

GRID = {
    "network.activation": ["tanh", "gelu"],
    "network.width": [20, 40],
    "switch.learning_rate": [1e-4, 1e-5],
}


def create_layout(sweep, **settings):
    overrides = {"experiments": {"mine": {"like": "heat", "sweep": sweep, **settings}}}
    return ResultsLayout(
        Plan(load_config(ROOT / "config/config.yaml", overrides), PROBLEM_DIRECTORY)
    )


def get_runs_by_directory(layout):
    """Return the branches of the experiment `mine` at seed 0, by (directory, name)."""
    run_ids = (RunId(item.experiment, 0, item.branch) for item in layout.sweep_branches["mine"])
    return {(run_id.experiment, run_id.name): layout.plan.get_run(run_id) for run_id in run_ids}


def test_sweep_trains_each_combination_and_shares_pretraining():
    layout = create_layout(GRID, seeds=[0, 1, 2])
    runs = get_runs_by_directory(layout)
    assert {
        key: (run.network.activation, run.network.width, run.stage.learning_rate)
        for key, run in runs.items()
    } == {
        (f"mine-{activation}-{width}", f"switch15000_lr{rate}"): (activation, width, float(rate))
        for activation in ("tanh", "gelu")
        for width in (20, 40)
        for rate in ("1e-4", "1e-5")
    }
    assert all(run.parent.network == run.network for run in runs.values())
    assert runs["mine-tanh-40", "switch15000_lr1e-4"] == layout.plan.get_run(
        RunId("heat", 0, "switch15000_lr1e-4")
    )
    directories = layout.create_manifest("mine").list_run_directories()
    assert len(directories) == 24 and len({Path(path).parent for path in directories}) == 12


def test_added_value_keeps_existing_runs_whatever_the_order_or_spelling():
    respelled_grid = {
        "switch.learning_rate": ["0.00001", "1e-4"],
        "network.width": ["40", "30", "2e1"],
        "network.activation": ["gelu", "tanh"],
    }
    runs, more_runs = (
        get_runs_by_directory(create_layout(grid)) for grid in (GRID, respelled_grid)
    )
    assert len(more_runs) == 12 and {key: more_runs[key] for key in runs} == runs


def test_list_of_grids_varies_one_factor_at_a_time():
    features = ["null", {"count": 4, "scale": "2.0"}]
    layout = create_layout([{"network.fourier_features": features}, {"remedy": [None, "warmup"]}])
    assert [tuple(item.values.values()) for item in layout.sweep_branches["mine"]] == [
        ("none", "none"),
        ("{count: 4, scale: 2}", "none"),
        ("none", "none"),
        ("none", "warmup"),
    ]
    assert len(get_runs_by_directory(layout)) == 3


def test_mapping_values_set_several_keys_together():
    layout = create_layout({"network": [{"width": 8, "depth": 2}, {"width": 16}]})
    assert [item.values["network"] for item in layout.sweep_branches["mine"]] == [
        "{depth: 2, width: 8}",
        "{depth: 5, width: 16}",
    ]


def test_swept_rate_replaces_inherited_learning_rates():
    layout = create_layout({"switch.learning_rate": [3e-4]}, like="poisson_tanh")
    assert [name for _, name in get_runs_by_directory(layout)] == [
        "switch20000_lr3e-4",
        "switch10000_lr3e-4",
    ]


def test_optimizer_without_rate_has_one_run_for_all_rates():
    sweep = {"switch.optimizer": ["adam", "lbfgs"], "switch.learning_rate": [1e-4, 1e-5]}
    layout = create_layout(sweep, switch={"sampling": "fixed"})
    assert [item.branch for item in layout.sweep_branches["mine"]] == [
        "switch15000_lr1e-4-adam",
        "switch15000_lr1e-5-adam",
        "switch15000-lbfgs",
        "switch15000-lbfgs",
    ]


def test_control_run_has_branch_optimizer_and_is_shared_across_loss_weights():
    sweep = {"switch.optimizer": ["adam", "soap"], "switch.weights.boundary": [1, 10]}
    layout = create_layout(sweep, sham=True)
    branches = layout.sweep_branches["mine"]
    assert len({item.control_run for item in branches}) == 2
    for item in branches:
        run, control_run = (
            layout.plan.get_run(RunId(item.experiment, 0, name))
            for name in (item.branch, item.control_run)
        )
        assert (run.stage.loss, control_run.stage.loss) == ("model", "data")
        assert control_run.parent == run.parent
        assert control_run.stage.optimizer == item.values["switch.optimizer"]


def test_sweep_over_problem_files_with_inherited_axis_removed(tmp_path):
    path = tmp_path / "my $problem.yaml"
    path.write_text(
        "domain: {x: [0, 1]}\nequations: [u_x = 1]\nconditions: {x = 0: u = 0}\nsolution: x"
    )
    layout = create_layout({"problem": ["poisson", str(path)]}, problem="poisson", grid={"t": None})
    runs = get_runs_by_directory(layout)
    assert [run.problem.path.name for run in runs.values()] == ["poisson.yaml", path.name]
    assert all(directory.replace("-", "").isalnum() for directory, _ in runs)


def test_null_removes_inherited_sweep():
    layout = create_layout(None, like="architectures")
    assert list(get_runs_by_directory(layout)) == [
        ("mine", layout.plan.branches["architectures"][0]),
    ]


@pytest.mark.parametrize(
    ("sweep", "settings", "expected_message"),
    [
        ({"network.widht": [8]}, {}, "sweep.network.widht = 8: unknown key; did you mean 'width'"),
        ({"network.width": 8}, {}, "network.width needs a list of values, as in [8]"),
        ({"network.width": []}, {}, "network.width needs at least one value"),
        ({"network": {"width": [8]}}, {}, "join nested keys with dots, as in network.width"),
        (["network.width"], {}, "expected a list of values for each key"),
        ({"seed": [0, 1]}, {}, "seed cannot be swept"),
        ({"network.width": [8, 0]}, {}, "sweep.network.width = 0"),
        ({"switch.loss": ["model", "ritz"]}, {}, "mine.sweep.switch: loss = 'ritz'"),
        (GRID | {"switch.learning_rate": ["1e-4", 0.0001]}, {}, "two of its values give 1e-4"),
        ({"switch.epochs": [5]}, {"remedy": "guarded"}, "switch.epochs = 5 has no effect"),
        (
            {key: [*range(1, 1001)] for key in ("network.width", "switch.epochs", "switch.warmup")},
            {},
            f"has 1,000,000,000 combinations; the limit is {MAX_SWEEP_SIZE}",
        ),
        ({"network.width": [*range(1, 18)]}, {"like": "poisson_tanh"}, "102 branches per seed"),
    ],
)
def test_invalid_sweep_is_refused_with_its_cause(sweep, settings, expected_message):
    with pytest.raises(InputError) as error:
        create_layout(sweep, **settings)
    assert expected_message in str(error.value)
