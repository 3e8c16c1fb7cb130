"""Runs a trainer, and measures its speed and its memory."""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import workload

HERE = Path(__file__).resolve().parent
COHORT = HERE.parent / ".build" / "cpu" / "cohort"
TIMEOUT_S = 4 * 3600

# For all trainers alike: the model is cached, and the heap asks for huge pages, as cohort's does.
SHARED_VARIABLES = {"HF_HUB_OFFLINE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# Keeps freed memory, without which allocation costs TRL up to a third of its step.
TUNED_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TOP_PAD_": "268435456",
}


@dataclass
class Result:
    metrics: list[dict[str, float]]  # by step
    peaks: dict[str, float]  # resident GiB, by each process's command line
    began: float  # seconds since 1970

    @property
    def speeds(self) -> list[float]:
        return [line["tokens_per_second"] for line in self.metrics]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def memory(self) -> float:
        """It counts shared libraries once per process, which is hard on the trainer with more."""
        return sum(self.peaks.values())


def measure(command: Sequence[str | Path], output: Path, **variables: str) -> Result:
    """`output` is the folder in which the command writes its metrics.jsonl."""
    peaks: dict[str, float] = {}
    began = time.time()
    deadline = time.monotonic() + TIMEOUT_S
    with subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr) as trainer:
        root = psutil.Process(trainer.pid)
        while trainer.poll() is None:
            if time.monotonic() > deadline:
                trainer.kill()
            time.sleep(0.2)
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                for process in [root, *root.children(recursive=True)]:
                    peak = peak_bytes(process) / 2**30
                    name = " ".join(process.cmdline())
                    peaks[name] = max(peaks.get(name, 0), peak)
    if trainer.returncode != 0:
        sys.exit(f"{command[0]} failed with status {trainer.returncode}.")
    return Result(read_lines(output / "metrics.jsonl"), peaks, began)


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_S)


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def read_rank_log(run: Path) -> tuple[float, dict[str, float]]:
    """Returns when the first tokens were drawn, and the run's seconds in each phase."""
    log = (run / "logs/rank-0.log").read_text()
    [stamp] = re.findall(r"(.*) info \w+ its first tokens", log)
    phases = re.findall(r"(\w+) ([\d.]+)", re.findall(r"seconds so far: (.*)", log)[-1])
    return datetime.fromisoformat(stamp).timestamp(), {name: float(s) for name, s in phases}


def role_of(process: psutil.Process) -> str:
    words: list[str] = process.cmdline()
    if "--name" in words:
        return words[-1]
    if "cohort.loggers" in words:
        return "logger"
    if "cohort-janitor" in words:
        return "janitor"
    return "supervisor" if "train" in words else "text-worker"


def run_cohort(rows: Path, steps: int, *overrides: str, **variables: str) -> Result:
    return measure(cohort_command(rows, steps, *overrides), rows.parent / "cohort", **variables)


def cohort_command(rows: Path, steps: int, *overrides: str) -> list[str | Path]:
    """Each call replaces the run in the folder `cohort` beside the rows."""
    output = rows.parent / "cohort"
    shutil.rmtree(output, ignore_errors=True)
    config = {
        "output": str(output),
        "steps": steps,
        "model.path": workload.MODEL,
        "data": {"train": str(rows), "shuffle": False},
        "rewards": [{"function": f"{HERE}/workload.py:reward"}],
        "rollout.prompts_per_step": workload.PROMPTS_PER_STEP,
        "rollout.num_generations": workload.NUM_GENERATIONS,
        "rollout.max_completion_length": workload.MAX_COMPLETION_LENGTH,
        "optimizer.learning_rate": workload.LEARNING_RATE,
    }
    file = rows.with_name("cohort.yaml")
    file.write_text(json.dumps(config))
    return [COHORT, "train", file, *overrides]
