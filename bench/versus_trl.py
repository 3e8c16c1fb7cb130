"""Runs cohort and a tuned TRL, one after the other, on the same workload."""

import argparse
import sys
import tempfile
from pathlib import Path

import workload
from measure import HERE, Result, measure, run_cohort

# Keeps freed memory, without which allocation costs TRL up to a third of its step.
TUNED_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TOP_PAD_": "268435456",
}


def run_trl(rows: Path, steps: int, precision: str) -> Result:
    output = rows.parent / f"trl-{precision}"
    script = HERE / "trl_trainer.py"
    return measure(
        [sys.executable, script, rows, output, str(steps), precision], output, **TUNED_MALLOC
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help='JSONL with a "question" column, as GSM8K')
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    # Emulated bf16 is several times slower than fp32, so TRL tries it only where it is native.
    flags = set(Path("/proc/cpuinfo").read_text().split())
    precisions = ["fp32", "bf16"] if flags & {"avx512_bf16", "amx_bf16"} else ["fp32"]

    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        workload.write_rows(rows, arguments.steps * workload.PROMPTS_PER_STEP, arguments.questions)
        ours = run_cohort(rows, arguments.steps)
        theirs = {f"TRL, {name}": run_trl(rows, arguments.steps, name) for name in precisions}

    print("| Trainer | Tokens per second | By step | Peak GiB |\n|---|---|---|---|")
    for name, result in {"cohort": ours, **theirs}.items():
        by_step = ", ".join(f"{speed:.1f}" for speed in result.speeds)
        print(f"| {name} | {result.speed:.1f} | {by_step} | {result.memory:.1f} |")
    best = max(theirs.values(), key=lambda result: result.speed)
    speed, memory = ours.speed / best.speed, ours.memory / best.memory
    print(f"\ncohort has {speed:.2f} times the speed of TRL, in {memory:.2f} times the memory.")


if __name__ == "__main__":
    main()
