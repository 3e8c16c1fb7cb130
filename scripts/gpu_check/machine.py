"""The machine under check, and the runs of cohort on it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import runner
import task

BUNDLE = Path(__file__).resolve().parent.parent
RUN_TIMEOUT_S = 180 * runner.patience()


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [
        json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]
    ]


class Run:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process = process
        self.folder = folder
        self.gate = folder.with_suffix(".gate")
        self._deadline = time.monotonic() + RUN_TIMEOUT_S

    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.folder / "metrics.jsonl")

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            output = self.folder.with_suffix(".log").read_text()[-1000:]
            raise RuntimeError(f"The run {self.folder.name} {problem}:\n{output}")

    def wait_until(self, condition: Callable[[], bool], goal: str) -> None:
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            self.require(not has_ended and time.monotonic() < self._deadline, f"did not {goal}")
            time.sleep(0.02)

    def finish(self) -> None:
        self.wait_until(lambda: self.process.poll() == 0, "end well")

    def kill_worker_at_gate(self) -> None:
        self.wait_until(self.gate.exists, "call its reward")
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        [worker] = (c for c in children if "worker-0" in Path(f"/proc/{c}/cmdline").read_text())
        os.kill(int(worker), signal.SIGKILL)
        self.gate.unlink()


class Machine:
    def __init__(self, logs: Path, scratch: Path, is_rehearsal: bool) -> None:
        self.logs, self.scratch, self.is_rehearsal = logs, scratch, is_rehearsal
        suffix = "_stand_in" * is_rehearsal
        self.cohort = BUNDLE / f"bin/cohort{suffix}"
        self.tests = BUNDLE / f"bin/cohort_gpu_tests{suffix}"
        if is_rehearsal:
            self.gpus, self.has_fp8, name, gib = 4, True, "the stand-in", 80
        else:
            self.gpus, name = torch.cuda.device_count(), torch.cuda.get_device_name()
            self.has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
            gib = torch.cuda.get_device_properties(0).total_memory >> 30
        cores = len(os.sched_getaffinity(0))
        # Of each stage that runs beside others. Most of a test or a tiny run is its start.
        self.jobs = max(1, min(cores // 4, gib // 16))
        self.description = f"GPUs: {self.gpus} of {name}. Cores: {cores}."

        pytorch = Path(torch.__file__).parent
        users_path = os.environ.get("LD_LIBRARY_PATH", "")
        libraries = [BUNDLE / "lib", pytorch / "lib", *sorted(pytorch.parent.glob("nvidia/*/lib"))]
        self.variables = os.environ | {
            "COHORT_PYTHON": sys.executable,
            "COHORT_PYTHON_LIBRARY_PATH": users_path,
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*map(str, libraries), users_path])),
            "STAND_IN_GPUS": str(self.gpus),
        }

    def run_folder(self, name: str) -> Path:
        """It lies among the logs, so that a run that is cut off leaves its own."""
        return self.logs / ("run-" + re.sub(r"\W+", "-", name))

    @contextlib.contextmanager
    def train(
        self, folder: Path, model: Path, settings: dict[str, Any], **variables: str
    ) -> Iterator[Run]:
        config = {
            "device": "cuda",
            "output": str(folder),
            "model.path": str(model),
            "data.train": str(model / "rows.jsonl"),
            "rewards": [{"function": f"{task.__file__}:spread"}],
            "reward_workers": 1,
            "log": {"to": [], "samples": "all"},
        }
        folder.with_suffix(".yaml").write_text(json.dumps(config | settings))
        command = [self.cohort, Path("train"), folder.with_suffix(".yaml")]
        variables = self.variables | variables
        with (
            folder.with_suffix(".log").open("a") as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=variables) as process,
        ):
            try:
                yield Run(process, folder)
            finally:
                process.kill()  # its children die with it
