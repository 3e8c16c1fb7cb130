"""Times a step of the GSM8K workload with a built-in loss, and with the same one in Python."""

import argparse
import statistics
import tempfile
from pathlib import Path

import workload
from measure import HERE, line, run_cohort

STEPS, ROUNDS = 3, 2
LOSSES = {"built-in": "dapo", "in Python": f"{HERE.parent}/examples/losses.py:dapo"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, help="GSM8K as JSON lines; else made-up ones")
    seconds: dict[str, list[float]] = {name: [] for name in LOSSES}
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        workload.write_rows(rows, STEPS * workload.PROMPTS_PER_STEP, parser.parse_args().questions)
        for name, loss in [*LOSSES.items()] * ROUNDS:
            steps = run_cohort(rows, STEPS, f"grpo.loss_type={loss}").metrics[1:]
            seconds[name] += [step["step_time"] for step in steps]
    print(line("Loss", "Seconds per step", "Against the built-in"), "|---|---|---|", sep="\n")
    for name, each in seconds.items():
        ratio = sum(each) / sum(seconds["built-in"])
        print(line(name, f"{statistics.mean(each):.2f}", f"{ratio:.3f}"))


if __name__ == "__main__":
    main()
