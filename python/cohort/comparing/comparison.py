"""Summarises each group of runs, and judges it against the baseline, which is the first group.

A group is a set of runs that differ only in seed. The field names of Comparison, and of the classes
within it, are the keys of the --json output.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cohort.comparing.groups import Group, text_of
from cohort.comparing.intervals import CONFIDENCE, Estimate, mean_of
from cohort.comparing.run import Run
from cohort.comparing.verdict import Judge, Verdict
from cohort.comparing.window import Window, choose_window
from cohort.errors import InputError

# Fractions of the baseline's change from its first value to its final one.
DEFAULT_THRESHOLD = 0.9
DEFAULT_MARGIN = 0.05
# The program is built with the same list, for checkpoint.best.
_PATTERNS = Path(__file__).with_name("lower_is_better.txt").read_text().split()
LOWER_IS_BETTER = re.compile(f"(eval/)?({'|'.join(_PATTERNS)})")


@dataclass(frozen=True)
class Options:
    """The flags of `cohort compare` that affect the statistics."""

    metric: str = "reward"
    goal: str | None = None  # max or min
    by: str = "final"
    threshold: float | None = None
    margin: float | None = None
    steps: int | None = None


@dataclass(frozen=True)
class Summary:
    """One group's statistics: a row of the table."""

    name: str
    settings: dict[str, Any]
    runs: list[str]
    seeds: list[int | None]
    final: Estimate
    area: Estimate
    reached: int  # the number of runs that reached the threshold
    # None unless every run reached the threshold, as the mean of those that did would be biased.
    steps_to_threshold: Estimate | None
    seconds_to_threshold: Estimate | None
    against_baseline: Verdict | None


@dataclass(frozen=True)
class Comparison:
    metric: str
    goal: str
    by: str
    steps: Window
    threshold: float
    margin: float
    confidence: float  # of each difference
    groups: list[Summary]  # the baseline first
    doubts: list[str]  # what could hide that a group is worse
    notes: list[str]


def _other_scoring(groups: list[Group], metric: str) -> list[str]:
    """What defines the metric, if it is a score, and differs between the groups."""
    patterns = []
    contents: dict[str, str] = {}
    if re.fullmatch(r"(eval/(.+/)?)?reward", metric):
        patterns.append(r"rewards\.\d+\.(function|model|weight|kwargs)")
        contents |= {"reward_code": "the rewards' code", "reward_models": "the reward models"}
    if metric.startswith("eval/"):
        patterns.append(r"data\.eval|eval\.(max_rows|pass_\w+)")
        contents["eval"] = "the held-out rows"
    configs = [group.settings for group in groups if group.settings]
    keys = [
        key
        for key in next(iter(configs), {})
        if any(re.fullmatch(pattern, key) for pattern in patterns)
        # A file goes by its name, since a project may have moved.
        and len({re.sub(r"/[^\",]*/", "", text_of(each[key])) for each in configs}) > 1
    ]
    runs = [run for group in groups for run in group.runs if run.digests]

    def differs(name: str) -> bool:
        """Under any one seed, since rows that a function makes depend on it."""
        pairs = {(run.seed, run.digests.get(name)) for run in runs}
        return len(pairs) > len({run.seed for run in runs})

    return keys or [words for name, words in contents.items() if differs(name)]


def _mixed_code(group: Group) -> Iterator[str]:
    """A sweep that is run again with more seeds may meet an edited loss or reward."""
    runs = {
        (run.digests.get("reward_code"), run.digests.get("other_code")): run
        for run in group.runs
        if run.digests.get("other_code")
    }
    if len(runs) > 1:
        first, second, *_ = runs.values()
        yield (
            f"{first.path} and {second.path} count as two seeds of one recipe, but the code of a "
            "reward, the loss or the data was edited between them. Delete the older, and run it "
            "again."
        )


