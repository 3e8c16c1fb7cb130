"""Checks cohort's CUDA path on this machine, and times it. See docs/checking-a-gpu.md."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import math
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import workloads

# Each stage's title and its deadline in seconds, in the order of what a short visit needs most.
# Those up to `invariance` take ten minutes on 16 cores, since the tiny ones run side by side.
STAGES = {
    "machine": ("The machine", 60),
    "ops": ("Each op against its reference", 180),
    "modes": ("Training in each mode", 180),
    "families": ("Each model family", 180),
    "nccl": ("NCCL on one GPU", 180),
    "placements": ("Ranks and workers", 180),
    "speed": ("cohort's speed", 300),
    "invariance": ("Which of PyTorch's kernels keep a token's bits", 60),
    "baseline": ("The speed of other trainers", 540),
    "sanitizer": ("The kernels under compute-sanitizer", 540),
}
SIDE_BY_SIDE = ("ops", "modes", "families", "nccl", "placements")
INTERRUPTED = "interrupted"
SKIPPED = 77  # the exit status of a stage that cannot run on this machine


def refuse(text: str) -> NoReturn:
    print(f"gpu-check: {text}", file=sys.stderr)
    sys.exit(2)


def patience() -> int:
    """What the deadlines of the tiny stages are multiplied by. They are meant for 16 cores."""
    return math.ceil(16 / len(os.sched_getaffinity(0)))


def describe_python() -> str:
    """What a bundle's programs and packages are tied to. Builds of PyTorch differ by their CUDA."""
    import torch

    version = importlib.metadata.version("torch").split("+")[0]
    return (
        "Python {}.{}, ".format(*sys.version_info)
        + f"PyTorch {version}, CUDA {torch.version.cuda or 'absent'}"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: use the tests' stand-in for one"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        choices=list(STAGES),
        metavar="STAGE",
        help=f"run only these of: {', '.join(STAGES)}",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.TIMED,
        metavar="NAME",
        help=f"time only these of: {', '.join(workloads.TIMED)}",
    )
    parser.add_argument(
        "--logs",
        type=Path,
        default=Path("gpu-logs"),
        metavar="DIR",
        help="for report.md and the logs; what earlier checks left is kept; default: %(default)s",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="for this check's report alone")


def require_gpu(arguments: argparse.Namespace) -> None:
    if arguments.rehearse or not importlib.util.find_spec("torch"):
        return
    import torch

    if not torch.cuda.is_available():
        refuse("PyTorch sees no GPU. Check nvidia-smi, or add --rehearse.")


class Report:
    """It is written as it grows, so a check that is cut off leaves what it has found."""

    def __init__(self, folder: Path, copy: Path | None) -> None:
        self._file, self._copy, self._text = folder / "report.md", copy, ""
        folder.mkdir(parents=True, exist_ok=True)
        for file in filter(None, [self._file, copy]):
            file.open("a").close()
        archives = (folder / f"logs-{number}.tar.gz" for number in itertools.count(1))
        self.archive = next(archive for archive in archives if not archive.exists())

    def add(self, text: str) -> None:
        with self._file.open("a") as stream:
            print(text, end="\n\n", file=stream)
        self._text += f"{text}\n\n"
        if self._copy:
            self._copy.write_text(self._text)
        show(f"{text}\n")


