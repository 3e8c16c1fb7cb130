"""A few completions from the start and the end of a run."""

import json
import os
from dataclasses import dataclass
from typing import Any

from cohort.comparing.readers import parse_line
from cohort.comparing.run import Run

READ_BYTES = 4 << 20  # at each end of the file
MAX_COMPLETIONS = 4
MAX_CHARACTERS = 4000


@dataclass(frozen=True)
class Example:
    """One prompt and a few of its completions."""

    step: Any
    prompt: str
    completions: list[tuple[str, str]]  # the reward, and the text


def examples_of(run: Run) -> list[Example]:
    """Returns the first and the last group in a run's samples.jsonl."""
    file = run.path / "samples.jsonl"
    if not file.is_file():
        return []
    with file.open("rb") as stream:
        head = stream.read(READ_BYTES).split(b"\n")
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - READ_BYTES))
        tail = stream.read(READ_BYTES).split(b"\n")
    first, last = _first_group(head), _first_group(tail[::-1])
    return [example for example in (first, last if last != first else None) if example]


def _first_group(lines: list[bytes]) -> Example | None:
    group: list[dict[str, Any]] = []
    for sample in map(parse_line, lines):
        if not isinstance(sample, dict) or "completion" not in sample:  # a line that is cut
            continue
        if group and any(sample.get(key) != group[0].get(key) for key in ("step", "group")):
            break
        group.append(sample)
    if not group:
        return None
    # From the best to the worst, with some in between.
    group.sort(key=lambda sample: (_reward_of(sample), str(sample["completion"])), reverse=True)
    places = {i * (len(group) - 1) // (MAX_COMPLETIONS - 1) for i in range(MAX_COMPLETIONS)}
    shown = [group[place] for place in sorted(places)]
    completions = [(_reward_text(sample), _excerpt(_text_of(sample))) for sample in shown]
    return Example(group[0].get("step"), _excerpt(group[0].get("prompt", "")), completions)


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


def _reward_text(sample: dict[str, Any]) -> str:
    return f"{_reward_of(sample):.3g}".replace("-inf", "none")


def _excerpt(value: Any) -> str:
    text = str(value)
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
