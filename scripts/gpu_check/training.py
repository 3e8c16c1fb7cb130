"""Trains a tiny model in many ways, and holds each run to transformers and to its reward."""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import task
import torch

STEPS = 7
RUN_TIMEOUT_S = 120
# Of a log-prob, against transformers in fp32 and between sampler and learner.
TOLERANCES = {"fp32": 1e-3, "fp16-mixed": 0.02, "fp8-mixed": 0.5}
BF16_TOLERANCE = 0.1


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [
        json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]
    ]


@dataclass
class Case:
    name: str
    settings: dict[str, Any]
    gpus: int = 1  # that it needs
    broadcasts: bool = False
    kills_worker: bool = False


class Run:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process = process
        self.folder = folder
        self._deadline = time.monotonic() + RUN_TIMEOUT_S

    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.folder / "metrics.jsonl")

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            output = self.folder.with_suffix(".log").read_text()[-2000:]
            raise RuntimeError(f"The run in {self.folder} {problem}:\n{output}")

    def await_step(self, step: int) -> None:
        while True:
            has_ended = self.process.poll() is not None
            if len(self.metrics()) >= step:
                return
            is_late = time.monotonic() > self._deadline
            self.require(not has_ended and not is_late, f"did not reach step {step}")
            time.sleep(0.02)

    def kill_worker(self) -> None:
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        [worker] = (c for c in children if "worker-0" in Path(f"/proc/{c}/cmdline").read_text())
        os.kill(int(worker), signal.SIGKILL)


class Machine:
    def __init__(self, program: Path, folder: Path, is_rehearsal: bool) -> None:
        self.program, self.folder, self.is_rehearsal = program, folder, is_rehearsal
        shutil.rmtree(folder, ignore_errors=True)
        if is_rehearsal:
            self.gpus, self.has_fp8, name = 4, True, "the stand-in"
            os.environ["STAND_IN_GPUS"] = "4"
        else:
            self.gpus, name = torch.cuda.device_count(), torch.cuda.get_device_name()
            self.has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
        self.description = f"GPUs: {self.gpus} of {name}. Cores: {len(os.sched_getaffinity(0))}."
        self.tiny = task.make(folder / "tiny", task.TINY, 9, "cpu")

    @contextlib.contextmanager
    def train(self, name: str, model: str, reward: str, settings: dict[str, Any]) -> Iterator[Run]:
        folder = self.folder / name.replace(" ", "-").replace(",", "")
        config = {
            "device": "cuda",
            "output": str(folder),
            "model.path": model,
            "data.train": f"{model}/rows.jsonl",
            "rewards": [{"function": f"{task.__file__}:{reward}"}],
            "reward_workers": 1,
            "log.to": [],
        }
        folder.with_suffix(".yaml").write_text(json.dumps(config | settings))
        command = [self.program, Path("train"), folder.with_suffix(".yaml")]
        with (
            folder.with_suffix(".log").open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            try:
                yield Run(process, folder)
            finally:
                process.kill()  # its children die with it


def distance_to_transformers(machine: Machine, sample: dict[str, Any]) -> float:
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    with torch.no_grad():
        logits = machine.tiny(torch.tensor([prompt + completion])).logits[0]
    logprobs = logits[len(prompt) - 1 : -1, : -task.SPARE_ROWS].log_softmax(-1)
    expected = logprobs[range(len(completion)), completion]
    return float((expected - torch.tensor(sample["logprobs"])).abs().max())


def train_tiny(machine: Machine, case: Case) -> str:
    name = case.name
    settings = {
        "steps": STEPS,
        "rollout.prompts_per_step": 2,
        "rollout.max_completion_length": 8,
        "optimizer.learning_rate": 3e-3,
        **case.settings,
    }
    with machine.train(name, "tiny", "low_ids", settings) as run:
        if case.kills_worker:
            run.await_step(1)
            run.kill_worker()
        run.await_step(STEPS)
        run.require(run.process.wait(RUN_TIMEOUT_S) == 0, "did not end well")
    metrics = run.metrics()
    samples = [line for line in read_lines(run.folder / "samples.jsonl") if line["step"] == 1]
    distance = max(distance_to_transformers(machine, sample) for sample in samples)
    gap = max(line["logprob_gap/max"] or 0 for line in metrics)
    first, last = metrics[0]["reward"], statistics.mean(line["reward"] for line in metrics[-3:])
    tolerance = TOLERANCES.get(settings.get("precision.mode", ""), BF16_TOLERANCE)
    run.require(distance < tolerance, f"is {distance} away from transformers")
    run.require(gap < tolerance, f"has a log-prob gap of {gap}")
    run.require(last > first + 0.2, f"went only from a reward of {first} to {last}")
    if case.broadcasts:
        logs = "".join(file.read_text() for file in run.folder.glob("logs/worker-*"))
        run.require(f"version {STEPS - 1} by broadcast" in logs, "gave up on the broadcast")
        run.require(case.kills_worker or "failed" not in logs, "had a broadcast that failed")
    return f"| {name} | {distance:.1e} | {gap:.1e} | {tolerance} | {first:.2f} to {last:.2f} |"


def table(machine: Machine, cases: list[Case]) -> str:
    """Most of a tiny run is its start, so several run at once."""
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4)) as pool:
        runs = [pool.submit(train_tiny, machine, case) for case in cases]
    rows = [run.result() for run in runs if not run.exception()]
    header = "| Run | Log-probs: to transformers | Sampler to learner | Limit | Reward |"
    text = "\n".join([header, "|---" * 5 + "|", *rows])
    if errors := [str(run.exception()) for run in runs if run.exception()]:
        raise RuntimeError("\n".join([text, *errors]))
    return text


def each_mode(machine: Machine) -> str:
    modes = ["bf16-mixed", "fp16-mixed", "fp32", "bf16-pure"] + ["fp8-mixed"] * machine.has_fp8
    lora = {
        "model.lora.rank": 8,
        "optimizer.learning_rate": 1e-2,
        "grpo.beta": 0.01,
        "rollout.top_p": 0.95,
    }
    cases = [Case(mode, {"precision.mode": mode}) for mode in modes]
    cases += [Case("reference ops", {"kernels": "reference"}), Case("LoRA, KL and top-p", lora)]
    return table(machine, cases) + ("" if machine.has_fp8 else "\n\nThis GPU has no FP8.")


def each_placement(machine: Machine) -> str:
    worker = {"rollout.workers": 1}
    cases = [
        Case("workers that share a GPU", {"rollout.workers": machine.gpus}),
        Case("two shards", {"learner.ranks": 2}, gpus=2),
        Case("a broadcast", worker, gpus=2, broadcasts=True),
        Case("a broadcast and a killed worker", worker, gpus=2, broadcasts=True, kills_worker=True),
        Case("two replicas of two shards", {"learner": {"ranks": 4, "shard_size": 2}}, gpus=4),
    ]
    text = table(machine, [case for case in cases if case.gpus <= machine.gpus])
    left_out = [case.name for case in cases if case.gpus > machine.gpus]
    return text + (f"\n\nToo few GPUs for: {'; '.join(left_out)}." if left_out else "")
