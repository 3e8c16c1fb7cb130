"""Builds a wheel for this Python's PyTorch, with cohort's C++ libraries, and prints its path.

The compiler and the libraries come from conda-forge, into an environment of their own.
"""

import argparse
import hashlib
import importlib.metadata
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import bootstrap
from bootstrap import ROOT, SetupError, run

ENVIRONMENT = ROOT / "environment-wheel.yml"
GLIBC = "2.28"  # as the sysroot in that file
# LibTorch's headers include those of the last three.
CUDA_PACKAGES = [
    "cuda-nvcc",
    "cuda-cudart-dev",
    "libcublas-dev",
    "libcusolver-dev",
    "libcusparse-dev",
]
PYTORCHS_LIBRARIES = ["libtorch*", "libc10*", "libgomp*", "libnccl*", "libcudart*"]
# auditwheel leaves these to the system, whose own are too old for C++20. They keep their names, so
# that PyTorch's libraries use them too: a process must have only one of each.
CXX_RUNTIME = ["libstdc++.so.6", "libgcc_s.so.1"]


def make_toolchain(cuda: str) -> Path:
    specs = bootstrap.package_specs([ENVIRONMENT])
    os.environ["CONDA_OVERRIDE_GLIBC"] = GLIBC  # so that no library needs a newer one
    if cuda:
        specs += [f"cuda-version={cuda}", *CUDA_PACKAGES]
        os.environ["CONDA_OVERRIDE_CUDA"] = cuda
    prefix = bootstrap.home() / f"wheel-{hashlib.sha256(repr(specs).encode()).hexdigest()[:12]}"
    with bootstrap.locked(prefix):
        bootstrap.install_once(prefix, specs, size_gb=3)
    return prefix


def build(prefix: Path, cuda: str, label: str, folder: Path) -> None:
    tools = prefix / "bin"
    variables = bootstrap.build_variables(prefix) | {
        "CXX": str(tools / "x86_64-conda-linux-gnu-g++"),
        "CUDACXX": str(tools / "nvcc"),
        "LDFLAGS": "-Wl,--allow-shlib-undefined",  # what PyTorch needs is its own affair
        "COHORT_BUILD": "cuda" if cuda else "cpu",
        "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
        "SKBUILD_BUILD_DIR": str(ROOT / ".build" / f"{prefix.name}-{label}"),
    }
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}", str(ROOT)]
    run("build the wheel", *pip, **variables)


def add_libraries(prefix: Path, wheel: Path, folder: Path) -> None:
    excluded = [f"--exclude={pattern}" for pattern in PYTORCHS_LIBRARIES]
    repair = [str(prefix / "bin/auditwheel"), "repair", *excluded, f"--wheel-dir={folder}"]
    run("add the libraries", *repair, wheel, **bootstrap.build_variables(prefix))


def finish(prefix: Path, wheel: Path, label: str, folder: Path) -> None:
    """Adds the C++ runtime, and says in the name and the metadata what the wheel needs."""
    tool = prefix / "bin/wheel"
    run("unpack the wheel", tool, "unpack", f"--dest={wheel.parent}", wheel)
    [info] = wheel.parent.glob("*/*.dist-info")
    for name in CXX_RUNTIME:
        copy = info.parent / "cohort.libs" / name
        strip = prefix / "bin/x86_64-conda-linux-gnu-strip"
        run(f"copy {name}", strip, "--strip-unneeded", "-o", copy, prefix / "lib" / name)

    def replace(file: str, pattern: str, line: str) -> None:
        text = (info / file).read_text()
        (info / file).write_text(re.sub(pattern, line, text, count=1, flags=re.MULTILINE))

    torch = importlib.metadata.version("torch")
    replace("METADATA", r"^Requires-Dist: torch\b.*", f"Requires-Dist: torch=={torch}")
    replace("METADATA", r"^Version: .*", rf"\g<0>+{label}")
    platform = f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
    replace("WHEEL", r"(^Tag: .*\n)+", f"Tag: py3-none-{platform}\n")
    info.rename(info.with_stem(f"{info.stem}+{label}"))
    run("pack the wheel", tool, "pack", f"--dest-dir={folder}", info.parent)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/wheel", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="where the wheel goes")
    folder = parser.parse_args().folder
    pytorch = runpy.run_path(str(ROOT / "python/cohort/pytorch.py"))["find_pytorch"]()
    if pytorch is None:
        raise SetupError(f"{sys.executable} has no PyTorch. Activate the environment that has.")
    folder.mkdir(parents=True, exist_ok=True)
    variant = f"cu{pytorch.cuda.replace('.', '')}" if pytorch.cuda else "cpu"
    label = f"torch{pytorch.version.split('+')[0]}.{variant}"

    prefix = make_toolchain(pytorch.cuda)
    with tempfile.TemporaryDirectory() as scratch:
        plain, repaired = Path(scratch, "plain"), Path(scratch, "repaired")
        build(prefix, pytorch.cuda, label, plain)
        add_libraries(prefix, next(plain.glob("*.whl")), repaired)
        finish(prefix, next(repaired.glob("*.whl")), label, folder)
    print(max(folder.glob("*.whl"), key=os.path.getmtime))


if __name__ == "__main__":
    bootstrap.run_script(main)
