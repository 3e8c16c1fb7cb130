"""gpu-check loses no result, however its stages end. A script plays the stages here."""

import signal
import subprocess
import sys
import tarfile

import pytest

from runs import ROOT

STAGES = """
import os, sys, time
name = sys.argv[1]
print(f"text of {name}")
print(f"log of {name}", file=sys.stderr)
if name == "nccl":
    os.kill(os.getppid(), int(os.environ["SIGNAL"]))
time.sleep(60 * (name in ("speed", "nccl")))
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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_stage_leaves_its_text_and_its_log(check, tmp_path, number):
    handler = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    status = check("--only", "nccl", "baseline", number=number)
    signal.signal(number, handler)
    report = (tmp_path / "report.md").read_text()
    assert status == 1 and "text of nccl" in report and "nccl interrupted." in report
    assert log_in(tmp_path / "logs-1.tar.gz", "nccl") == "log of nccl\n"
