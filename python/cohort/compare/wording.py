"""A comparison in words and cells, for the terminal and the page alike."""

import math

from cohort.compare.comparison import Comparison, Summary
from cohort.compare.intervals import Estimate
from cohort.compare.verdict import EQUIVALENT, Parting, Verdict


def _estimate(estimate: Estimate, sign: str = "") -> str:
    if estimate.high is None or (reach := estimate.high - estimate.mean) == 0:
        return f"{estimate.mean:{sign}.4g}" + ("" if estimate.high is None else " ± 0")
    decimals = max(0, 1 - math.floor(math.log10(reach))) if math.isfinite(reach) else 99
    if decimals > 6 or reach > 1e9:
        return f"{estimate.mean:{sign}.4g} ± {reach:.2g}"
    return f"{estimate.mean:{sign}.{decimals}f} ± {reach:.{decimals}f}"


def caption(comparison: Comparison) -> str:
    window = comparison.steps
    return (
        f"{comparison.metric} over steps {window.first} to {window.last}. Final is its mean from "
        f"step {window.final_from} on, area its mean height, and ± a 95% interval over seeds."
    )


def table(comparison: Comparison) -> list[list[str]]:
    """The header, then a row for each group."""
    level = f"{comparison.threshold:.3g}"
    header = ["Group", "Seeds", "Final", "Area", f"Steps to {level}", f"Seconds to {level}"]
    return [header, *map(_row, comparison.groups)]


def _row(group: Summary) -> list[str]:
    seeds = len(group.runs)
    steps, seconds = group.steps_to_threshold, group.seconds_to_threshold
    missed = f"only {group.reached} of {seeds}" if group.reached else "never"
    arrival = [_estimate(steps) if steps else missed, _estimate(seconds) if seconds else "-"]
    return [group.name, str(seeds), _estimate(group.final), _estimate(group.area), *arrival]


def heading(comparison: Comparison) -> str:
    figure = "final value" if comparison.by == "final" else "area"
    return (
        f"Against {comparison.groups[0].name}, by the {figure}, where "
        f"{'higher' if comparison.goal == 'max' else 'lower'} is better, with "
        f"{100 * comparison.confidence:.4g}% intervals"
    )


def verdicts(comparison: Comparison) -> list[tuple[str, str, str]]:
    """The name, the verdict and its grounds, for each group but the baseline."""
    return [
        (group.name, _word(verdict, comparison.margin), _grounds(verdict))
        for group in comparison.groups
        if (verdict := group.against_baseline)
    ]


def _word(verdict: Verdict, margin: float) -> str:
    return verdict.verdict + (f" within {margin:.2g}" if verdict.verdict == EQUIVALENT else "")


def _grounds(verdict: Verdict) -> str:
    gaps = f"Final {_estimate(verdict.final, '+')}, area {_estimate(verdict.area, '+')}"
    pairing = "paired by seed" if verdict.paired else "not paired"
    return f"{gaps}, {pairing}. {_parting(verdict.partings)}".rstrip()


def _parting(partings: list[Parting]) -> str:
    parted = [parting for parting in partings if parting.step is not None]
    if not parted:
        return "Runs with the same seed never differ." if partings else ""
    first = min(parted, key=lambda parting: parting.step or 0)
    return f"Runs of seed {first.seed} first differ at step {first.step}, in {first.metric}."
