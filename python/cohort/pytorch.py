"""Finds this Python's PyTorch without importing it, for the build and for the launcher."""

import importlib.util
import json
import runpy
import sys
from pathlib import Path
from typing import NamedTuple


class PyTorch(NamedTuple):
    """Where a PyTorch is installed, and which build it is."""

    folder: Path
    libraries: Path
    version: str
    cuda: str
    flavour: str  # tells builds apart, also conda's, whose versions have no suffix such as +cpu


def find_pytorch() -> PyTorch | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    # conda's package holds links to the libraries, which lie with the environment's others.
    library = folder / "lib/libtorch_cpu.so"
    libraries = (library.parent / library.readlink() if library.is_symlink() else library).parent
    facts = runpy.run_path(str(folder / "version.py"))
    version, cuda = facts["__version__"], facts["cuda"] or ""
    flavour = f"{version} (CUDA {cuda})" if cuda and "+" not in version else version
    return PyTorch(folder, libraries.resolve(), version, cuda, flavour)


if __name__ == "__main__":
    print(json.dumps((find_pytorch() or sys.exit(1))._asdict(), default=str))
