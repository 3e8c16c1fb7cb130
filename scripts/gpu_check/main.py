"""Builds cohort against this Python's PyTorch, checks its CUDA path, and times a step."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import kit

ROOT = Path(__file__).resolve().parent.parent.parent
KIT = ROOT / "gpu-kit.tar.xz"
WORK = ROOT / ".build" / "gpu-check"
BUILD = WORK / "build"


def run(*command: str | Path, timeout_s: float) -> str:
    try:
        return subprocess.check_output(
            command, stderr=subprocess.STDOUT, timeout=timeout_s
        ).decode()
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        output = (error.output or b"").decode(errors="replace")
        raise RuntimeError(f"{error}\n{output[-6000:]}") from None


class Report:
    """It is written after every stage, so a check that is cut off leaves what it has found."""

    def __init__(self, file: Path, is_rehearsal: bool) -> None:
        self.failed: list[str] = []
        self._file = file
        self._began = time.monotonic()
        self._file.write_text("")
        self.add("# A rehearsal: nothing here ran on a GPU" if is_rehearsal else "# GPU check")

    def add(self, text: str) -> None:
        print(text, end="\n\n", flush=True)
        with self._file.open("a") as file:
            print(text, end="\n\n", file=file)

    def stage(self, name: str, work: Callable[[], str]) -> bool:
        began = time.monotonic()
        try:
            verdict, text = "passed", work()
        except Exception:
            verdict, text = "FAILED", f"```\n{traceback.format_exc(limit=-1).strip()}\n```"
            self.failed.append(name)
        self.add(f"## {name}: {verdict} in {time.monotonic() - began:.0f} s\n\n{text}")
        return verdict == "passed"

    def close(self) -> None:
        verdict = f"Failed: {', '.join(self.failed)}." if self.failed else "Every stage passed."
        self.add(f"{verdict} The check took {time.monotonic() - self._began:.0f} s.")


def build(programs: list[Path]) -> str:
    kit.unpack(KIT, WORK / "kit")
    prefix, packages = WORK / "kit/prefix", WORK / "kit/packages"
    sys.path.insert(1, str(packages))
    os.environ |= {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    cmake = packages / "cmake/data/bin/cmake"
    run(
        *(
            cmake,
            "-S",
            ROOT,
            "-B",
            BUILD,
            "-G",
            "Ninja",
            "-DCOHORT_BUILD=cuda",
            "-DCOHORT_TESTS=ON",
        ),
        f"-DCMAKE_MAKE_PROGRAM={packages}/bin/ninja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f'-DCMAKE_EXE_LINKER_FLAGS=-L"{prefix}/lib"',  # CMake strips quotes around a whole value
        f"-DCMAKE_BUILD_RPATH={prefix}/lib",  # which CMake takes for a system folder, given that -L
        f"-DPython3_EXECUTABLE={sys.executable}",
        timeout_s=300,
    )
    jobs = str(len(os.sched_getaffinity(0)))
    targets = [program.name for program in programs]
    run(cmake, "--build", BUILD, "-j", jobs, "--target", *targets, timeout_s=3600)
    return "; ".join(run(BUILD / "cohort", "--version", timeout_s=60).splitlines())


def run_tests(program: Path, pattern: str) -> str:
    output = run(program, f"--gtest_filter={pattern}", "--gtest_brief=1", timeout_s=90)
    [count] = re.findall(r"\[  PASSED  \] ([1-9]\d*) test", output)
    return f"Tests: {count}."


def check(report: Report, is_rehearsal: bool) -> None:
    on_gpu = [BUILD / "cohort", BUILD / "cohort_gpu_tests"]
    stand_ins = [BUILD / "cohort_stand_in", BUILD / "cohort_tests"]
    if not report.stage("Build", lambda: build(on_gpu + stand_ins if is_rehearsal else on_gpu)):
        return
    import timing  # these two need the kit's packages
    import training

    cohort, tests = stand_ins if is_rehearsal else on_gpu
    machine = training.Machine(cohort, WORK / "runs", is_rehearsal)
    report.add(machine.description)
    ops = "Gpu*-GpuNccl*" + ("" if machine.has_fp8 else ":*Gpu_fp8")
    report.stage("Each op against its reference", lambda: run_tests(tests, ops))
    report.stage("Training in each precision mode", lambda: training.each_mode(machine))
    report.stage("NCCL on one GPU", lambda: run_tests(tests, "GpuNccl.*"))
    report.stage("NCCL without a member", lambda: run_tests(tests, "GpuNcclFault.*"))
    report.stage("Ranks and workers", lambda: training.each_placement(machine))
    report.stage("Speed", lambda: timing.compare(machine))


def refuse(text: str) -> None:
    print(f"gpu-check: {text}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("gpu-report.md"),
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--pack",
        metavar="PYTHON",
        choices=[f"3.{minor}" for minor in range(11, 20)],
        help=f"with a network: write {KIT.name} for the GPU machine's Python, such as 3.12",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: use the tests' stand-in for one"
    )
    arguments = parser.parse_args()
    if arguments.pack:
        os.environ["COHORT_BUILD"] = "cpu"
        environment = kit.output_of(sys.executable, ROOT / "scripts/bootstrap.py").strip()
        kit.pack(Path(environment), arguments.pack, KIT)
        return

    if not importlib.util.find_spec("torch"):
        refuse(f"{sys.executable} has no PyTorch. Activate the environment that has.")
    if not shutil.which(nvcc := os.environ.get("CUDACXX", "nvcc")):
        refuse(f"{nvcc} is missing. Install the CUDA toolkit, and set the PATH or CUDACXX.")
    probe = "import torch; print(torch.cuda.is_available())"
    if not arguments.rehearse and kit.output_of(sys.executable, "-c", probe).strip() != "True":
        refuse("PyTorch sees no GPU. Check nvidia-smi, or add --rehearse.")
    if not KIT.exists():
        version = "{}.{}".format(*sys.version_info)
        refuse(f"{KIT} is missing. Run gpu-check --pack {version} where there is a network.")
    try:
        report = Report(arguments.report, arguments.rehearse)
    except OSError as error:
        refuse(f"{arguments.report} cannot be written ({error.strerror}).")
    check(report, arguments.rehearse)
    report.close()
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
