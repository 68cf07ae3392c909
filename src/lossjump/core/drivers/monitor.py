"""Computes the metrics in a row of history.csv."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.layout import ParameterLayout
from lossjump.core.observations import MAX_SCORED_ROWS, ObservationTable
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.residuals.chunked_evaluator import ChunkedEvaluator
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.core.settings import PointCounts
from lossjump.core.task import Task

# A pretraining and all its branches are monitored at the same points, which are never trained on,
# so that their curves are comparable.
MODEL_LOSS_POINTS = PointCounts(residual=2048, initial=128, boundary=128)
# In the validation loss, a squared misfit is clipped at this multiple of this quantile.
_CLIP_FACTOR, _CLIP_QUANTILE = 1e3, 0.9


class MetricsMonitor:
    """Evaluates the errors and losses of the model of `task` at fixed points."""

    def __init__(self, task: Task) -> None:
        self._task, stage, data = task, task.config.stage, task.data
        self._layout = ParameterLayout.from_model(task.network, task.problem)
        sampling = "grid" if stage.sampling == "grid" else "fixed"
        monitor_task = replace(
            task.with_stage(sampling=sampling, points=MODEL_LOSS_POINTS, frequency_power=0),
            random_stream="monitor",
            # A stage that only fits data would compile the derivatives for monitoring alone.
            compile=task.compile and stage.loss != "data",
        )
        terms = LossTermBuilder(monitor_task).build_model_terms()
        self._model_loss = ChunkedEvaluator(monitor_task, terms)
        self._model_loss.resample_points(torch.Generator(task.tensor_template.device))
        self._training_rows = (
            data.training if task.config.grid else data.training.subsample_rows(MAX_SCORED_ROWS)
        )
        self._gauge_fields = (
            list(find_gauge_fields(task.original_problem)) if data.truth_known else []
        )

    def set_task(self, task: Task) -> None:
        """Evaluate the model of `task` from now on; its problem must be the same."""
        self._task, group = task, self._model_loss.term_group
        group.set_task(replace(group.task, network=task.network))
        self._layout = ParameterLayout.from_model(task.network, task.problem)

    def predict(self, parameters: Tensor, rows: ObservationTable) -> np.ndarray:
        """Return the fields at `parameters` and the points of `rows`, (n, fields).

        Both the points and the result are in the user's units.
        """
        points = parameters.new_tensor(self._task.units.axes.normalize(rows.points).T)
        values = self._task.evaluate_fields(parameters, points)
        return self._task.units.fields.denormalize(values.T.cpu().numpy())

    def compute_metrics(self, parameters: Tensor) -> tuple[dict[str, float], np.ndarray]:
        """Return the metrics at `parameters` by column name, and the scoring points' prediction.

        The column of a loss term is its mean without its weight.
        """
        task, data, training_rows = self._task, self._task.data, self._training_rows
        prediction = training_prediction = self.predict(parameters, data.scoring)
        if training_rows is not data.scoring:
            training_prediction = self.predict(parameters, training_rows)
        errors = self._compute_errors(prediction - data.scoring.values)
        terms = self._model_loss.terms
        means = self._model_loss.compute_term_means(parameters).tolist()
        row = {
            "error": errors.pop("error"),
            "data_loss": self._compute_data_loss(training_prediction, training_rows),
            "model_loss": sum(term.weight * mean for term, mean in zip(terms, means, strict=True)),
        }
        names = [term.name for term in terms]
        for name, mean in zip(names, means, strict=True):
            row[name] = row.get(name, 0.0) + mean / names.count(name)
        if data.dense:
            differences = self.predict(parameters, data.dense) - data.dense.values
            row["dense_error"] = float(np.mean(differences**2))
        if data.validation:
            row["validation"] = self._compute_data_loss(
                self.predict(parameters, data.validation), data.validation, clip_outliers=True
            )
        values = task.units.unknowns.denormalize(parameters[self._layout.constants].cpu().numpy())
        constants = zip(task.problem.unknowns, values.tolist(), strict=True)
        return row | errors | {f"constant_{name}": value for name, value in constants}, prediction

    def _compute_errors(self, differences: np.ndarray) -> dict[str, float]:
        """Return the mean squared errors by column name, from `differences`, (n, fields).

        A field that is defined only up to a constant has its mean error removed. With several
        fields, "error" is the mean of their errors, each in units of its field's scale.
        """
        fields, scales = self._task.problem.fields, self._task.units.fields.scale
        errors, relative_errors = {}, []
        for field, is_observed in enumerate(np.isfinite(self._task.data.scoring.values).T):
            if is_observed.any():
                values = differences[is_observed, field]
                error = float(np.var(values) if field in self._gauge_fields else np.mean(values**2))
                errors[f"error_{fields[field]}"] = error
                relative_errors.append(error / scales[field] ** 2)
        if len(fields) == 1:
            return {"error": next(iter(errors.values()), np.nan)}
        return {"error": float(np.mean(relative_errors)) if relative_errors else np.nan} | errors

    def _compute_data_loss(
        self, prediction: np.ndarray, rows: ObservationTable, clip_outliers: bool = False
    ) -> float:
        """Return the mean over `rows` of the squared misfit of `prediction`, in normalized units.

        With `clip_outliers`, a single outlier cannot decide which network fits best.
        """
        differences = (prediction - rows.values) / np.array(self._task.units.fields.scale)
        squares = differences[np.isfinite(rows.values)] ** 2
        if clip_outliers:
            limit = _CLIP_FACTOR * np.quantile(squares, _CLIP_QUANTILE, method="lower")
            squares = np.minimum(squares, limit)
        return float(squares.sum() / len(rows)) if len(rows) else np.nan
