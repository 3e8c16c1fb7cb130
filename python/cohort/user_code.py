"""Imports the functions that a config names."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from cohort.errors import InputError, describe


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def load_function(reference: str) -> Callable[..., Any]:
    """Returns the function that `file.py:name` or `module:name` refers to."""
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"The file {source} is missing.")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{source} does not import ({describe(error, source)}).") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{source} has no function named {name}.")
    return function


def digest_of(reference: str) -> str:
    """Of the file that holds a function that has been loaded."""
    source = file_of(reference)
    file = source if source.endswith(".py") else getattr(sys.modules[source], "__file__", None)
    content = Path(file).read_bytes() if file and Path(file).is_file() else b""
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # Its neighbours come last on the path, so that a file named like a library hides nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Under its own name it is the very module that its neighbours and subprocesses import.
    if path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin == str(path):
            return importlib.import_module(path.stem)
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    spec = importlib.util.spec_from_file_location(f"user_file_{len(sys.modules)}", path)
    if spec is None or spec.loader is None:
        raise ImportError(path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
