"""Imports the functions that a config names, and gives them their arguments and seeds."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import random
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from cohort.errors import InputError, describe
from cohort.frozen_sources import read_source


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def is_library(reference: str) -> bool:
    return reference.startswith("/") and not file_of(reference).endswith(".py")


@functools.lru_cache(maxsize=10_000)
def _as_argument(name: str) -> str:
    return "_".join(name.replace("-", " ").casefold().split())


def column_finder(columns: Collection[Any]) -> Callable[[Any], Any]:
    """From a name to itself, or else to the only column that is spelt like it: `Ship City` for
    `ship_city`. Any other name gives None."""
    by_spelling: dict[str, Any] = {}

    def find(name: Any) -> Any:
        if name in columns:
            return name
        for column in () if by_spelling else columns:
            spelling = _as_argument(str(column))
            by_spelling[spelling] = None if spelling in by_spelling else column
        return by_spelling.get(_as_argument(str(name)))

    return find


def find_column(name: str, columns: Collection[Any]) -> Any:
    return column_finder(columns)(name)


def seed_user_code(*key: object) -> None:
    """Makes users' random numbers repeat with the run's seed, whatever was called before."""
    random.seed(str(key))
    numpy_seed = random.getrandbits(32)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(numpy_seed)


def load_function(reference: str) -> Callable[..., Any]:
    """Returns the function that `file.py:name` or `module:name` refers to."""
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"The file {source} is missing.")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{source} does not import ({describe(error, source)}).") from error
    function: Any = module
    for part in name.split("."):  # such as judge.score
        function = getattr(function, part, None)
    if not callable(function):
        raise InputError(f"{source} has no function named {name}.")
    return function  # type: ignore[no-any-return]


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A decorator's own count, unless it passes **kwargs on and names none but its function's."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # an annotation may name what only a type checker imports
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        own = inspect.signature(function, follow_wrapped=False, **options).parameters
    except ValueError:  # compiled code need not tell
        own = {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}  # type: ignore[assignment]
    kinds = {p.name: p.kind for p in own.values() if p.kind is not p.VAR_POSITIONAL}
    if is_decorated(function) and inspect.Parameter.VAR_KEYWORD in kinds.values():
        inner = inspect.signature(function, **options).parameters
        if all(name in inner for name in [*kinds][:-1]):
            return inner
    return own


def is_decorated(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return is_decorated(function.func)
    return hasattr(function, "__wrapped__") or hasattr(type(function).__call__, "__wrapped__")


def digest_of(reference: str) -> str:
    """Of the file that holds a function that has been loaded."""
    source = file_of(reference)
    file = source if source.startswith("/") else getattr(sys.modules[source], "__file__", None)
    content = read_source(file) if file and Path(file).is_file() else b""
    return hashlib.sha256(content).hexdigest()[:16]


def _line_that_trains(module: ast.Module) -> int | None:
    """Finds where importing would make a trainer, by itself or through the file's functions."""
    functions = {item.name: item for item in module.body if isinstance(item, ast.FunctionDef)}

    def trains(node: ast.AST) -> bool:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
            return False
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            return False
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            called = functions.pop(name, None)
            if name.endswith(("Trainer", "run_ppo")) or (called and any(map(trains, called.body))):
                return True
        return any(map(trains, ast.iter_child_nodes(node)))

    return next((item.lineno for item in module.body if trains(item)), None)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    if line := _line_that_trains(ast.parse(read_source(str(path)), str(path))):
        raise InputError(
            f"{path} starts a training run in line {line} when it is imported. Put the training "
            'under `if __name__ == "__main__":`, or move the function to a file of its own.'
        )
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
