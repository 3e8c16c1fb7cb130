"""Judges whether a group of runs is better than, worse than or equivalent to the baseline.

Each run gives one number: its final value or its area. If both groups have the same seeds, runs are
paired by seed, and the confidence interval is Student's on the pairs' differences. Otherwise it is
Welch's on the difference of the means. An interval that lies within ±margin means equivalent.
Failing that, one that excludes 0 means better or worse. Any other interval, or a single seed, means
that there are not enough seeds to tell.
"""

import math
from dataclasses import dataclass

import numpy as np

from cohort.comparing.intervals import Estimate, difference_of, mean_of
from cohort.comparing.run import Run
from cohort.comparing.window import Window

BETTER, WORSE, EQUIVALENT, UNKNOWN = "better", "worse", "equivalent", "not enough seeds to tell"

# Two runs that agree in these have sampled and learned the same.
FINGERPRINT_METRICS = ("reward", "completions/mean_length", "entropy", "loss", "grad_norm")


@dataclass(frozen=True)
class FirstDivergence:
    """The first step, and the metric, in which two runs with the same seed differ. Both are None if
    they never do."""

    seed: int
    step: int | None
    metric: str | None


@dataclass(frozen=True)
class Verdict:
    """How one group compares with the baseline."""

    verdict: str
    paired: bool
    final: Estimate  # the group's minus the baseline's
    area: Estimate
    partings: list[FirstDivergence]  # one for each shared seed; the name is a key of --json


@dataclass(frozen=True)
class Judge:
    """The settings with which every group is judged against the baseline."""

    metric: str
    window: Window
    by: str  # final or area
    # 1 if higher is better, or -1 if lower is.
    sign: int
    margin: float
    confidence: float

    def verdict_on(self, runs: list[Run], baseline: list[Run]) -> Verdict:
        by_seed = {(run.source, run.seed): run for run in baseline if run.seed is not None}
        matches = {run: by_seed[key] for run in runs if (key := (run.source, run.seed)) in by_seed}
        if paired := len(matches) == len(runs) == len(baseline):
            baseline = list(matches.values())
        differences = {by: self._difference(by, runs, baseline, paired) for by in ("final", "area")}
        partings = [
            found
            for run, baseline_run in matches.items()
            if (found := _first_divergence(run, baseline_run))
        ]
        return Verdict(
            self._classify(differences[self.by]),
            paired,
            differences["final"],
            differences["area"],
            partings,
        )

    def _difference(self, by: str, runs: list[Run], baseline: list[Run], paired: bool) -> Estimate:
        """Estimates the group's final value or area minus the baseline's. Pairs whose curves are
        all identical are exactly equal, so they get no minimum deviation."""
        figure = self.window.final if by == "final" else self.window.area
        curves = [run.curve(self.metric) for run in (*runs, *baseline)]
        ours, theirs = np.split(np.array([figure(curve) for curve in curves]), [len(runs)])
        floor = self._rounding_noise(runs + baseline)
        if not paired:
            return difference_of(ours, theirs, self.confidence, floor)
        pairs = zip(runs, baseline, strict=True)
        if all(
            _first_difference(run, baseline_run, self.metric) is None for run, baseline_run in pairs
        ):
            floor = 0
        return mean_of(ours - theirs, self.confidence, floor)

    def _rounding_noise(self, runs: list[Run]) -> float:
        """Returns the minimum standard deviation to assume over seeds.

        A metric with few values, such as a pass rate, can be equal over seeds by chance, which
        would give an interval of zero width. The minimum is the deviation of rounding to the
        metric's finest increment: that increment over sqrt(12).
        """
        levels = np.unique(np.concatenate([run.curve(self.metric).finite().values for run in runs]))
        steps = np.diff(levels)
        steps = steps[steps > 1e-9 * np.abs(levels).max()]
        return float(steps.min()) / math.sqrt(12) if steps.size else 0

    def _classify(self, difference: Estimate) -> str:
        if difference.low is None or difference.high is None:
            return UNKNOWN
        if -self.margin <= difference.low and difference.high <= self.margin:
            return EQUIVALENT
        if difference.low <= 0 <= difference.high:
            return UNKNOWN
        return BETTER if self.sign * difference.mean > 0 else WORSE


def _first_difference(run: Run, baseline_run: Run, metric: str) -> int | None:
    """Returns the first shared step at which two runs differ in `metric`, if any."""
    ours, theirs = run.curve(metric), baseline_run.curve(metric)
    steps, here, there = np.intersect1d(ours.steps, theirs.steps, True, return_indices=True)
    same = np.isclose(ours.values[here], theirs.values[there], rtol=0, atol=0, equal_nan=True)
    return None if same.all() else int(steps[same.argmin()])


def _first_divergence(run: Run, baseline_run: Run) -> FirstDivergence | None:
    """Finds where two runs first differ. Returns None if they share no fingerprint metric."""
    if not any(name in run.curves and name in baseline_run.curves for name in FINGERPRINT_METRICS):
        return None
    steps = {name: _first_difference(run, baseline_run, name) for name in FINGERPRINT_METRICS}
    diverged = {name: step for name, step in steps.items() if step is not None}
    metric = min(diverged, key=diverged.__getitem__, default=None)
    return FirstDivergence(run.seed or 0, diverged[metric] if metric else None, metric)
