"""A run as the comparison sees it, whichever trainer made it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Running totals, which can serve as the x axis in place of the step.
TOKENS = "num_tokens"
SECONDS = "total_time"
# Each reward's mean and pass@k, which are read whether or not they are asked for.
SCORE = re.compile(r"(eval/)?rewards/(?P<reward>.+)/(mean|pass@\d+)|eval/pass@\d+", re.DOTALL)
SOURCE = re.compile(r"sources/(?P<source>.+)/(?P<metric>reward|share)", re.DOTALL)  # and these


@dataclass(frozen=True)
class Curve:
    """One metric of one run, by step."""

    steps: Floats  # rising
    values: Floats  # NaN where the run logged no finite number

    def finite(self) -> "Curve":
        known = np.isfinite(self.values)
        return Curve(self.steps[known], self.values[known])

    def since(self, step: int) -> "Curve":
        """The curve from its last point at or before `step`."""
        first = max(0, int(np.searchsorted(self.steps, step, side="right")) - 1)
        return Curve(self.steps[first:], self.values[first:])

    def after(self, step: int) -> "Curve":
        later = self.steps > step
        return Curve(self.steps[later], self.values[later])

    def at(self, steps: Floats) -> Floats:
        """Interpolates linearly between the finite values. Returns NaN outside their range."""
        known = self.finite()
        if not known.steps.size:
            return np.full(len(steps), np.nan)
        return np.interp(steps, known.steps, known.values, left=np.nan, right=np.nan)


NO_CURVE = Curve(np.empty(0), np.empty(0))


@dataclass(eq=False)
class Run:
    path: Path
    source: str  # the kind of file: cohort, TRL or TensorBoard
    curves: dict[str, Curve]  # of the metrics that were asked for
    metrics: set[str]  # the names of all metrics that the run logged
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key; only cohort has them
    family: Path | None = None  # without settings: the path that its other seeds share
    notes: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of its code and rows, if it has saved
    from_step: int = 0  # of a branch, whose curves are its trunk's up to there
    comparable_after: int = 0  # the step at which its rewards or held-out rows last changed

    def curve(self, metric: str) -> Curve:
        return self.curves.get(metric, NO_CURVE)