def show(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone
        print(text, flush=True)


class Stage:
    """A process of its own, since one CUDA fault fails all that follows in its process."""

    def __init__(self, name: str, command: list[str | Path], log: Path) -> None:
        self.name, self._log = name, log
        self._title, deadline_s = STAGES[name]
        self._deadline_s = deadline_s * (patience() if name in ("machine", *SIDE_BY_SIDE) else 1)
        show(f"Running {name}, for at most {self._deadline_s} s.")
        self._began = time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._output = log.with_suffix(".md")
        with log.open("w") as errors, self._output.open("w") as output:
            self._process = subprocess.Popen(
                [*command, self._scratch.name],
                stdin=subprocess.PIPE,  # the stage ends if this closes
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )

    def verdict(self) -> str | None:
        """None while it has time to go on."""
        if (status := self._process.poll()) is not None:
            return {0: "passed", SKIPPED: "skipped"}.get(status, "FAILED")
        is_late = time.monotonic() > self._began + self._deadline_s
        return "FAILED at its deadline" if is_late else None

    def end(self, verdict: str) -> str:
        """Returns its part of the report, which is its standard output."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._scratch.cleanup()
        text = self._output.read_text(errors="replace").strip()
        if verdict.startswith("FAILED"):
            text += f"\n\n```\n{self._log.read_text(errors='replace')[-3000:].strip()}\n```"
        seconds = time.monotonic() - self._began
        return f"## {self._title}: {verdict} after {seconds:.0f} s\n\n{text.strip()}"


def run_side_by_side(stages: list[Stage], report: Report) -> dict[str, str]:
    """Reports each stage as it ends, and returns their verdicts."""
    verdicts: dict[str, str] = {}
    try:
        while len(verdicts) < len(stages):
            time.sleep(0.05)
            for stage in stages:
                if stage.name not in verdicts and (verdict := stage.verdict()):
                    report.add(stage.end(verdict))
                    verdicts[stage.name] = verdict
    except KeyboardInterrupt:
        for stage in stages:
            if stage.name not in verdicts:
                report.add(stage.end(INTERRUPTED))
    return {stage.name: verdicts.get(stage.name, INTERRUPTED) for stage in stages}


def pack_logs(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, "logs", filter=lambda x: None if x.name.endswith(".safetensors") else x)


def run_stages(
    bundle: Path, arguments: argparse.Namespace, report: Report, work: Path
) -> dict[str, str]:
    """Returns their verdicts."""
    verdicts: dict[str, str] = {}
    chosen = [name for name in STAGES if name in ["machine", *(arguments.only or STAGES)]]
    script: list[str | Path] = [sys.executable, "-B", bundle / "gpu_check/stages.py"]
    device = "stand-in" if arguments.rehearse else "gpu"
    for _, names in itertools.groupby(chosen, lambda name: name in SIDE_BY_SIDE or name):
        stages = [Stage(n, [*script, n, device, work], work / f"{n}.log") for n in names]
        verdicts |= run_side_by_side(stages, report)
        pack_logs(work, report.archive)
        if INTERRUPTED in verdicts.values() or verdicts["machine"] != "passed":
            break
    return verdicts


def check(bundle: Path, arguments: argparse.Namespace, *more_packages: Path) -> NoReturn:
    try:
        report = Report(arguments.logs, arguments.report)
    except OSError as error:
        refuse(f"{error.filename} cannot be written ({error.strerror}).")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    packages = [bundle / "packages", *more_packages, os.environ.get("PYTHONPATH")]
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, packages))),
        "PYTHONUNBUFFERED": "1",
        "GPU_CHECK_WORKLOADS": " ".join(
            workloads.REHEARSED if arguments.rehearse else arguments.workloads or workloads.TIMED
        ),
        "HF_HUB_OFFLINE": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # or the baseline builds a plan for every length
    }
    report.add("# A rehearsal: nothing here ran on a GPU" if arguments.rehearse else "# GPU check")
    with tempfile.TemporaryDirectory() as work:
        verdicts = run_stages(bundle, arguments, report, Path(work))
    summary = ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items())
    report.add(f"In all: {summary}. The logs are in {report.archive}.")
    sys.exit(0 if set(verdicts.values()) <= {"passed", "skipped"} else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add_arguments(parser)
    arguments = parser.parse_args()
    bundle = Path(__file__).resolve().parent.parent
    for package in ("torch", "transformers"):
        if not importlib.util.find_spec(package):
            refuse(f"{sys.executable} has no {package}. Activate the environment that has.")
    if (built_for := (bundle / "built_for").read_text()) != (own := describe_python()):
        refuse(
            f"This bundle is for {built_for}, but {sys.executable} is {own}. Activate an "
            "environment that matches, or build the bundle in one like this."
        )
    require_gpu(arguments)
    check(bundle, arguments)


if __name__ == "__main__":
    main()
