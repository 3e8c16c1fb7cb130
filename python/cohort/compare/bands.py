"""A group's curve as it is drawn: the mean over its runs and their range, in few points."""

from dataclasses import dataclass

import numpy as np

from cohort.compare.groups import Group
from cohort.compare.run import SECONDS, TOKENS, Curve, Floats

PLOTTED = {
    "reward": "Reward",
    "entropy": "Entropy",
    "kl": "KL",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "completions/mean_length": "Completion length",
    "logprob_gap/mean": "Log-prob gap",
    "lost_updates": "Lost updates",
    "visible_updates": "Visible updates",
    "eval/reward": "Held-out reward",
}
AXES = {"step": "Step", "tokens": "Tokens", "time": "Seconds"}
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]


@dataclass(frozen=True)
class Band:
    x: dict[str, Floats]  # by axis
    mean: Floats
    low: Floats
    high: Floats


def band_of(group: Group, metric: str, points: int = 400) -> Band | None:
    """A point stands for one logged step, or in a long run for several in a row."""
    runs = [run for run in group.runs if run.curve(metric).finite().steps.size]
    if not runs:
        return None
    curves = [run.curve(metric).finite() for run in runs]
    logged = np.unique(np.concatenate([curve.steps for curve in curves]))
    starts = logged[np.linspace(0, logged.size, min(points, logged.size), False).astype(int)]
    values = np.array([bin_means(curve, starts) for curve in curves])
    steps = bin_means(Curve(logged, logged), starts)
    x = {"step": steps}
    for axis, total in (("tokens", TOKENS), ("time", SECONDS)):
        x[axis] = _mean_where_known(np.array([_total_at(run.curve(total), steps) for run in runs]))
    return Band(x, _mean_where_known(values), np.fmin.reduce(values), np.fmax.reduce(values))


def bin_means(curve: Curve, starts: Floats) -> Floats:
    """NaN for a bin without values. Steps before the first start count for nothing."""
    bins = np.searchsorted(starts, curve.steps, side="right")
    sums, counts = (np.bincount(bins, each, starts.size + 1)[1:] for each in (curve.values, None))
    return _ratio(sums, counts)


def _total_at(total: Curve, steps: Floats) -> Floats:
    return np.where(steps == 0, 0, total.at(steps))


def _mean_where_known(rows: Floats) -> Floats:
    return _ratio(np.nansum(rows, axis=0), np.isfinite(rows).sum(axis=0))


def _ratio(sums: np.ndarray, counts: np.ndarray) -> Floats:
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