def compare(groups: list[Group], options: Options) -> Comparison:
    """Compares the groups over the steps that their runs share.

    Each run is reduced to its final value and its mean height ("area"), and each group to the mean
    of those over its seeds, with a confidence interval. The threshold to reach and the margin of
    equivalence default to fractions of the baseline's change during training. If the baseline did
    not improve, the threshold follows the group that ended best.
    """
    metric = options.metric
    window, left_out = choose_window(groups, metric, options.steps)
    reasons = [
        f"{run.path} {reason}, so it is left out of the figures."
        for run, reason in left_out.items()
    ]
    kept = {group: [run for run in group.runs if run not in left_out] for group in groups}
    if not (baseline := kept[groups[0]]):
        raise InputError(f"No run of the baseline, {groups[0].name}, can be used: {reasons[0]}")
    kept = {group: runs for group, runs in kept.items() if runs}

    start = float(np.mean([run.curve(metric).finite().values[0] for run in baseline]))
    changes = [
        float(np.mean([window.final(run.curve(metric)) for run in runs])) - start
        for runs in kept.values()
    ]
    change = changes[0]
    goal = options.goal or ("min" if LOWER_IS_BETTER.fullmatch(metric) else "max")
    sign = 1 if goal == "max" else -1
    best_change = max(changes, key=lambda each: sign * each)
    gain = best_change if sign * change <= 0 < sign * best_change else change
    level = start + DEFAULT_THRESHOLD * gain if options.threshold is None else options.threshold
    margin = DEFAULT_MARGIN * abs(change) if options.margin is None else options.margin
    # Bonferroni correction, so that more groups do not make a false verdict likelier.
    confidence = 1 - (1 - CONFIDENCE) / max(1, len(kept) - 1)
    judge = Judge(metric, window, options.by, sign, margin, confidence)

    direction = sign if options.threshold is not None or gain == 0 else 1 if gain > 0 else -1
    summaries = [
        _summarise(group, runs, baseline, judge, (level, direction)) for group, runs in kept.items()
    ]
    curves = {run: run.curve(metric) for runs in kept.values() for run in runs}
    doubts = reasons + [
        f"{run.path} has no finite {metric} at step {window.last}."
        for run, curve in curves.items()
        if np.isnan(curve.values[curve.steps == window.last]).any()
    ]
    if keys := _other_scoring(groups, metric):
        doubts.append(
            f"The groups differ in {', '.join(keys)}, so {metric} is not the same measure in each. "
            "Choose a --metric that is, or score their models with one config of `cohort eval`."
        )
    notes = [note for group in groups for run in group.runs for note in run.notes] + doubts
    notes += [note for group in groups for note in _mixed_code(group)]
    ends = {run: curve.steps[-1] for run, curve in curves.items()}
    if options.steps is None and max(ends.values()) > window.last:
        shortest = min(ends, key=ends.__getitem__)
        notes.append(
            f"Steps after {window.last} do not count, as {shortest.path} ends there. "
            "--steps N compares up to step N, and leaves out shorter runs."
        )
        if min(ends[run] for run in baseline) > window.last:
            doubts.append(notes[-1])
    if len(kept) > 1:
        notes += _advice(options, window, list(curves), improved=sign * gain > 0)
    return Comparison(
        metric, goal, options.by, window, level, margin, confidence, summaries, doubts, notes
    )


def _advice(options: Options, window: Window, runs: list[Run], improved: bool) -> Iterator[str]:
    """Yields hints for the cases in which the default statistics mislead."""
    if options.metric == "reward":
        if options.by == "final" and window.final_from == window.last:
            yield "In runs this short, Final is the reward of one batch. --by area uses them all."
        if all("eval/reward" in run.metrics for run in runs):
            yield "--metric eval/reward compares the scores on held-out rows."
    if options.threshold is None and not improved:
        yield (
            "No group improved, so this level says little of speed. "
            "--threshold names a level to count steps and seconds to."
        )


def _summarise(
    group: Group, runs: list[Run], baseline: list[Run], judge: Judge, target: tuple[float, int]
) -> Summary:
    """Summarises a group. `target` is the threshold, and the direction (1 or -1) in which to cross
    it."""
    window = judge.window
    curves = [run.curve(judge.metric) for run in runs]
    arrivals = [window.time_to_threshold(run, judge.metric, *target) for run in runs]
    table = np.array([time_to_threshold or (np.nan, np.nan) for time_to_threshold in arrivals])
    steps, seconds = (None if np.isnan(column).any() else mean_of(column) for column in table.T)
    return Summary(
        name=group.name,
        settings=group.settings,
        runs=[str(run.path) for run in runs],
        seeds=[run.seed for run in runs],
        final=mean_of([window.final(curve) for curve in curves]),
        area=mean_of([window.area(curve) for curve in curves]),
        reached=sum(time_to_threshold is not None for time_to_threshold in arrivals),
        steps_to_threshold=steps,
        seconds_to_threshold=seconds,
        against_baseline=None if runs is baseline else judge.verdict_on(runs, baseline),
    )
