"""The sentences and table cells of a comparison, shared by the terminal and the HTML page."""

import math

from cohort.comparing.comparison import Comparison, Summary
from cohort.comparing.intervals import Estimate
from cohort.comparing.verdict import EQUIVALENT, FirstDivergence, Verdict


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    """Formats "mean ± half-width", with the decimals that give the half-width two digits."""
    if estimate.high is None or (half_width := estimate.high - estimate.mean) == 0:
        return f"{estimate.mean:{sign}.4g}" + ("" if estimate.high is None else " ± 0")
    decimals = max(0, 1 - math.floor(math.log10(half_width))) if math.isfinite(half_width) else 99
    if decimals > 6 or half_width > 1e9:
        return f"{estimate.mean:{sign}.4g} ± {half_width:.2g}"
    return f"{estimate.mean:{sign}.{decimals}f} ± {half_width:.{decimals}f}"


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
    arrival = [
        _format_estimate(steps) if steps else missed,
        _format_estimate(seconds) if seconds else "-",
    ]
    return [
        group.name,
        str(seeds),
        _format_estimate(group.final),
        _format_estimate(group.area),
        *arrival,
    ]


def heading(comparison: Comparison) -> str:
    figure = "final value" if comparison.by == "final" else "area"
    return (
        f"Against {comparison.groups[0].name}, by the {figure}, where "
        f"{'higher' if comparison.goal == 'max' else 'lower'} is better, with "
        f"{100 * comparison.confidence:.4g}% intervals"
    )


def verdicts(comparison: Comparison) -> list[tuple[str, str, str]]:
    """Returns the name, the verdict and the evidence for each group but the baseline."""
    return [
        (group.name, _verdict_text(verdict, comparison.margin), _evidence(verdict))
        for group in comparison.groups
        if (verdict := group.against_baseline)
    ]


def _verdict_text(verdict: Verdict, margin: float) -> str:
    return verdict.verdict + (f" within {margin:.2g}" if verdict.verdict == EQUIVALENT else "")


def _evidence(verdict: Verdict) -> str:
    gaps = (
        f"Final {_format_estimate(verdict.final, '+')}, area {_format_estimate(verdict.area, '+')}"
    )
    pairing = "paired by seed" if verdict.paired else "not paired"
    return f"{gaps}, {pairing}. {_divergence_text(verdict.partings)}".rstrip()


def _divergence_text(divergences: list[FirstDivergence]) -> str:
    diverged = [divergence for divergence in divergences if divergence.step is not None]
    if not diverged:
        return "Runs with the same seed never differ." if divergences else ""
    first = min(diverged, key=lambda divergence: divergence.step or 0)
    return f"Runs of seed {first.seed} first differ at step {first.step}, in {first.metric}."
