"""The report of the paper's experiment on one model."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from lossjump.analysis.jumps import (
    MIN_WINDOW_EPOCHS,
    SustainedRise,
    compute_sustained_rise,
    is_jump,
)
from lossjump.analysis.spectra import compute_amplitudes, compute_windowed_amplitudes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPECTRUM_COLUMNS = ["epoch", "frequency", "amplitude", "windowed_amplitude"]


@dataclass(frozen=True, eq=False)
class JumpReport:
    """What a plain switch does to a model's error. Each ratio is to `reference_mse`.

    Attributes:
        metric: "error", the mean squared error against the truth; or, where that is unknown,
            "drift", the mean square distance from the outputs at the switch.
        reference_mse: The error at the switch or, for "drift", the validation error.
        jumped: Whether the metric stayed 10 times over `reference_mse`, and over the control's
            ratio, while the physics loss was lower. None if the run was too short to tell.
        peak_ratio: The metric's maximum.
        sustained_ratio: The highest level that it kept for 100 steps, or NaN in a shorter run.
        final_ratio: Its last value.
        control_ratio: The control's sustained ratio, or None if there was no data loss.
        history: By `epoch`, the metric and `model_loss`, and the control's metric.
        spectrum: The amplitude of the error or drift by `epoch` and `frequency`, as a root mean
            square over the lines of the grid. It is empty if the outputs lie along no line.
    """

    metric: str
    reference_mse: float
    jumped: bool | None
    peak_ratio: float
    sustained_ratio: float
    final_ratio: float
    control_ratio: float | None
    history: pd.DataFrame = field(repr=False)
    spectrum: pd.DataFrame = field(repr=False)

    @classmethod
    def from_history(
        cls,
        history: pd.DataFrame,
        metric: str,
        reference_mse: float,
        snapshots: Mapping[int, np.ndarray],
    ) -> Self:
        """Return the report of `history`, whose column `metric` is compared with `reference_mse`.

        `snapshots` has the pointwise error or drift by epoch, each (points, slices).
        """

        def compute_rise(column: str) -> SustainedRise:
            # The drift starts at 0, so the first row is replaced by what the ratios refer to.
            errors = history[column].where(history["epoch"] > 0, reference_mse)
            return compute_sustained_rise(history.assign(error=errors))

        rise, control_column = compute_rise(metric), f"control_{metric}"
        control_rise = compute_rise(control_column) if control_column in history else None
        has_jumped = is_jump(rise, control_rise or SustainedRise(1.0, False))
        return cls(
            metric=metric,
            reference_mse=reference_mse,
            jumped=None if math.isnan(rise.ratio) else has_jumped,
            peak_ratio=float(history[metric].max()) / reference_mse,
            sustained_ratio=rise.ratio,
            final_ratio=float(history[metric].iloc[-1]) / reference_mse,
            control_ratio=control_rise.ratio if control_rise else None,
            history=history,
            spectrum=_tabulate_spectra(snapshots),
        )

    def __str__(self) -> str:
        conclusion = {
            True: "The plain switch jumps.",
            False: "The plain switch does not jump.",
            None: f"A run needs {MIN_WINDOW_EPOCHS} steps to tell a jump from a spike.",
        }[self.jumped]
        subject, unit = "The error", "its value at the switch"
        if self.metric == "drift":
            subject, unit = (
                "There is no truth to compare with. The outputs' drift",
                "validation_mse",
            )
        sentences = [
            conclusion,
            f"{subject} peaks at {self.peak_ratio:,.3g} times {unit}, and ends at "
            f"{self.final_ratio:,.3g} times.",
        ]
        if self.jumped is not None:
            control = "there is no control, as there is no data loss"
            if self.control_ratio is not None:
                control = f"the control that keeps the data loss, at {self.control_ratio:,.3g}"
            sentences.append(
                f"For {MIN_WINDOW_EPOCHS} steps it stays at {self.sustained_ratio:,.3g} times or "
                f"more; {control}."
            )
        return " ".join(sentences)

    def plot(self, path: str | os.PathLike[str] | None = None, guarded: Any = None) -> "Figure":
        """Return a figure of the history and the spectrum.

        Args:
            path: If set, the figure is saved there too.
            guarded: A run to compare with: the `history` of a result of `switch`, or a sequence
                with the metric before each step.
        """
        from lossjump.analysis.plots.jump import draw_jump  # matplotlib is slow to import
        from lossjump.analysis.plots.style import use_figure_style

        if isinstance(guarded, pd.DataFrame):
            guarded = guarded.set_index("epoch")[self.metric]
        elif guarded is not None:
            guarded = pd.Series([float(value) for value in guarded])
        with use_figure_style():
            drawing = draw_jump(
                self.history, self.spectrum, self.metric, self.reference_mse, guarded
            )
            if path is not None:
                drawing.figure.savefig(path)
        return drawing.figure


def _tabulate_spectra(snapshots: Mapping[int, np.ndarray]) -> pd.DataFrame:
    """Return the SPECTRUM_COLUMNS for `snapshots`, each (points, slices)."""
    tables = []
    for epoch, errors in sorted(snapshots.items()):
        plain, windowed = (
            np.sqrt(np.mean(transform(errors, 0) ** 2, axis=1))
            for transform in (compute_amplitudes, compute_windowed_amplitudes)
        )
        columns = (epoch, np.arange(len(plain)), plain, windowed)
        tables.append(pd.DataFrame(dict(zip(SPECTRUM_COLUMNS, columns, strict=True))))
    return (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=SPECTRUM_COLUMNS)
    )
