"""Makes the environment, builds the given CMake targets, and prints the environment's path.

The build is in .build/KIND, where KIND is cpu or cuda. --kind prints that instead.

Runs on any Python from 3.8 on, with the standard library only. A stage writes its stamp last, so
a stage that was interrupted runs again on the next call.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT_FILES = {
    "cpu": [ROOT / "environment.yml"],
    "cuda": [ROOT / "environment.yml", ROOT / "environment-cuda.yml"],
}
REQUIREMENTS = ROOT / "requirements.txt"
TEST_REQUIREMENTS = ROOT / "requirements-test.txt"
APART_REQUIREMENTS = ROOT / "requirements-apart.txt"
STAGE_TIMEOUT_S = 2 * 3600

RATTLER_INSTALL = """
import asyncio, os, sys, rattler
async def main(prefix, *lines):
    specs = [rattler.MatchSpec(line, strict=False) for line in lines]
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
"""


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(f"cohort: {text}", file=sys.stderr, flush=True)


def run(purpose: str, *command: str | Path, **variables: str) -> None:
    try:
        subprocess.run(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            timeout=STAGE_TIMEOUT_S,
            check=True,
        )
    except (subprocess.SubprocessError, OSError) as error:
        cause = "see above" if isinstance(error, subprocess.CalledProcessError) else error
        raise SetupError(f"Could not {purpose} ({cause}). Run the command again.") from error


def digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def has_driver() -> bool:
    """Containers and login nodes may hold a stub or an empty file under the driver's name."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return False
    if not failed and 0 < version.value < 12000:
        say("the NVIDIA driver is older than CUDA 12, so this is the CPU build")
    return not failed and version.value >= 12000


def choose_kind() -> str:
    kind = os.environ.get("COHORT_BUILD") or ("cuda" if has_driver() else "cpu")
    if kind not in ENVIRONMENT_FILES:
        say(f"COHORT_BUILD is {kind!r:.40}, but it must be cpu or cuda.")
        sys.exit(2)
    return kind


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes calls that set up the same folder take turns."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        for waited_s in range(STAGE_TIMEOUT_S):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if waited_s == 1:
                say(f"waiting for another call that is setting up {folder}")
            time.sleep(1)
        else:
            raise SetupError(f"Another process has held {lock.name} for hours. End it first.")
        yield


def package_specs(files: list[Path]) -> list[str]:
    specs = {}
    for file in files:
        listing = file.read_text().split("\ndependencies:")[1]
        for spec, name in re.findall(r"^ *- (([\w-]+)[^#\n]*)", listing, re.MULTILINE):
            specs[name] = spec.strip()
    return list(specs.values())


def install_with_rattler(prefix: Path, specs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        python = sys.executable
        if not importlib.util.find_spec("pip"):
            if not importlib.util.find_spec("ensurepip"):
                raise SetupError("Set-up needs Python's pip or venv, or micromamba. Install one.")
            run("make a virtual environment", python, "-m", "venv", f"{scratch}/venv")
            python = f"{scratch}/venv/bin/python"
        pip = [python, "-m", "pip", "install", "--quiet", "--target", f"{scratch}/packages"]
        run(
            "fetch py-rattler",
            *pip,
            "py-rattler>=0.15,<1",
            PIP_USER="0",
            PIP_ROOT_USER_ACTION="ignore",
        )
        command = [python, "-c", RATTLER_INSTALL, str(prefix), *specs]
        run("install the environment", *command, PYTHONPATH=f"{scratch}/packages")


def install_environment(prefix: Path, specs: list[str]) -> None:
    tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if tool is None:
        install_with_rattler(prefix, specs)
        return
    options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", str(prefix)]
    try:
        run("install the environment", tool, "create", "--quiet", *options, *specs)
    except SetupError:  # --quiet hides the cause too
        shutil.rmtree(prefix, ignore_errors=True)
        run("install the environment", tool, "create", *options, *specs)


def escape_prefix_for_gcc(prefix: Path) -> None:
    """conda writes its prefix bare into g++'s specs, where a space would split it."""
    escaped = re.sub(r"([^\w/.-])", r"\\\1", str(prefix))
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_text()
        specs.unlink()  # it may be a hard link into the package cache
        specs.write_text(text.replace(str(prefix), escaped))


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("COHORT_HOME") or cache / "cohort").resolve()


