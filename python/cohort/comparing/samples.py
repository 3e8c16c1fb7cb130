"""The completions on a page: a group of each of some steps, and held-out rows before and after.

The files may have gigabytes, so a step is found by bisection.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from cohort.comparing.readers import MAX_RECORD_BYTES, parse_line
from cohort.comparing.run import Run

MAX_COMPLETIONS = 8  # of a group
MAX_HELD_OUT_ROWS = 20
MAX_CHARACTERS = 4000
NEWEST_STEPS = 5  # which are shown besides those that are spread over the run
STEP = re.compile(rb'\{"step": ?(-?\d{1,18})')
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[\w+/=]{1,200000}")

Sample = dict[str, Any]


@dataclass(frozen=True)
class Completion:
    text: str
    scores: dict[str, str]  # by reward
    is_cut_off: bool


@dataclass(frozen=True)
class Example:
    """One prompt and some of its completions."""

    step: int
    prompt: str
    columns: dict[str, str]
    completions: list[Completion]
    thumbnails: list[str]


def examples_of(run: Run, count: int) -> list[Example]:
    """Returns the first group of up to about `count` steps in a run's samples.jsonl."""
    steps = run.curve("reward").steps
    steps = steps[steps > run.from_step]
    spread = np.linspace(0, steps.size - 1, min(count, steps.size)).round().astype(int)
    chosen = {*steps[spread], *(steps[-NEWEST_STEPS:] if count > 2 * NEWEST_STEPS else [])}
    file = run.path / "samples.jsonl"
    return [example for step in sorted(chosen) for example in _examples(file, int(step), 1)]


def held_out_pairs(run: Run) -> list[tuple[Example, Example]]:
    """Returns the first rows of a run's first evaluation, each with the same row of its last."""
    steps = run.curve("eval/reward").steps
    steps = steps[steps > run.from_step] if run.from_step else steps
    if not steps.size:
        return []
    file = run.path / "eval_samples.jsonl"
    before, after = (_examples(file, int(step), MAX_HELD_OUT_ROWS) for step in steps[[0, -1]])
    return [pair for pair in zip(before, after, strict=False) if pair[0].prompt == pair[1].prompt]


def _examples(file: Path, step: int, count: int) -> list[Example]:
    if not file.is_file():
        return []
    with file.open("rb") as stream:
        groups = groupby(_samples_of_step(stream, step), lambda sample: sample.get("group"))
        return [_example_of(step, list(group)) for _, group in islice(groups, count)]


def _samples_of_step(stream: IO[bytes], step: int) -> Iterator[Sample]:
    low, high = 0, stream.seek(0, os.SEEK_END)  # the step's first line begins at `low` or later
    while high - low > 1 << 14:
        stream.seek(middle := (low + high) // 2)
        stream.readline(MAX_RECORD_BYTES)
        start = stream.tell()
        match = STEP.match(stream.read(32))
        low, high = (start, high) if match and int(match[1]) < step else (low, middle)
    stream.seek(low)
    for line in iter(lambda: stream.readline(MAX_RECORD_BYTES), b""):
        found = int(match[1]) if (match := STEP.match(line)) else -1
        if found > step:
            return
        if (
            found == step
            and isinstance(sample := parse_line(line), dict)
            and "completion" in sample
        ):
            yield sample


def _example_of(step: int, group: list[Sample]) -> Example:
    first = group[0]
    # From the best to the worst, with some in between.
    group.sort(key=_reward_of, reverse=True)
    places = {i * (len(group) - 1) // (MAX_COMPLETIONS - 1) for i in range(MAX_COMPLETIONS)}
    columns, thumbnails = first.get("columns"), first.get("thumbnails")
    return Example(
        step,
        _excerpt(first.get("prompt", "")),
        {name: _excerpt(v) for name, v in columns.items()} if isinstance(columns, dict) else {},
        [_completion_of(group[place]) for place in sorted(places)],
        [*filter(THUMBNAIL.fullmatch, map(str, thumbnails))]
        if isinstance(thumbnails, list)
        else [],
    )


def _completion_of(sample: Sample) -> Completion:
    scores = sample.get("rewards")
    scores = dict(scores) if isinstance(scores, dict) else {}
    if len(scores) != 1 and "reward" in sample:
        scores["Σ" if scores else "reward"] = sample["reward"]
    return Completion(
        _excerpt(_text_of(sample)),
        {name: f"{v:.3g}" if isinstance(v, (int, float)) else "none" for name, v in scores.items()},
        sample.get("finish") == "length",
    )


def _text_of(sample: dict[str, Any]) -> Any:
    """A completion's text, or an episode's transcript with a paragraph for each message."""
    error = [f"[failed] {sample.get('error')}"] if sample.get("finish") == "error" else []
    match sample.get("messages"):
        case [{"role": _}, *_] | [] as messages:
            return "\n\n".join([*map(_paragraph_of, messages), *error])
    return sample["completion"]


def _paragraph_of(message: Any) -> str:
    match message:
        case {"role": "tool", "name": name, "content": content}:
            return f"[result of {name}] {content}"
        case {"role": role, "content": content}:
            thinking = message.get("reasoning_content")
            lines = [thinking and f"(thinks: {thinking})", content]
            lines += map(_call_text, message.get("tool_calls") or [])
            return f"[{role}] " + "\n".join(str(line) for line in lines if line)
    return str(message)


def _call_text(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"calls {name} with {json.dumps(arguments, ensure_ascii=False)}"
    return str(call)


def _reward_of(sample: dict[str, Any]) -> float:
    reward = sample.get("reward")
    return reward if isinstance(reward, (int, float)) else float("-inf")


def _excerpt(value: Any) -> str:
    text = str(value)
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
