"""Runs cohort on a small project, and reads what it wrote."""

import contextlib
import functools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
BUILD = Path(os.environ.get("COHORT_TEST_BUILD", ROOT / ".build" / "cpu"))
PROGRAM = BUILD / "cohort"
TIMEOUT_S = 120
HYBRID = "learner={ranks: 4, shard_size: 2}"

WHOLE_OBJECTIVE = (  # for a model with experts
    "warmup={data: 'rewards.py:demonstrations', steps: 2, rows_per_step: 3}",
    "grpo={loss_type: vespo, beta: 0.1, sync_ref_model: true, ref_model_sync_steps: 1}",
    "grpo={top_entropy_quantile: 0.5, off_policy_mask_threshold: 0.1, router_aux_loss_coef: 0.1}",
)
REWARDS = """
def spread(completion_ids):
    return [sum(ids) % 17 / 17 for ids in completion_ids]

def constant(completions):
    return [0.35] * len(completions)

def demonstrations():
    return [{"prompt": f"{n}+{n}=", "completion": f"so {2 * n}"} for n in range(8)]
"""


GATED_REWARD = """
import pathlib, time
def spread(completion_ids, trainer_state):
    while trainer_state.global_step == 1 and not pathlib.Path("gate").exists():
        pathlib.Path("at-gate").touch()
        time.sleep(0.01)
    return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


def start_server(*command, **variables):
    """It ends with this process, whose end closes its input."""
    environment = os.environ | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


@functools.cache
def python_server(purpose):
    """The address of a tests/fork_server.py, and what must be kept for it to live."""
    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/{purpose}"
    command = sys.executable, "-P", ROOT / "tests/fork_server.py", address
    as_in_a_run = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    server = start_server(*command, PYTHONPATH=str(ROOT / "python"), **as_in_a_run)
    assert server.stdout.readline() == "listening\n"
    return address, folder, server


@functools.cache
def one_process_server():
    return start_server(BUILD / "cohort_one_process", OMP_NUM_THREADS="1")


def quick_python():
    """The variables under which a command's Python processes start in a moment."""
    variables = {"PYTHONPATH": str(ROOT / "tests/site"), "FORK_SERVER": python_server("text")[0]}
    if "START_REWARD_PROCESSES" not in os.environ:  # which --all sets
        variables["REWARD_FORK_SERVER"] = python_server("rewards")[0]
    return variables


def run_in_one_process(*arguments, cwd=".", variables=None, timeout_s=TIMEOUT_S):
    """Runs a command of cohort as tests/one_process.cc describes."""
    server = one_process_server()
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        request = {
            "arguments": ["cohort", *map(str, arguments)],
            "cwd": os.path.abspath(cwd),
            "environment": os.environ | (quick_python() if variables is None else variables),
            "outputs": [stdout.name, stderr.name],
            "timeout_s": timeout_s,
        }
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        texts = (Path(file.name).read_bytes().decode() for file in (stdout, stderr))
        return subprocess.CompletedProcess(arguments, status, *texts)


def sample_of(grid, count, always=()):
    """Marks all of a grid as long, but for a seeded sample."""
    quick = [*always, *random.Random(0).sample([c for c in grid if c not in always], count)]
    return [pytest.param(*case, marks=[] if case in quick else pytest.mark.long) for case in grid]


def long_but_for(*quick, grid):
    """Marks all of a grid of single values as long, but for those named."""
    return sample_of([(value,) for value in grid], 0, always=[(value,) for value in quick])


def read_so_far(path):
    return path.read_text() if path.exists() else ""


def read_lines(path):
    return [json.loads(line) for line in read_so_far(path).split("\n")[:-1]]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.01)


def children_of(supervisor):
    """By their names in the run."""
    children = {}
    for child in psutil.Process(supervisor.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            words = child.cmdline()
            if "--name" in words or "cohort.text_worker" in words:
                children[words[-1] if "--name" in words else "text-worker"] = child
    return children


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, processes)), timeout_s=10)