def install_once(prefix: Path, specs: list[str], size_gb: int) -> None:
    stamp = prefix / ".complete"
    if not stamp.exists():
        say(f"installing the compiler and libraries in {prefix} (about {size_gb} GB, once)")
        shutil.rmtree(prefix, ignore_errors=True)
        install_environment(prefix, specs)
        escape_prefix_for_gcc(prefix)
        stamp.touch()


def make_environment(kind: str, with_test_packages: bool) -> Path:
    prefix = home() / f"env-{digest(*ENVIRONMENT_FILES[kind])}"
    if kind == "cuda":  # so that it installs without a driver too
        os.environ["CONDA_OVERRIDE_CUDA"] = "12.9"
    with locked(prefix):
        install_once(prefix, package_specs(ENVIRONMENT_FILES[kind]), 13 if kind == "cuda" else 5)
        pip_options: dict[Path, list[str]] = {REQUIREMENTS: []}
        if with_test_packages:
            apart = ["--no-deps", "--upgrade", f"--target={prefix / 'apart'}"]
            pip_options |= {TEST_REQUIREMENTS: [], APART_REQUIREMENTS: apart}
        for file, options in pip_options.items():
            stamp = prefix / f".complete-{digest(file)}"
            if not stamp.exists():
                say(f"installing the packages of {file.name}")
                pip = [str(prefix / "bin/python"), "-I", "-m", "pip", "install", "--quiet"]
                options += ["--no-warn-script-location", "--root-user-action=ignore"]
                run(f"install {file.name}", *pip, *options, "-r", file)
                stamp.touch()
    return prefix


def build_variables(prefix: Path) -> dict[str, str]:
    """A user's own flags and search paths would mix other libraries into the build."""
    variables = dict.fromkeys(
        ["CXXFLAGS", "LDFLAGS", "CPATH", "CMAKE_PREFIX_PATH", "PYTHONPATH"], ""
    )
    variables["PYTHONNOUSERSITE"] = "1"
    variables["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    return variables


def build(prefix: Path, kind: str, targets: list[str]) -> None:
    folder = ROOT / ".build" / kind
    tools = prefix / "bin"
    variables = build_variables(prefix)
    with locked(folder):
        stamp = folder / ".configured"
        places = f"{ROOT}\n{prefix}\n{kind}\n"
        if not stamp.exists() or stamp.read_text() != places:
            shutil.rmtree(folder, ignore_errors=True)
            compiler = tools / "x86_64-conda-linux-gnu-g++"
            settings = [
                f"-DCMAKE_PREFIX_PATH={prefix}",
                f"-DCMAKE_CXX_COMPILER={compiler}",
                f"-DPython3_EXECUTABLE={tools}/python",
                "-DCMAKE_LINKER_TYPE=MOLD",
                "-DCOHORT_TESTS=ON",
                f"-DCOHORT_BUILD={kind}",
                "--log-level=WARNING",
            ]
            if kind == "cuda":
                settings += [
                    f"-DCMAKE_CUDA_COMPILER={tools}/nvcc",
                    f"-DCMAKE_CUDA_HOST_COMPILER={compiler}",
                ]
            folders = ["-S", str(ROOT), "-B", str(folder), "-G", "Ninja"]
            run("configure the build", tools / "cmake", *folders, *settings, **variables)
            stamp.write_text(places)
        ninja = [str(tools / "ninja"), "-C", str(folder), f"-j{len(os.sched_getaffinity(0))}"]
        plan = subprocess.run([*ninja, "-n", *targets], capture_output=True, timeout=600)
        if b"no work to do" not in plan.stdout:
            say("building")
            run("build", *ninja, *targets, **variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--test-packages", action="store_true")
    parser.add_argument("--kind", action="store_true")
    arguments = parser.parse_args()
    kind = choose_kind()
    prefix = make_environment(kind, arguments.test_packages)
    if arguments.targets:
        build(prefix, kind, arguments.targets)
    print(kind if arguments.kind else prefix)


def run_script(script: Callable[[], None]) -> None:
    try:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise SetupError("This script sets up x86-64 Linux only. See docs/installing.md.")
        script()
    except (SetupError, OSError) as failure:
        sys.exit(f"cohort: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run_script(main)
