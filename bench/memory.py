"""Shows that a run's memory grows neither with columns that go unused nor with its evaluation."""

import random
import runpy
import tempfile
from pathlib import Path

import pandas as pd
from large_data import write
from measure import HERE, run_cohort

ROWS, EVAL_ROWS = 64, 500


def main() -> None:
    print("| Case | Peak MiB, of all processes | Of the usual |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        study = HERE.parent / "configs/studies/tiny.py"
        runpy.run_path(str(study))["write_model"](str(folder / "model"))
        settings = [
            f"model.path={folder}/model",
            f"rewards.0.function={study}:repeats",
            "rollout={prompts_per_step: 32, num_generations: 64, max_completion_length: 64}",
            "eval={num_generations: 16, temperature: 1}",
            "log.to=[]",
        ]

        def peak(suffix: str, unused_bytes: int, eval_rows: int) -> float:
            frame = pd.DataFrame({"prompt": "ab=", "letter": ["a"] * eval_rows})
            write(frame, folder / "eval.jsonl")
            unused = [random.randbytes(unused_bytes // 2).hex() for _ in range(ROWS)]
            write(frame[:ROWS].assign(unused=unused), rows := folder / f"rows.{suffix}")
            return run_cohort(rows, 2, *settings, f"data.eval={folder}/eval.jsonl").memory * 1024

        usual = {suffix: peak(suffix, 0, EVAL_ROWS) for suffix in ("jsonl", "parquet")}
        for name, suffix, memory in [
            *((f"Usual, {suffix}", suffix, memory) for suffix, memory in usual.items()),
            *(
                (f"Rows of 1 MB, {suffix}", suffix, peak(suffix, 10**6, EVAL_ROWS))
                for suffix in usual
            ),
            ("Ten times the evaluation", "jsonl", peak("jsonl", 0, 10 * EVAL_ROWS)),
        ]:
            print(f"| {name} | {memory:.0f} | {memory / usual[suffix]:.2f} |")


if __name__ == "__main__":
    main()