@dataclass
class Run:
    folder: Path
    stdout: str = ""
    stderr: str = ""

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def samples(self):
        return read_lines(self.folder / "samples.jsonl")

    @property
    def weights(self):
        return load_file(self.folder / "model" / "model.safetensors")

    @property
    def checkpoints(self):
        names = (path.name for path in self.folder.glob("checkpoints/step_*"))
        return sorted(int(name[5:]) for name in names if ".old-" not in name)

    @property
    def sampled_tokens(self):
        """What the one sampler has computed, with all that it computed again."""
        return max(map(int, re.findall(r"has computed (\d+) tokens to sample", self.logs)))

    @property
    def address(self):
        return (self.folder / "address").read_text().strip()

    @property
    def logs(self):
        files = list(self.folder.glob("logs/*.log"))
        assert files
        return "".join(file.read_text() for file in files)

    def log(self, name):
        return (self.folder / "logs" / f"{name}.log").read_text()

    def log_so_far(self, name):
        """For waits, since the log may not exist yet."""
        return read_so_far(self.folder / "logs" / f"{name}.log")

    def state(self, step):
        """A checkpoint's flat tensors, joined as docs/file-formats.md says."""
        pieces = {}
        for file in sorted(self.folder.glob(f"checkpoints/step_{step}/shard_*")):
            for name, piece in load_file(file).items():
                pieces.setdefault(name, []).append(piece)
        return {name: torch.cat(parts) for name, parts in pieces.items()}

    def assert_repeats(self, other):
        """Bit for bit: samples, metrics but times and traffic, the last checkpoint, the model."""
        assert self.samples == other.samples
        for name in other.metrics[0]:
            if "time" not in name and name not in ("tokens_per_second", "sync/bytes"):
                assert self.column(name) == other.column(name), name
        last = other.checkpoints[-1]
        torch.testing.assert_close(self.state(last), other.state(last), rtol=0, atol=0)
        [ours], [theirs] = (run.folder.glob("model/*.safetensors") for run in (self, other))
        assert ours.read_bytes() == theirs.read_bytes()

    def column(self, name):
        return [line[name] for line in self.metrics]


class Project:
    """A user's folder, with a config, rows and rewards.

    run() and train() use one process, which is quick, unless `program` names a real one. start()
    always starts real processes, for what only they can show: signals, deaths, logs and machines.
    """

    def __init__(self, folder, model):
        self.folder = folder
        self.config = "run.yaml"
        self.processes = []
        self.program = None
        config = {
            "steps": 2,
            "model": {"path": str(model)},
            "data": {"train": "rows.jsonl"},
            "rewards": [{"function": "rewards.py:spread"}],
            "rollout": {"prompts_per_step": 3, "num_generations": 4, "max_completion_length": 12},
            "optimizer": {"learning_rate": 1e-3},
            # With reuse, the learner copies most log-probs, and a gap of 0 would say little.
            "learner": {"reuse_activations": False},
            "reward_workers": 1,
            "log": {"samples": "all", "to": []},
        }
        self.write("run.yaml", json.dumps(config))
        self.write("rewards.py", REWARDS)
        rows = [{"prompt": f"{'say ' * (n % 4)}{n}+{n}=", "answer": 2 * n} for n in range(12)]
        self.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        self.environment = quick_python()

    def use_processes_of(self, program):
        """Has run() and train() start this program, and it its own Python processes."""
        self.program = program
        self.environment = {"PYTHONPATH": self.environment["PYTHONPATH"]}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def start(self, *arguments, prefix=(), program=None, **options):
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [*prefix, program or self.program or PROGRAM, *arguments],
            cwd=self.folder,
            env=os.environ | self.environment,
            pipesize=1 << 20,  # so that a long run does not wait for its lines to be read
            **defaults | options,
        )
        self.processes.append(process)
        return process

    def join(self, run, **options):
        return self.start("rollout", "--join", run.address, "--key", run.folder / "key", **options)

    def start_training(self, *overrides, output="out", **options):
        return self.start("train", self.config, f"output={output}", *overrides, **options)

    def run(self, *arguments, status=0, timeout_s=TIMEOUT_S):
        """Returns the command's standard output and standard error."""
        if self.program:
            return finish(self.start(*arguments), status, timeout_s)
        options = {"cwd": self.folder, "variables": self.environment, "timeout_s": timeout_s}
        result = run_in_one_process(*arguments, **options)
        assert result.returncode == status, result.stderr
        return result.stdout, result.stderr

    def train(self, *overrides, output="out", status=0, timeout_s=TIMEOUT_S):
        command = "train", self.config, f"output={output}", *overrides
        return Run(self.folder / output, *self.run(*command, status=status, timeout_s=timeout_s))

    def refusal(self, *overrides):
        """Returns the one line with which the program refuses, having written nothing."""
        run = self.train(*overrides, output="refused", status=2)
        assert not run.folder.exists()
        assert run.stderr.count("\n") == 1, run.stderr
        return run.stderr


def finish(process, status=0, timeout_s=TIMEOUT_S):
    try:
        stdout, stderr = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return stdout, stderr
