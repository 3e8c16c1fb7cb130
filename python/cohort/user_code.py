"""Imports the user's functions, and inspects and seeds them.

A config names a function by a reference: `file.py:name`, `module:name`, or `/library.so:symbol`.
The Python API names an object of its script `<script>:name@digest`.
"""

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
from cohort.processes.frozen_sources import read_source
from cohort.processes.jobs import Signature, is_of_script


def file_of(reference: str) -> str:
    """Returns the file or module part of a reference."""
    return reference.rpartition(":")[0]


def is_library(reference: str) -> bool:
    """Whether a reference names a symbol in a shared library."""
    return reference.startswith("/") and not file_of(reference).endswith(".py")


@functools.lru_cache(maxsize=10_000)
def _as_argument(name: str) -> str:
    return "_".join(name.replace("-", " ").casefold().split())


def column_finder(columns: Collection[Any]) -> Callable[[Any], Any]:
    """Returns a function that looks a name up in `columns`.

    An exact match wins. Otherwise case is ignored, and spaces and hyphens count as underscores, so
    `ship_city` finds `Ship City`. With no match, or several, it returns None.
    """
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
    """Seeds `random` and NumPy from `key`, so that users' random numbers do not depend on earlier
    calls."""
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
    """Returns the parameters with which to call `function`.

    For a decorated function these are the wrapper's, unless the wrapper takes **kwargs and names no
    parameter that the wrapped function lacks. Then they are the wrapped function's.
    """
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # an annotation may name what only a type checker imports
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        own = inspect.signature(function, follow_wrapped=False, **options).parameters
    except ValueError:  # compiled code may have no signature
        own = {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}  # type: ignore[assignment]
    kinds = {p.name: p.kind for p in own.values() if p.kind is not p.VAR_POSITIONAL}
    if is_decorated(function) and inspect.Parameter.VAR_KEYWORD in kinds.values():
        inner = inspect.signature(function, **options).parameters
        if all(name in inner for name in [*kinds][:-1]):
            return inner
    return own


def named_parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns a function's named parameters, and whether it takes **kwargs."""
    every = parameters_of(function).values()
    named = {p.name: p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in every)


def required(named: dict[str, inspect.Parameter], given: list[str]) -> list[str]:
    """Returns the parameters that have no default and are not in `given`."""
    return [name for name, p in named.items() if p.default is p.empty and name not in given]


def signature_of(function: Callable[..., Any], given: Collection[str] = ()) -> Signature:
    """The arguments in `given` do not count as required."""
    named, takes_all = named_parameters(function)
    return Signature([*named], required(named, [*given]), takes_all)


def name_of(function: Any) -> str:
    """As TRL names a reward."""
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def owner_of(function: Any) -> Any:
    """The object that a method or a partial belongs to, or else the function itself."""
    function = getattr(function, "func", function)
    return getattr(function, "__self__", function)


def is_decorated(function: Callable[..., Any]) -> bool:
    if isinstance(function, functools.partial):
        return is_decorated(function.func)
    return hasattr(function, "__wrapped__") or hasattr(type(function).__call__, "__wrapped__")


def digest_of(reference: str) -> str:
    """Hashes the file that defines a function. The function must have been loaded already."""
    if is_of_script(reference):
        return reference[reference.rfind("@") :]
    source = file_of(reference)
    file = source if source.startswith("/") else getattr(sys.modules[source], "__file__", None)
    content = read_source(file) if file and Path(file).is_file() else b""
    return hashlib.sha256(content).hexdigest()[:16]


def _line_that_trains(module: ast.Module) -> int | None:
    """Returns the top-level line that would create a trainer on import, directly or through the
    file's own functions, or None."""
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
    """Imports a .py file by its path, once. Refuses a script that would start training."""
    if line := _line_that_trains(ast.parse(read_source(str(path)), str(path))):
        raise InputError(
            f"{path} starts a training run in line {line} when it is imported. Put the training "
            'under `if __name__ == "__main__":`, or move the function to a file of its own.'
        )
    # The file's folder goes last on sys.path, so that a file named like a library does not shadow
    # it.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # If possible, import it under its own name, so that it is the same module that files beside it
    # and subprocesses import.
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
