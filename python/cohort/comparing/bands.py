"""The curve to plot for a group of runs: their mean and range, reduced to a few hundred points."""

from dataclasses import dataclass

import numpy as np

from cohort.comparing.groups import Group
from cohort.comparing.run import SECONDS, TOKENS, Curve, Floats

AXES = {"step": "Step", "tokens": "Tokens", "time": "Seconds"}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]


@dataclass(frozen=True)
class Band:
    """The mean, minimum and maximum of a metric over a group's runs, at each point."""

    x: dict[str, Floats]  # by axis
    mean: Floats
    low: Floats
    high: Floats


def band_of(group: Group, metric: str, points: int = 400, has_trunk: bool = False) -> Band | None:
    """Returns a group's band, or None if no run has the metric. In a long run, each point averages
    several consecutive steps. A branch begins where it left its trunk, unless `has_trunk`."""
    runs = [run for run in group.runs if run.curve(metric).finite().steps.size]
    if not runs:
        return None
    curves = [run.curve(metric).finite().since(0 if has_trunk else run.from_step) for run in runs]
    logged = np.unique(np.concatenate([curve.steps for curve in curves]))
    starts = logged[np.linspace(0, logged.size, min(points, logged.size), False).astype(int)]
    values = np.array([bin_means(curve, starts) for curve in curves])
    steps = bin_means(Curve(logged, logged), starts)
    x = {"step": steps}
    for axis, total in (("tokens", TOKENS), ("time", SECONDS)):
        x[axis] = _mean_where_known(np.array([_total_at(run.curve(total), steps) for run in runs]))
    return Band(x, _mean_where_known(values), np.fmin.reduce(values), np.fmax.reduce(values))


def bin_means(curve: Curve, starts: Floats) -> Floats:
    """Averages a curve in the bins that begin at `starts`. An empty bin gives NaN, and steps before
    the first bin are ignored."""
    bins = np.searchsorted(starts, curve.steps, side="right")
    sums, counts = (np.bincount(bins, each, starts.size + 1)[1:] for each in (curve.values, None))
    return _ratio(sums, counts)


def _total_at(total: Curve, steps: Floats) -> Floats:
    return np.where(steps == 0, 0, total.at(steps))


def _mean_where_known(rows: Floats) -> Floats:
    return _ratio(np.nansum(rows, axis=0), np.isfinite(rows).sum(axis=0))


def _ratio(sums: np.ndarray, counts: np.ndarray) -> Floats:
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
