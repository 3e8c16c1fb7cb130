"""Judges one group against the baseline."""

import math
from dataclasses import dataclass

import numpy as np

from cohort.compare.intervals import Estimate, difference_of, mean_of
from cohort.compare.run import Run
from cohort.compare.window import Window

BETTER, WORSE, EQUIVALENT, UNKNOWN = "better", "worse", "equivalent", "not enough seeds to tell"

# Two runs that agree in these have sampled and learned the same.
TELLTALES = ("reward", "completions/mean_length", "entropy", "loss", "grad_norm")


@dataclass(frozen=True)
class Parting:
    """Where two runs with one seed first differ. No step means never."""

    seed: int
    step: int | None
    metric: str | None


@dataclass(frozen=True)
class Verdict:
    verdict: str
    paired: bool
    final: Estimate  # the group's less the baseline's
    area: Estimate
    partings: list[Parting]


@dataclass(frozen=True)
class Judge:
    metric: str
    window: Window
    by: str  # final or area
    sign: int  # of a gain
    margin: float
    confidence: float

    def verdict_on(self, runs: list[Run], baseline: list[Run]) -> Verdict:
        by_seed = {(run.source, run.seed): run for run in baseline if run.seed is not None}
        twins = {run: by_seed[key] for run in runs if (key := (run.source, run.seed)) in by_seed}
        if paired := len(twins) == len(runs) == len(baseline):
            baseline = list(twins.values())
        gaps = {by: self._gap(by, runs, baseline, paired) for by in ("final", "area")}
        partings = [found for run, twin in twins.items() if (found := _parting(run, twin))]
        return Verdict(self._word_for(gaps[self.by]), paired, gaps["final"], gaps["area"], partings)

    def _gap(self, by: str, runs: list[Run], baseline: list[Run], paired: bool) -> Estimate:
        figure = self.window.final if by == "final" else self.window.area
        curves = [run.curve(self.metric) for run in (*runs, *baseline)]
        ours, theirs = np.split(np.array([figure(curve) for curve in curves]), [len(runs)])
        floor = self._rounding_noise(runs + baseline)
        if not paired:
            return difference_of(ours, theirs, self.confidence, floor)
        pairs = zip(runs, baseline, strict=True)
        if all(_first_difference(run, twin, self.metric) is None for run, twin in pairs):
            floor = 0
        return mean_of(ours - theirs, self.confidence, floor)

    def _rounding_noise(self, runs: list[Run]) -> float:
        """A metric with few values, such as a pass rate, can be equal over seeds by chance. Its
        deviation is taken to be at least that of rounding to its finest step."""
        levels = np.unique(np.concatenate([run.curve(self.metric).finite().values for run in runs]))
        steps = np.diff(levels)
        steps = steps[steps > 1e-9 * np.abs(levels).max()]
        return float(steps.min()) / math.sqrt(12) if steps.size else 0

    def _word_for(self, gap: Estimate) -> str:
        if gap.low is None or gap.high is None:
            return UNKNOWN
        if -self.margin <= gap.low and gap.high <= self.margin:
            return EQUIVALENT
        if gap.low <= 0 <= gap.high:
            return UNKNOWN
        return BETTER if self.sign * gap.mean > 0 else WORSE


def _first_difference(run: Run, twin: Run, metric: str) -> int | None:
    ours, theirs = run.curve(metric), twin.curve(metric)
    steps, here, there = np.intersect1d(ours.steps, theirs.steps, True, return_indices=True)
    same = np.isclose(ours.values[here], theirs.values[there], rtol=0, atol=0, equal_nan=True)
    return None if same.all() else int(steps[same.argmin()])


def _parting(run: Run, twin: Run) -> Parting | None:
    if not any(name in run.curves and name in twin.curves for name in TELLTALES):
        return None
    steps = {name: _first_difference(run, twin, name) for name in TELLTALES}
    parted = {name: step for name, step in steps.items() if step is not None}
    metric = min(parted, key=parted.__getitem__, default=None)
    return Parting(run.seed or 0, parted[metric] if metric else None, metric)
