"""The range of steps over which runs are compared, and one run's statistics within it."""

import difflib
import math
from dataclasses import dataclass

import numpy as np

from cohort.comparing.groups import Group
from cohort.comparing.run import SECONDS, Curve, Run
from cohort.errors import InputError

SMOOTHING = 5  # the most values in the moving average that must reach the threshold


@dataclass(frozen=True)
class Window:
    """The steps from `first` to `last`, inclusive."""

    first: int
    last: int

    @property
    def final_from(self) -> int:
        """The first step of the window's last tenth."""
        return self.last - math.ceil((self.last - self.first + 1) / 10) + 1

    def final(self, curve: Curve) -> float:
        """Returns a curve's mean over the last tenth, or NaN if no value logged there is finite. If
        nothing was logged there, interpolates at the last step."""
        values = curve.values[(self.final_from <= curve.steps) & (curve.steps <= self.last)]
        if not values.size:
            return float(curve.at(np.array([self.last]))[0])
        return float(np.nanmean(values)) if np.isfinite(values).any() else math.nan

    def area(self, curve: Curve) -> float:
        """Returns the area under a curve divided by the window's width: its mean height."""
        known = curve.finite()
        steps = np.unique(np.clip([self.first, *known.steps, self.last], self.first, self.last))
        heights = np.interp(steps, known.steps, known.values)
        if self.first == self.last:
            return float(heights[0])
        trapezoids = np.diff(steps) * (heights[1:] + heights[:-1]) / 2
        return float(trapezoids.sum()) / (self.last - self.first)

    def time_to_threshold(
        self, run: Run, metric: str, level: float, sign: int
    ) -> tuple[float, float] | None:
        """Returns the step and the seconds at which a run's moving average first reaches `level`,
        from below if `sign` is 1 and from above if it is -1. Returns None if it never does."""
        known = run.curve(metric).finite()
        values = known.values[known.steps <= self.last]
        if not values.size:
            return None
        width = min(SMOOTHING, math.ceil(values.size / 4))
        means = np.lib.stride_tricks.sliding_window_view(values, width).mean(axis=1)
        [reached] = np.nonzero(sign * (means - level) >= -1e-12 * abs(level))
        if not reached.size:
            return None
        step = float(known.steps[reached[0] + width - 1])
        return step, float(run.curve(SECONDS).at(np.array([step]))[0]) if step else 0


def _refuse_missing(runs: list[Run], metric: str) -> None:
    if any(run.curve(metric).finite().steps.size for run in runs):
        return
    names = sorted({name for run in runs for name in run.metrics})
    if not names:
        raise InputError("No run has finished a step yet.")
    if metric in names:
        raise InputError(f"{metric} is null in every step of every run. Choose another --metric.")
    near = difflib.get_close_matches(metric, names, n=1)
    advice = f"Did you mean {near[0]}?" if near else f"They have {', '.join(names[:50])}."
    raise InputError(f"No run has the metric {metric}. {advice}")


def choose_window(
    groups: list[Group], metric: str, steps: int | None
) -> tuple[Window, dict[Run, str]]:
    """Returns the steps that the runs share, and the reason for each run that is left out.

    A run is left out if it lacks the metric, has no finite final value, or ends before `steps`. If
    `steps` is None, it must be at least half as long as its group's longest run.
    """
    _refuse_missing([run for group in groups for run in group.runs], metric)
    left_out = {}
    kept = []
    for group in groups:
        curves = {run: run.curve(metric) for run in group.runs}
        ends = {run: curve.steps[-1] for run, curve in curves.items() if curve.finite().steps.size}
        for run in group.runs:
            if run not in ends:
                left_out[run] = f"has no value of {metric}"
            elif ends[run] < (steps or max(ends.values()) / 2):
                left_out[run] = f"ends at step {ends[run]:.0f}"
            else:
                kept.append(run)
    if not kept:
        raise InputError(f"No run has reached step {steps}. Lower --steps.")
    first = max(run.curve(metric).steps[0] for run in kept)
    last = steps or min(run.curve(metric).steps[-1] for run in kept)
    if first > last:
        raise InputError(f"The runs share no steps: one begins at {first:.0f}, after {last:.0f}.")
    window = Window(int(first), int(last))
    for run in kept:
        if math.isnan(window.final(run.curve(metric))):
            left_out[run] = f"has no finite {metric} from step {window.final_from} to {window.last}"
    return window, left_out
