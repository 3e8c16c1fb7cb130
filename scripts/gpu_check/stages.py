"""Runs one stage: stages.py NAME gpu|stand-in LOGS SCRATCH. It prints its part of the report, and
exits with 1 if it fails."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import invariance
import timing
import training
from machine import Machine
from runner import SKIPPED, patience

# The tests of cohort's own kernels, in the modes that use them differently.
KERNEL_TESTS = "GpuSampling.*:GpuChecksum.*:Gpu/OpsTest.*_bf16:Gpu/OpsTest.Packed*_fp8"


def run_tests(machine: Machine, name: str, pattern: str, tool: list[str], timeout_s: int) -> int:
    """Runs some tests in a process of their own. Returns how many passed, or 0 if any failed."""
    log = machine.logs / f"{name}.log"
    command = [*tool, str(machine.tests), f"--gtest_filter={pattern}"]
    command[-1] += "" if machine.has_fp8 else "-*_fp8"
    with log.open("w") as output:
        try:
            subprocess.check_call(
                command, stdout=output, stderr=output, env=machine.variables, timeout=timeout_s
            )
        except subprocess.SubprocessError as error:
            print(error, file=output)
            return 0
    # compute-sanitizer can exit with 0 after its program has died.
    passed = re.findall(r"\[  PASSED  \] (\d+) test", log.read_text(errors="replace"))
    return int(passed[-1]) if passed else 0


def run_groups(
    machine: Machine, groups: dict[str, tuple[str, list[str]]], timeout_s: int = 100 * patience()
) -> None:
    """`groups` gives each log's name a filter of tests, and the tool that they run under."""
    with ThreadPoolExecutor(machine.jobs) as pool:
        counts = pool.map(lambda name: run_tests(machine, name, *groups[name], timeout_s), groups)
        print("| Log | Tests |\n|---|---|")
        failed = []
        for name, count in zip(groups, counts, strict=True):
            print(f"| {name}.log | {f'{count} passed' if count else 'FAILED'} |")
            failed += [] if count else [name]
    if failed:
        sys.exit((machine.logs / f"{failed[0]}.log").read_text(errors="replace"))


def list_tests(machine: Machine, pattern: str) -> dict[str, list[str]]:
    """Returns the names of each suite's tests, without their parameters."""
    command = [str(machine.tests), "--gtest_list_tests", f"--gtest_filter={pattern}"]
    listing = subprocess.check_output(command, text=True, env=machine.variables, timeout=60)
    suites = re.findall(r"^(\S+)\.\n((?:  .*\n)+)", listing, re.MULTILINE)
    return {
        suite: list(dict.fromkeys(re.findall(r"^  (\w+)", tests, re.MULTILINE)))
        for suite, tests in suites
    }


def describe(machine: Machine) -> None:
    version = subprocess.check_output(
        [machine.cohort, "--version"], env=machine.variables, timeout=60
    )
    print(machine.description, "cohort", "; ".join(version.decode().splitlines()) + ".")


def ops(machine: Machine) -> None:
    patterns: dict[str, str] = {}
    for suite, tests in list_tests(machine, "Gpu*-GpuNccl*").items():
        if suite == "Gpu/OpsTest":  # a group for each op, in all its modes
            patterns |= {test: f"{suite}.{test}/*" for test in tests}
        else:
            patterns[suite.removeprefix("Gpu").strip("/")] = f"{suite}.*"
    run_groups(machine, {f"ops-{name}": (pattern, []) for name, pattern in patterns.items()})


def nccl(machine: Machine) -> None:
    suites = list_tests(machine, "GpuNccl*")
    tests = {f"nccl-{test}": f"{suite}.{test}" for suite in suites for test in suites[suite]}
    run_groups(machine, {name: (pattern, []) for name, pattern in tests.items()})


def skip(reason: str) -> NoReturn:
    print(reason)
    sys.exit(SKIPPED)


def sanitizer(machine: Machine) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        skip("compute-sanitizer, of the CUDA toolkit, is not on the PATH.")
    trivial = [program, "--require-cuda-init=no", sys.executable, "-c", "print('it ran')"]
    output = subprocess.run(trivial, capture_output=True, text=True, timeout=60).stdout
    if "it ran" not in output:
        skip(f"compute-sanitizer cannot run any program here:\n\n```\n{output[-1000:]}\n```")
    command = [program, "--error-exitcode=1", "--report-api-errors=no"]
    command += ["--require-cuda-init=no"] * machine.is_rehearsal
    run_tests(machine, "sanitizer-trial", "GpuChecksum.OfZeros*", command, 60)
    if "not supported" in (trial := (machine.logs / "sanitizer-trial.log").read_text()):
        skip(f"compute-sanitizer cannot attach here:\n\n```\n{trial[-1000:]}\n```")
    # Or what overruns a tensor would land in one of the allocator's large blocks, and look valid.
    machine.variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    groups = {"sanitizer-memcheck": (KERNEL_TESTS, [*command, "--tool=memcheck"])}
    for tool in ("racecheck", "synccheck"):  # of cohort's kernels alone
        options = [f"--tool={tool}", "--kernel-name", "kns=cohort"]
        groups[f"sanitizer-{tool}"] = KERNEL_TESTS, command + options
    run_groups(machine, groups, timeout_s=400)


def end_with_the_runner() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


STAGES = {
    "machine": describe,
    "ops": ops,
    "modes": training.each_mode,
    "speed": timing.time_cohort,
    "families": training.each_family,
    "nccl": nccl,
    "placements": training.each_placement,
    "invariance": invariance.probe,
    "baseline": timing.time_peers,
    "sanitizer": sanitizer,
}

if __name__ == "__main__":
    threading.Thread(target=end_with_the_runner, daemon=True).start()
    stage, device, logs, scratch = sys.argv[1:]
    STAGES[stage](Machine(Path(logs), Path(scratch), is_rehearsal=device == "stand-in"))
