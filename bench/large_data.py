"""Shows how much later, and in how much more memory, a million rows start than a thousand."""

import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import workload
from measure import cohort_command, peak_bytes, role_of

SIZES = [1000, 1_000_000]


def write(frame: pd.DataFrame, file: Path) -> None:
    if file.suffix == ".csv":
        frame.to_csv(file, index=False)
    elif file.suffix == ".parquet":
        frame.to_parquet(file)
    else:
        frame.to_json(file, orient="records", lines=file.suffix == ".jsonl")


def start(file: Path) -> str:
    """The seconds until training begins, and the text worker's peak memory by then."""
    command = cohort_command(file, 1000, "log.to=[]")
    began = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr or () if line.startswith("Training into"))
        seconds = time.monotonic() - began
        [worker] = (p for p in psutil.Process(run.pid).children() if role_of(p) == "text-worker")
        peak = peak_bytes(worker)
        run.terminate()
    return f"{seconds:.1f} s, {peak / 2**20:.0f} MiB"


def main() -> None:
    print("| Format | 1,000 rows | 1,000,000 rows |\n|---|---|---|")
    frame = pd.DataFrame({"prompt": map(workload.word_problem, range(SIZES[-1])), "answer": "42"})
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in ("jsonl", "json", "csv", "parquet"):
            file = Path(scratch) / f"rows.{suffix}"
            cells = []
            for size in SIZES:
                write(frame[:size], file)
                cells.append(start(file))
            print(f"| {suffix} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
