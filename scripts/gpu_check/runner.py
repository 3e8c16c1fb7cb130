"""Checks cohort's CUDA path on this machine, and times a step. See docs/checking-a-gpu.md."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NoReturn

# Each stage's title and its deadline in seconds, in the order of what a short visit needs most.
STAGES = {
    "ops": ("Each op against its reference", 240),
    "modes": ("Training in each mode", 360),
    "speed": ("cohort's speed", 240),
    "families": ("Each model family", 360),
    "nccl": ("NCCL on one GPU", 240),
    "placements": ("Ranks and workers", 360),
    "baseline": ("The speed of transformers and PyTorch", 300),
    "sanitizer": ("The kernels under compute-sanitizer", 540),
}
INTERRUPTED = "interrupted"
SKIPPED = 77  # the exit status of a stage that cannot run on this machine


def refuse(text: str) -> NoReturn:
    print(f"gpu-check: {text}", file=sys.stderr)
    sys.exit(2)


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


def run_stage(command: list[str | Path], log: Path, deadline_s: float) -> tuple[str, str]:
    """Returns the verdict and the stage's text, which is its standard output."""
    with (
        log.open("w") as errors,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [*command, scratch],
            stdin=subprocess.PIPE,  # the stage ends if this closes
            stdout=output,
            stderr=errors,
            start_new_session=True,
        ) as stage,
    ):
        try:
            verdict = {0: "passed", SKIPPED: "skipped"}.get(stage.wait(deadline_s), "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "FAILED at its deadline"
        except KeyboardInterrupt:
            verdict = INTERRUPTED
        with contextlib.suppress(ProcessLookupError):
            os.killpg(stage.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read().strip()
    if verdict.startswith("FAILED"):
        text += f"\n\n```\n{log.read_text(errors='replace')[-3000:].strip()}\n```"
    return verdict, text.strip()


def pack_logs(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, "logs", filter=lambda x: None if x.name.endswith(".safetensors") else x)


def run_stages(
    bundle: Path, arguments: argparse.Namespace, report: Report, work: Path
) -> dict[str, str]:
    """Returns their verdicts. Each is a process, since one CUDA fault fails all that follows."""
    verdicts = {}
    chosen = {name: STAGES[name] for name in STAGES if name in (arguments.only or STAGES)}
    device = "stand-in" if arguments.rehearse else "gpu"
    for name, (title, deadline_s) in ({"machine": ("The machine", 120)} | chosen).items():
        show(f"Running {name}, for at most {deadline_s} s.")
        began = time.monotonic()
        script = bundle / "gpu_check/stages.py"
        verdicts[name], text = run_stage(
            [sys.executable, "-B", script, name, device, work], work / f"{name}.log", deadline_s
        )
        pack_logs(work, report.archive)
        report.add(f"## {title}: {verdicts[name]} after {time.monotonic() - began:.0f} s\n\n{text}")
        if verdicts[name] == INTERRUPTED or verdicts["machine"] != "passed":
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
