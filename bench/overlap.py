"""Shows sampling and training overlapping: the time of a step, and each role's idle share."""

import statistics
import tempfile
from pathlib import Path

import workload
from measure import run_cohort

STEPS = 12
SETTLED = slice(2, 7)  # past the start, and before the workers run out of steps to sample for
SETUPS = {  # the setting, the steps to run, and variables
    "No worker": ("rollout.workers=0", SETTLED.stop, {}),
    "Staleness 0": ("rollout.workers=1", SETTLED.stop, {}),
    "Staleness 0, one core for each role": (
        "rollout.workers=1",
        SETTLED.stop,
        {"OMP_NUM_THREADS": "1"},
    ),
    "Staleness 1": ("rollout={workers: 1, max_staleness: 1}", SETTLED.stop, {}),
    "Staleness 4": ("rollout={workers: 1, max_staleness: 4}", STEPS, {}),
}


def main() -> None:
    table = ["| Setup | Seconds per step | Learner idle | Sampler idle |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        workload.write_rows(rows, STEPS * workload.PROMPTS_PER_STEP, None)
        for name, (setting, steps, variables) in SETUPS.items():
            result = run_cohort(
                rows, steps, setting, "rollout.max_completion_length=24", **variables
            )
            step, learn, rollout = (
                statistics.mean(line[key] for line in result.metrics[SETTLED])
                for key in ("step_time", "time/learn", "time/rollout")
            )
            table.append(
                f"| {name} | {step:.1f} | {1 - learn / step:.0%} | {1 - rollout / step:.0%} |"
            )
    print("\n".join(table))


if __name__ == "__main__":
    main()
