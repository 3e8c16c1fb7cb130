"""Builds cohort against this Python's PyTorch, and writes a folder that can run the check."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from kit import ROOT, output_of
from runner import describe_python

MAX_BYTES = 60 << 20
PROGRAMS = ["cohort", "cohort_gpu_tests", "cohort_stand_in", "cohort_gpu_tests_stand_in"]
# A machine with PyTorch and transformers may lack these.
PACKAGES = ["msgpack", "orjson", "plotly", "pyzmq.libs", "zmq"]
CHECK = """families invariance kernel_list machine peers runner stages task timing training
workloads""".split()
RUN = """#!/bin/sh
exec python3 -B "$(dirname "$(readlink -f "$0")")/gpu_check/runner.py" "$@"
"""


def build(kit: Path, folder: Path) -> None:
    prefix, packages = kit / "prefix", kit / "packages"
    cmake = packages / "cmake/data/bin/cmake"
    configure: list[str | Path] = [cmake, "-S", ROOT, "-B", folder, "-G", "Ninja"]
    configure += [
        "-DCOHORT_BUILD=cuda",
        "-DCOHORT_TESTS=ON",
        f"-DCMAKE_MAKE_PROGRAM={packages}/bin/ninja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        # CMake strips quotes around a whole value. The second flag lets LD_LIBRARY_PATH come first.
        f'-DCMAKE_EXE_LINKER_FLAGS=-L"{prefix}/lib" -Wl,--enable-new-dtags',
        f"-DCMAKE_BUILD_RPATH={prefix}/lib",  # which CMake takes for a system folder, given that -L
        f"-DPython3_EXECUTABLE={sys.executable}",
    ]
    subprocess.run(configure, check=True, timeout=600)
    jobs = str(len(os.sched_getaffinity(0)))
    command: list[str | Path] = [cmake, "--build", folder, "-j", jobs, "--target"]
    command += [*PROGRAMS, "cohort_trace"]
    subprocess.run(command, check=True, timeout=3600)


def is_replaceable(folder: Path) -> bool:
    """Whether writing a bundle there would lose nothing."""
    if not folder.is_dir():
        return not folder.exists()
    return (folder / "built_for").exists() or not any(folder.iterdir())


def write(kit: Path, build_folder: Path, bundle: Path) -> int:
    """Returns the bundle's bytes. It replaces an earlier bundle's parts, and leaves other files."""
    bundle.mkdir(parents=True, exist_ok=True)
    (bundle / "built_for").write_text(describe_python())
    parts = [bundle / name for name in ("bin", "lib", "packages", "gpu_check")]
    for part in parts:
        shutil.rmtree(part, ignore_errors=True)
        part.mkdir()
    for name in PROGRAMS:
        output_of("strip", "-o", bundle / "bin" / name, build_folder / name)
        for found in re.findall(r"=> (.+) \(0x", output_of("ldd", build_folder / name)):
            if kit.resolve() in Path(found).resolve().parents:
                shutil.copy(found, bundle / "lib")
    shutil.copy(build_folder / "libcohort_trace.so", bundle / "lib")
    # Stripping a library that conda has patched can break it, but these two are large and whole.
    output_of("strip", *bundle.glob("lib/libstdc++*"), *bundle.glob("lib/libgcc_s*"))
    for source in [ROOT / "python/cohort", *(kit / "packages" / name for name in PACKAGES)]:
        unused = shutil.ignore_patterns("__pycache__", "tests")
        shutil.copytree(source, bundle / "packages" / source.name, ignore=unused)
    for name in CHECK:
        shutil.copy(Path(__file__).with_name(f"{name}.py"), bundle / "gpu_check")
    (bundle / "run").write_text(RUN)
    (bundle / "run").chmod(0o755)
    return sum(file.stat().st_size for part in parts for file in part.rglob("*"))
