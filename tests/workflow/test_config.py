"""Loading the workflow's config, and the plan of runs that it describes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import PROBLEM_DIRECTORY, ROOT
from lossjump.core.settings import MAX_POINTS, NetworkSettings
from lossjump.errors import InputError
from lossjump.io.build import parse_number
from lossjump.workflow.config import load_config
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.store import source_digest
from lossjump.workflow.store.keys import compute_run_key, list_training_modules
from lossjump.workflow.store.source_digest import PACKAGE_DIRECTORY
from lossjump.workflow.sweep import format_learning_rate


def create_plan(**overrides):
    return Plan(load_config(ROOT / "config" / "config.yaml", overrides), PROBLEM_DIRECTORY)


def make_heat_overrides(**overrides):
    return {"experiments": {"heat": overrides}}


def get_main_run(plan, experiment):
    return plan.get_run(RunId(experiment, 0, plan.branches[experiment][0]))


@pytest.fixture(scope="module")
def paper_plan():
    return create_plan(scale="paper")


def get_schedule(stage):
    return stage.epochs, stage.learning_rate, stage.decay.factor, stage.decay.every


def get_loss_weights(stage):
    weights = stage.weights
    return weights.residual, weights.initial, weights.boundary, weights.supervised, weights.data


@pytest.mark.parametrize("activation", ["tanh", "relu3"])
def test_paper_scale_matches_figure_1_settings(paper_plan, activation):
    name = f"poisson_{activation}"
    runs = [paper_plan.get_run(RunId(name, 0, branch)) for branch in paper_plan.branches[name]]
    assert {(run.switch_epoch, run.stage.learning_rate, run.stage.epochs) for run in runs} == {
        (epoch, rate, 10_000)
        for epoch in (20_000, 50_000, 80_000)
        for rate in (1e-3, 1e-4, 1e-5, 1e-6)
    }
    for run in runs:
        assert (run.network.depth, run.network.width, run.network.activation) == (
            3,
            320,
            activation,
        )
        assert run.grid == {"x": 5120}
        assert get_schedule(run.parent.stage) == (100_000, 1e-3, 0.92, 1000)
        assert get_loss_weights(run.stage) == (1, 10, 10, 0, 0)
        assert (run.parent.stage.loss, run.stage.loss) == ("data", "model")
        assert run.parent.stage.optimizer == run.stage.optimizer == "adam"


@pytest.mark.parametrize("name", ["burgers", "heat", "diffusion", "wave"])
def test_paper_scale_matches_section_3_settings(paper_plan, name):
    run = get_main_run(paper_plan, name)
    assert run.problem.path.stem.startswith(name)
    assert run.network == NetworkSettings(
        depth=5, width=40, activation="tanh", initialisation="glorot", units="given"
    )
    assert not run.network.waves
    assert run.grid == {"x": 500, "t": 11}
    assert run.stage.scoring is None
    assert get_schedule(run.parent.stage) == (50_000, 1e-3, 0.92, 1000)
    assert run.switch_epoch == 50_000
    assert get_schedule(run.stage) == (50_000, 1e-5 if name == "burgers" else 1e-4, 0.95, 1000)
    points = run.stage.points
    assert (run.stage.sampling, points.residual, points.initial, points.boundary) == (
        "fresh",
        8192,
        100,
        100,
    )
    assert get_loss_weights(run.stage) == (1, 1, 1, 0, 0)
    assert run.parent.stage.optimizer == run.stage.optimizer == "adam"


def test_paper_scale_matches_section_4_settings(paper_plan):
    run = get_main_run(paper_plan, "multistage")
    assert (run.network.depth, run.network.width) == (2, 40)
    assert (run.switch_epoch, run.stage.epochs) == (20_000, 80_000)
    assert get_loss_weights(run.stage) == (1, 10, 10, 10, 0)
    assert [parse_number(point["x"]) for point in run.stage.supervised] == pytest.approx(
        [2.0943951]
    )


def test_claim_seed_count_depends_on_scale(paper_plan):
    assert (len(create_plan().config.claim_seeds), len(paper_plan.config.claim_seeds)) == (3, 5)


@pytest.mark.parametrize("spelling", ["1e-4", "1.0e-4", "0.0001", 1e-4, "1E-04", "10e-5", " 1e-4"])
def test_learning_rate_spelling_affects_neither_name_nor_key(spelling):
    plan, default_plan = (
        create_plan(**make_heat_overrides(learning_rates=[spelling])),
        create_plan(),
    )
    assert plan.branches["heat"] == default_plan.branches["heat"] == ["switch15000_lr1e-4"]
    assert compute_run_key(get_main_run(plan, "heat")) == compute_run_key(
        get_main_run(default_plan, "heat")
    )


@given(st.floats(1e-12, 1e3))
def test_format_learning_rate_round_trips(rate):
    assert float(format_learning_rate(rate)) == rate


def test_config_coerces_command_line_strings():
    stage = get_main_run(
        create_plan(
            seeds=["3"], **make_heat_overrides(switch={"epochs": "1e3", "restart": "false"})
        ),
        "heat",
    ).stage
    assert (stage.epochs, stage.restart) == (1000, False)


@pytest.mark.parametrize(
    ("overrides", "expected_fragments"),
    [
        ({"sedes": [1]}, ["sedes = [1]", "did you mean 'seeds'"]),
        ({"scale": "huge"}, ["scale = 'huge'", "paper, quick, smoke"]),
        ({"device": "gpu"}, ["device = 'gpu'", "'cuda'"]),
        ({"seeds": [0, -1]}, ["seeds.1 = -1", "greater than or equal to 0"]),
        ({"claim_seeds": 5}, ["claim_seeds = 5", "[0,1,2,3,4] is 5 seeds, [5] is that one"]),
        ({"seeds": "2"}, ["seeds = '2'", "[0,1] is 2 seeds"]),
        ({"cluster": {"gpu_model": "a100-80g"}}, ["gpu_model = 'a100-80g'", "cluster.constraint"]),
        (
            make_heat_overrides(precision="float32", pretrain={"optimizer": "gauss_newton"}),
            ["needs float64"],
        ),
        ({"seeds": []}, ["seeds = []", "at least 1"]),
        ({"experiments": {"haet": {"grid": {"x": 3}}}}, ["experiments.haet", "heat"]),
        ({"experiments": 3}, ["experiments = 3", "mapping"]),
        (
            make_heat_overrides(switch={"epohcs": 3}),
            ["experiments.heat.switch.epohcs = 3", "'epochs'"],
        ),
        (
            make_heat_overrides(switch={"epochs": 2.5}),
            ["experiments.heat.switch.epochs = 2.5", "integer"],
        ),
        (make_heat_overrides(switch={"epochs": True}), ["switch.epochs = True", "a number"]),
        (make_heat_overrides(learning_rates=["fast"]), ["learning_rates.0 = 'fast'", "a number"]),
        (make_heat_overrides(learning_rates=["inf"]), ["learning_rates.0", "finite"]),
        (
            make_heat_overrides(switch_epochs=[77]),
            ["switch_epochs contains 77", "checkpoint_every"],
        ),
        (make_heat_overrides(grid={"y": 4}), ["experiments.heat", "grid", "expected x, t"]),
        (make_heat_overrides(grid={"x": 10**8}), ["experiments.heat.grid", "at most"]),
        (make_heat_overrides(problem="hate"), ["problem = 'hate'", "heat"]),
        (make_heat_overrides(switch={"loss": "ritz"}), ["loss = 'ritz'", "Laplace"]),
        ({"controls": {"dense": {"experiment": "x"}}}, ["controls.dense", "unknown experiment"]),
        ({"controls": {"dense": {"switch": {"warmpu": 1}}}}, ["controls.dense.switch.warmpu = 1"]),
        ({"remedies": {"branches": {"lbfgs": {"sampling": "fresh"}}}}, ["lbfgs", "fixed"]),
    ],
)
def test_config_error_names_key_value_and_expectation(overrides, expected_fragments):
    with pytest.raises(InputError) as error:
        create_plan(**overrides)
    for fragment in expected_fragments:
        assert fragment in str(error.value)


def test_run_key_depends_only_on_training_settings():
    def compute_keys(**overrides):
        run = get_main_run(create_plan(**overrides), "heat")
        return compute_run_key(run.parent), compute_run_key(run)

    parent, branch = compute_keys()
    assert compute_keys(
        device="cpu", compile=False, **make_heat_overrides(learning_rates=[1e-3, 1e-4])
    ) == (
        parent,
        branch,
    )
    other_parent, other_branch = compute_keys(
        **make_heat_overrides(switch={"weights": {"boundary": 2}})
    )
    assert other_parent == parent and other_branch != branch
    assert not {parent, branch} & set(
        compute_keys(**make_heat_overrides(pretrain={"learning_rate": 2e-3}))
    )
    assert not {parent, branch} & set(compute_keys(precision="float64"))


def test_run_key_covers_only_modules_that_training_uses():
    plan = create_plan()
    plain, guarded, guarded_adam = (
        {
            path.relative_to(PACKAGE_DIRECTORY).as_posix()
            for path in list_training_modules(plan.get_run(run_id))
        }
        for run_id in (RunId("heat", 0, name) for name in ("plain", "guarded", "guarded_adam"))
    )
    assert {"core/models/mlp.py", "core/pde/units.py", "core/models/kernels/products.py"} <= plain
    assert {"core/drivers/pde_solver.py", "core/residuals/regularization.py"} <= guarded - plain
    assert "core/optimizers/guard_rules.py" in guarded_adam - plain - guarded
    unused = ("core/inference", "core/defaults", "io/export", "io/datafiles", "io/check")
    assert not [name for name in plain if name.startswith(unused)]
    diagnostics = ("diagnostics", "a_posteriori", "conditioning", "findings", "verdict", "messages")
    assert not [name for name in guarded if Path(name).stem in diagnostics]


def test_code_digest_ignores_messages_but_not_logic(tmp_path):
    source = "def f(x):\n    logger.info('Step')\n    if x > 1:\n        raise InputError('Big')"
    edits = [("", ""), ("Step", "Epoch"), ("'Big'", "f'{x}'"), ("> 1", "> 2"), ("Input", "Value")]
    digests = []
    for index, edit in enumerate(edits):
        (path := tmp_path / f"{index}.py").write_text(source.replace(*edit))
        digests.append(source_digest.compute_code_digest(path))
    assert [digest == digests[0] for digest in digests] == [True, True, True, False, False]


def test_find_imported_modules_follows_subpackages_and_local_imports(tmp_path, monkeypatch):
    sources = {
        "core/root.py": "def f():\n    from lossjump.core.a.b import deep",
        "core/a/b/__init__.py": "import lossjump.io.plain",
        "core/a/b/deep.py": "from ..near import name",
        "core/a/near.py": "",
        "io/plain.py": "",
        "core/unused.py": "",
    }
    monkeypatch.setattr(source_digest, "PACKAGE_DIRECTORY", tmp_path / "lossjump")
    for name, text in sources.items():
        (source_digest.PACKAGE_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
        (source_digest.PACKAGE_DIRECTORY / name).write_text(text)
    assert source_digest.find_imported_modules(("core/root.py",)) == sorted(
        source_digest.PACKAGE_DIRECTORY / name for name in [*sources][:-1]
    )


def test_plan_uses_float64_for_gauss_newton_and_all_rows_for_lbfgs():
    def create_run(**stage):
        return get_main_run(create_plan(experiments={"burgers": {"pretrain": stage}}), "burgers")

    run = create_run(optimizer="gauss_newton")
    assert run.parent.precision == run.precision == "float64"
    assert create_run(optimizer="lbfgs", points={"data": 50}).parent.stage.points.data == MAX_POINTS


def test_null_removes_remedy():
    removed_globally = create_plan(remedies={"branches": {"warmup": "null"}}).mitigations
    assert {len(names) for names in removed_globally.values()} == {8}
    for key in ("epochs", "branches"):
        removed_for_heat = create_plan(
            remedies={"experiments": {"heat": {key: {"warmup": None}}}}
        ).mitigations
        assert (
            removed_for_heat["heat"] == removed_globally["heat"]
            and "warmup" in removed_for_heat["wave"]
        )


def test_custom_problem_is_validated_and_must_match_parent(tmp_path):
    text, path = (PROBLEM_DIRECTORY / "heat.yaml").read_text(), tmp_path / "own.yaml"
    path.write_text(text.replace("u_xx = 0", "u_xx = 1"))
    with pytest.raises(InputError, match=r"own\.yaml: solution"):
        create_plan(**make_heat_overrides(problem=str(path)))
    path.write_text(text.replace("u_xx = 0", "k*u_xx = 0") + "constants: {k: {fit: 1}}")
    with pytest.raises(InputError, match=r"expected pretraining's fitted constants, \(\); it has"):
        create_plan(controls={"velocity": {"experiment": "heat", "switch": {"problem": str(path)}}})


def test_claims_reuse_figure_runs_and_share_control_runs():
    plan = create_plan()
    rows = {comparison.control.label: comparison for comparison in plan.comparisons}
    assert rows["heat"].branch == plan.branches["heat"][0]
    assert (
        rows["fixed points"].control_run
        == rows["heat"].control_run
        != rows["Adam warmed up"].control_run
    )
    for comparison in plan.comparisons:
        branch, control_run = (
            plan.get_run(RunId(comparison.control.experiment, 0, name))
            for name in (comparison.branch, comparison.control_run)
        )
        assert control_run.stage.loss == "data" != branch.stage.loss
        assert (control_run.parent, control_run.switch_epoch) == (
            branch.parent,
            branch.switch_epoch,
        )
        for key in ("optimizer", "epochs", "learning_rate", "decay", "warmup", "restart"):
            assert getattr(control_run.stage, key) == getattr(branch.stage, key)


def test_remedies_share_separate_scoring_points():
    plan = create_plan()
    assert len(ResultsLayout(plan).get_mitigation_runs()) == 5 * 9
    for experiment, names in plan.mitigations.items():
        runs = [plan.get_run(RunId(experiment, 0, name)) for name in names]
        assert all(run.stage.scoring == runs[0].stage.scoring is not None for run in runs)
        assert all(run.problem.path.stem != "wave_printed" for run in runs)
        assert [name for name, run in zip(names, runs, strict=True) if run.stage.weights.data] == [
            "anchored"
        ]


def test_experiment_override_affects_only_that_experiment():
    plan = create_plan(**make_heat_overrides(learning_rates=[1e-4, 1e-5]))
    assert plan.branches["heat"] == ["switch15000_lr1e-4", "switch15000_lr1e-5"]
    assert (
        len(ResultsLayout(plan).get_jump_runs())
        == len(ResultsLayout(create_plan()).get_jump_runs()) + 1
    )


def test_experiment_remedy_applies_to_all_branches():
    plan = create_plan(scale="paper", experiments={"poisson_tanh": {"remedy": "guarded"}})
    assert plan.branches["poisson_tanh"] == [
        f"switch{epoch}_guarded" for epoch in (80000, 50000, 20000)
    ]
    stage = get_main_run(plan, "poisson_tanh").stage
    assert (stage.optimizer, stage.epochs, stage.points.residual) == ("guarded", 130, 800)
    assert create_plan(**make_heat_overrides(remedy="warmup")).branches["heat"] == [
        "switch15000_lr1e-4_warmup"
    ]
    with pytest.raises(InputError, match="remedy = 'magic': expected one of plain"):
        create_plan(**make_heat_overrides(remedy="magic"))
