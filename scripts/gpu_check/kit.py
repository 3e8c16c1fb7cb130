"""The kit: all that building and running the check needs besides PyTorch, g++ and nvcc."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
LIBRARIES = (
    "cli11 cppzmq fmt gmock gtest libhwy msgpack-cxx nlohmann_json spdlog xxhash yaml-cpp zeromq"
).split()
PACKAGES = ["cmake", "msgpack", "ninja", "orjson", "plotly", "pyzmq", "transformers>=5.15,<6"]
PLOTLY_SCRIPT = "plotly/package_data/plotly.min.js"


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=3600)


def install_environment() -> Path:
    command = ("env", "COHORT_BUILD=cpu", sys.executable, ROOT / "scripts/bootstrap.py")
    return Path(output_of(*command).strip())


def copy_libraries(environment: Path, prefix: Path) -> None:
    """Takes the packages' own files, and the shared libraries that those load."""
    files: set[Path] = set()
    for record in (environment / "conda-meta").glob("*.json"):
        if record.name.rsplit("-", 2)[0] in LIBRARIES:
            files.update(map(Path, json.loads(record.read_text())["files"]))
    for file in [file for file in files if file.suffix == ".so"]:
        for needed in re.findall(r"=> (.+) \(0x", output_of("ldd", environment / file)):
            if environment in Path(needed).resolve().parents:
                files.add(Path("lib", Path(needed).name))
    for file in files:
        (prefix / file).parent.mkdir(parents=True, exist_ok=True)
        if not (prefix / file).exists():
            shutil.copy2(environment / file, prefix / file)
    for file in prefix.rglob("*.cmake"):  # ZeroMQ's names the folder where conda put it
        to_prefix = os.path.relpath(prefix, file.parent)
        text = file.read_text()
        file.write_text(text.replace(str(environment), f"${{CMAKE_CURRENT_LIST_DIR}}/{to_prefix}"))
    # They may need a newer libstdc++ than the machine's compiler would link.
    (prefix / "lib/libstdc++.so").symlink_to("libstdc++.so.6")


def install_packages(environment: Path, python_version: str, folder: Path) -> None:
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
    output_of(
        *(environment / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--no-compile"),
        *("--only-binary=:all:", f"--python-version={python_version}", *platforms),
        *("--root-user-action=ignore", "--no-warn-conflicts", f"--target={folder}", *PACKAGES),
    )
    for program in (folder / "cmake/data/bin").iterdir():
        if program.name != "cmake":
            program.unlink()
    # A run's report takes only plotly's JavaScript, which it looks for beside __init__.py.
    script = (folder / PLOTLY_SCRIPT).read_bytes()
    shutil.rmtree(folder / "plotly")
    (folder / PLOTLY_SCRIPT).parent.mkdir(parents=True)
    (folder / PLOTLY_SCRIPT).write_bytes(script)
    (folder / "plotly/__init__.py").touch()


def download(python_version: str, folder: Path) -> None:
    """Takes the C++ libraries from the clone's own environment, which it installs if need be."""
    environment = install_environment()
    shutil.rmtree(folder, ignore_errors=True)
    copy_libraries(environment, folder / "prefix")
    install_packages(environment, python_version, folder / "packages")
    (folder / "python-version").write_text(python_version)
