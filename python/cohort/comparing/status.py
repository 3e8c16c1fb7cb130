"""What the top of a single run's page says: how far it is, its warnings, and its scores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cohort.comparing.groups import Group
from cohort.comparing.panels import score_panels
from cohort.comparing.readers import parse_line, read_json
from cohort.comparing.run import Curve, Run


@dataclass(frozen=True)
class Status:
    lines: list[str]
    warnings: list[str]
    scores: list[list[str]]  # a table, with its header


def read_ending(mark: Path) -> str | None:
    """Returns the error that ended a run, "" if it has finished, or None while it is going."""
    text = mark.read_text("utf-8", "replace") if mark.is_file() else ""
    return text.strip() if text.endswith("\n") else None


def status_of(run: Run) -> Status:
    steps = run.curve("step_time").steps
    lines = [f"Step {steps[-1] if steps.size else 0:.0f} of {run.settings.get('steps')}."]
    if (losses := run.curve("warmup/loss").finite()).steps.size:
        lines.append(
            f"Warm-up step {losses.steps[-1]:.0f} of {run.settings.get('warmup.steps')}, with a "
            f"loss of {_change(losses, 1)}."
        )
    match read_json(run.path / "branch.json"):
        case {"checkpoint": checkpoint}:
            lines.append(f"It is a branch from {checkpoint}.")
    match read_json(run.path / "best/best.json"):
        case {"metric": metric, "step": step, "value": float(value)}:
            lines.append(f"best/ holds step {step}, whose {metric} is {value:.4g}.")
    error = read_ending(run.path / "logs/ending")
    ending = [f"The run has stopped: {error}"] if error else []
    return Status(lines, ending + _warnings_of(run), _scores_of(run))


def _warnings_of(run: Run) -> list[str]:
    file = run.path / "logs/warnings.jsonl"
    by_kind: dict[str, str] = {}  # a resumed run may repeat one
    for line in file.read_bytes().split(b"\n") if file.is_file() else []:
        match parse_line(line):
            case {"step": step, "kind": str(kind), "text": text}:
                by_kind.setdefault(kind, f"At step {step}, {text}")
    return list(by_kind.values())


def _change(curve: Curve, width: int) -> str:
    """From the mean of the first `width` values to that of the last."""
    if not curve.values.size:
        return ""
    first, last = curve.values[:width].mean(), curve.values[-width:].mean()
    return f"{first:.3f} → {last:.3f}" if curve.values.size > 1 else f"{first:.3f}"


def _scores_of(run: Run) -> list[list[str]]:
    rows = [["Reward", "Training, first and last tenth", "Held out", "Best held out", "pass@1"]]
    for panel in score_panels([Group([run])]):
        metric = next(iter(panel.lines.values()))
        names = metric, f"eval/{metric}", f"eval/rewards/{panel.title}/pass@1"
        start = run.comparable_after or -1  # the evaluation before training is step 0
        training, held_out, passes = (run.curve(name).finite().after(start) for name in names)
        peak = ""
        if held_out.values.size:
            best = int(np.argmax(held_out.values))
            peak = f"{held_out.values[best]:.3f} at step {held_out.steps[best]:.0f}"
        tenth = -(-training.values.size // 10)
        rows.append(
            [panel.title, _change(training, tenth), _change(held_out, 1), peak, _change(passes, 1)]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)] if len(columns) > 1 else []
