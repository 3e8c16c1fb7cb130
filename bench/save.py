"""Times a checkpoint's save beside a plain write of the same bytes, in turns on the same disk."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

import workload
from measure import TIMEOUT_S, cohort_command

ROUNDS = 5


def time_of(log: Path, event: str) -> float:
    [stamp] = re.findall(f"(.*) info {event}\n", log.read_text())
    return datetime.fromisoformat(stamp).timestamp()


def time_plain_write(data: bytes, file: Path) -> float:
    began = time.monotonic()
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    seconds = time.monotonic() - began
    file.unlink()
    return seconds


def main() -> None:
    saves, writes = [], []
    with tempfile.TemporaryDirectory() as scratch:
        rows, run = Path(scratch, "rows.jsonl"), Path(scratch, "cohort")
        workload.write_rows(rows, 1, None)
        for _ in range(ROUNDS):
            settings = "rollout={prompts_per_step: 1, max_completion_length: 4}"
            command = cohort_command(rows, 1, settings, "log.to=[]")
            os.sync()
            subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_S)
            began = time_of(run / "logs/rank-0.log", "saving step 1")
            saves.append(time_of(run / "logs/coordinator.log", "saved step 1") - began)
            files = [path for path in run.glob("checkpoints/step_1/**/*") if path.is_file()]
            data = b"".join(file.read_bytes() for file in files)
            os.sync()
            writes.append(time_plain_write(data, Path(scratch, "plain")))
    print(f"| {len(data) / 1e9:.2f} GB | Median, s | Range, s |\n|---|---|---|")
    for name, seconds in {"A save": saves, "A plain write": writes}.items():
        median = statistics.median(seconds)
        print(f"| {name} | {median:.2f} | {min(seconds):.2f} to {max(seconds):.2f} |")
    print(f"A save takes {statistics.median(saves) / statistics.median(writes):.2f} times as long.")


if __name__ == "__main__":
    main()
