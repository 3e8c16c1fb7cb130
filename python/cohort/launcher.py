"""The `cohort` command that pip installs. It checks that the installed PyTorch is the one that
cohort was built for, and then execs the C++ program."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from cohort.pytorch import find_pytorch

PROGRAM = Path(__file__).parent / "program"
NVIDIA_DEVICE = Path("/dev/nvidiactl")
REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir SOURCE"


def exit_with_error(text: str) -> NoReturn:
    print(f"cohort: {text}", file=sys.stderr)
    sys.exit(2)


def warn_of_idle_gpus(arguments: list[str]) -> None:
    """Says why this is a CPU-only build, on `--version` or when a GPU would go unused. pip hides a
    build's output, so most users first learn of it here."""
    why = (PROGRAM / "why_no_cuda").read_text().strip()
    has_gpu = NVIDIA_DEVICE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    computes = arguments[:1] not in (["compare"], ["export"], ["init"], ["output"])
    if why and (arguments == ["--version"] or (has_gpu and computes)):
        print(f"cohort: this build is for CPUs only, as {why}.", file=sys.stderr)


def main() -> NoReturn:
    if not PROGRAM.exists():
        exit_with_error(
            "This install is editable, and so has no program. In a checkout, use scripts/cohort."
        )
    built_for = (PROGRAM / "torch_flavour").read_text().strip()
    pytorch = find_pytorch()
    if pytorch is None or pytorch.flavour != built_for:
        exit_with_error(
            f"This cohort was built for PyTorch {built_for}, but {sys.executable} has "
            f"{pytorch.flavour if pytorch else 'none'}. Install that version, or a wheel for "
            f"yours, or build again from cohort's folder or URL: {REBUILD}"
        )
    warn_of_idle_gpus(sys.argv[1:])
    users_path = os.environ.get("LD_LIBRARY_PATH", "")
    folders = [pytorch.libraries, *sorted(pytorch.folder.parent.glob("nvidia/*/lib")), users_path]
    variables = {
        "COHORT_PYTHON": sys.executable,
        "COHORT_PYTHON_LIBRARY_PATH": users_path,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, map(str, folders))),
    }
    os.execve(PROGRAM / "cohort", ["cohort", *sys.argv[1:]], os.environ | variables)


if __name__ == "__main__":
    main()
