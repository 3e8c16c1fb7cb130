"""Builds the last release with this environment's compiler and PyTorch, to run beside the present
commit."""

import os
import subprocess
import sys
from pathlib import Path

COMMIT = "4846df3"
ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".build" / COMMIT
PROGRAM = FOLDER / "build/cohort"


def build() -> None:
    """It needs the clone's history."""
    tools, archive = Path(sys.prefix, "bin"), FOLDER / "source.tar"
    variables = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}

    def run(*command: str | Path) -> None:
        subprocess.run(command, env=variables, stdout=sys.stderr, check=True, timeout=3600)

    if not (FOLDER / "build/build.ninja").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        run("git", "-C", ROOT, "archive", f"--output={archive}", COMMIT)
        run("tar", "-xf", archive, "-C", FOLDER)
        run(
            *("cmake", "-S", FOLDER, "-B", FOLDER / "build", "-G", "Ninja", "-DCOHORT_BUILD=cpu"),
            f"-DCMAKE_PREFIX_PATH={sys.prefix}",
            f"-DCMAKE_CXX_COMPILER={tools}/x86_64-conda-linux-gnu-g++",
            f"-DPython3_EXECUTABLE={sys.executable}",
        )
    run("ninja", "-C", FOLDER / "build", f"-j{len(os.sched_getaffinity(0))}", "cohort")
