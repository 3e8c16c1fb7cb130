"""Sums up one step's kernels, from the lines that tests/cuda/trace.cc writes."""

import re
from collections import defaultdict
from typing import NamedTuple

LISTED = 12


class Kernel(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def short_name(mangled: str) -> str:
    """cohort's own kernels are all `run<Arithmetic>`. Others keep what their names spell out."""
    if own := re.match(r"_ZN6cohort.*3runINS\d*_\d+(\w+?)EEEv", mangled):
        return own[1]
    words, rest = [], mangled
    literal_or_length = re.compile(r"L[a-z]\d+E|([1-9]\d*)(?=[A-Za-z_]{3})")
    while mangled.startswith("_Z") and (found := literal_or_length.search(rest)):
        end = found.end() + int(found[1] or 0)
        words.append(rest[found.end() : end])
        rest = rest[end:]
    words = [word for word in words if word not in ("", "at", "native") and "GLOBAL__N" not in word]
    return (" ".join(words) or mangled)[:90]


def table(title: str, kernels: list[Kernel], passes: int) -> str:
    durations = defaultdict(list)
    for start_ns, end_ns, name in kernels:
        durations[name].append(end_ns - start_ns)
    span_ns = kernels[-1].end_ns - kernels[0].start_ns
    busy = sum(map(sum, durations.values())) / span_ns
    lines = [
        f"{title} takes {span_ns / passes / 1e6:.2f} ms and {len(kernels) / passes:.0f} launches. "
        f"The GPU is busy for {busy:.0%} of that.\n",
        "| Share | Launches | µs each | Kernel |\n|---|---|---|---|",
    ]
    for name, own in sorted(durations.items(), key=lambda item: -sum(item[1]))[:LISTED]:
        cells = f"{sum(own) / span_ns:.1%} | {len(own) / passes:.1f}"
        lines.append(f"| {cells} | {sum(own) / len(own) / 1e3:.1f} | `{short_name(name)}` |")
    return "\n".join(lines)


def describe_step(trace: str) -> str:
    """Describes the first step that the trace has both samples and an update of."""
    rows = (line.split(" ", 2) for line in trace.split("\n")[:-1])
    kernels = sorted(Kernel(int(start), int(end), name) for start, end, name in rows)
    names = {name: short_name(name) for name in {kernel.name for kernel in kernels}}
    samples: list[int] = []
    updates: list[int] = []
    for index, kernel in enumerate(kernels):
        if names[kernel.name] == "Sample":
            if updates:
                break
            samples.append(index)
        elif names[kernel.name] == "AdamW" and len(samples) > 1:
            updates.append(index)
    if not updates:
        return "No kernels were recorded. CUPTI may not be allowed on this machine."
    sampling = kernels[samples[0] + 1 : samples[-1] + 1]
    learning = kernels[samples[-1] + 1 : updates[-1] + 1]
    tables = table("A sampling pass", sampling, len(samples) - 1), table("Learning", learning, 1)
    return "\n\n".join(tables)
