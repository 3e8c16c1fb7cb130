"""gpu-check loses no result, however its stages end. A script plays the stages here."""

import signal
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

import kernel_list
import peers
import runner
import timing
from runs import ROOT
from workloads import Workload

STAGES = """
import os, sys, time
name = sys.argv[1]
print(f"text of {name}")
print(f"log of {name}", file=sys.stderr)
if name == "nccl":
    os.kill(os.getppid(), int(os.environ["SIGNAL"]))
time.sleep(60 * (name in ("speed", "nccl")))
open(name, "w").close()
while name == "families" and not os.path.exists("placements"):  # which comes after it
    time.sleep(0.01)
sys.exit({"modes": 1, "sanitizer": 77}.get(name, 0))
"""
RUNNER = """
import argparse, pathlib, runner
runner.STAGES["speed"] = "Speed", 0.5
runner.add_arguments(parser := argparse.ArgumentParser())
runner.check(pathlib.Path(), parser.parse_args())
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "gpu_check").mkdir()
    (tmp_path / "gpu_check/stages.py").write_text(STAGES)

    def run(*arguments, number=0):
        variables = {"PYTHONPATH": str(ROOT / "scripts/gpu_check"), "SIGNAL": str(int(number))}
        command = [sys.executable, "-c", RUNNER, "--logs", ".", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=variables, timeout=30).returncode

    return run


def log_in(archive, stage):
    with tarfile.open(archive) as tar:
        return tar.extractfile(f"logs/{stage}.log").read().decode()


def test_stages_go_on_after_a_failure_and_later_checks_keep_its_results(check, tmp_path):
    assert check("--only", "modes", "speed", "baseline") == 1
    assert check("--only", "ops", "--report", "missing/copy.md") == 2
    assert check("--only", "ops", "sanitizer", "--report", "copy.md") == 0
    report, copy = ((tmp_path / name).read_text() for name in ("report.md", "copy.md"))
    assert "modes FAILED, speed FAILED at its deadline, baseline passed" in report
    assert report.endswith(copy) and "ops passed, sanitizer skipped" in copy
    assert "FAILED" not in copy
    assert log_in(tmp_path / "logs-1.tar.gz", "modes") == "log of modes\n"
    assert log_in(tmp_path / "logs-2.tar.gz", "ops") == "log of ops\n"


def test_the_tiny_stages_run_side_by_side_and_a_visit_of_ten_minutes_has_the_timings(check):
    assert check("--only", "families", "placements") == 0
    seconds = {name: deadline for name, (_, deadline) in runner.STAGES.items()}
    tiny = max(seconds[name] for name in runner.SIDE_BY_SIDE)
    assert seconds["machine"] + tiny + seconds["speed"] + seconds["invariance"] <= 600


def test_a_trace_is_summed_up_by_sampling_pass_and_by_learning():
    def own(name):
        return f"_ZN6cohort6policy3gpu8_GLOBAL_3runINS1_{len(name)}{name}EEEvT_"

    add = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEEEEviT0_"
    a_pass = [("gemm", 600), ("gemm", 200), (own("Sample"), 100)]
    step = [*a_pass * 3, (add, 3000), (own("AdamW"), 500), (own("AdamW"), 300)]
    lines, now_us = [], 0
    for name, micros in [(own("AdamW"), 9), *step, *a_pass]:  # it begins and ends in other steps
        lines.append(f"{1000 * now_us} {1000 * (now_us + micros)} {name}\n")
        now_us += micros + 100 * (name == add)
    text = kernel_list.describe_step("".join(reversed(lines)) + "17 half a li")
    assert "A sampling pass takes 0.90 ms and 3 launches. The GPU is busy for 100%" in text
    assert "| 88.9% | 2.0 | 400.0 | `gemm` |" in text
    assert "Learning takes 3.90 ms and 3 launches. The GPU is busy for 97%" in text
    assert "| 20.5% | 2.0 | 400.0 | `AdamW` |" in text
    assert "`vectorized_elementwise_kernel CUDAFunctor_add`" in text
    assert "No kernels" in kernel_list.describe_step("")


@pytest.mark.long
@pytest.mark.parametrize(
    ("peer", "name"), [("trl", "tiny/tiny/lora"), ("transformers", "tiny/tiny")]
)
def test_a_peer_is_timed_on_a_workloads_batch(tmp_path, peer, name):
    workload = Workload.named(name)
    machine = SimpleNamespace(scratch=tmp_path, is_rehearsal=True)
    steps = getattr(peers, f"time_{peer}")(workload, str(timing.write_model(machine, workload)))
    assert len(steps) == peers.STEPS
    for step in steps:  # 8 completions, of which some stop before their limit of 6
        assert 8 <= step["tokens"] < 48
        assert 0 < step["sampling_s"] < step["step_s"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_stage_leaves_its_text_and_its_log(check, tmp_path, number):
    handler = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    status = check("--only", "nccl", "baseline", number=number)
    signal.signal(number, handler)
    report = (tmp_path / "report.md").read_text()
    assert status == 1 and "text of nccl" in report and "nccl interrupted." in report
    assert log_in(tmp_path / "logs-1.tar.gz", "nccl") == "log of nccl\n"
