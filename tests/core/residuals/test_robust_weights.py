"""The weights of the data's residual rows."""

from helpers import make_run
from lossjump.core.residuals.observations import Observations, create_data_residuals
from lossjump.workflow.jobs.tasks import build_task


def test_robust_weights_suppress_spike_but_not_thin_layer():
    task = build_task(make_run("poisson", {"units": "scaled"}, grid={"x": 200}))
    parameters, rows = task.initialize_weights(), task.data.training
    observed = (
        task.evaluate_fields(parameters, create_data_residuals(task, rows).points).T.numpy() + 1e-5
    )
    observed[50] += 1
    observed[-4:, 0] += [0.03, 0.1, 0.3, 1]
    rows.values[:] = task.units.fields.denormalize(observed)
    weights = Observations.from_rows(task, rows).apply_robust_weights(parameters)[0].scale[0]
    assert weights[50] < 1e-4 * weights[0] and (weights[-3:] > 0.8 * weights[0]).all()
