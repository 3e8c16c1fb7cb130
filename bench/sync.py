"""Times each transport of the weights, on two versions that are one real update apart."""

import subprocess
import tempfile
from pathlib import Path

import workload
from measure import COHORT, TIMEOUT_S, run_cohort

STEPS = 8


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        workload.write_rows(rows, STEPS * workload.PROMPTS_PER_STEP, None)
        settings = [
            "rollout={workers: 1, sync: zmq, max_completion_length: 16}",
            f"checkpoint={{every: {STEPS - 1}}}",
        ]
        result = run_cohort(rows, STEPS, *settings)
        before = Path(scratch) / "before"
        run = Path(scratch) / "cohort"
        export: list[str | Path] = [COHORT, "export", run / f"checkpoints/step_{STEPS - 1}", before]
        subprocess.run(export, check=True, timeout=TIMEOUT_S)
        transports = [COHORT.with_name("cohort_bench_transports"), before, run / "model"]
        subprocess.run(transports, check=True, timeout=TIMEOUT_S)
    print("Each step's delta, in MB:", *(f"{m['sync/bytes'] / 1e6:.1f}" for m in result.metrics))


if __name__ == "__main__":
    main()
