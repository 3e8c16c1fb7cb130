"""Digests of files and code, by which a resume notices a change. None depends on a path."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from cohort.frozen_sources import is_installed, read_source


def digest_of_parts(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]


def digest_of_files(files: Iterable[Path], algorithm: Any = "sha256") -> str:
    """Of those that exist."""
    digests = []
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, algorithm).hexdigest())
    return digest_of_parts(digests)


def digest_of_imports(earlier: Collection[str]) -> str:
    """Of the user's own files that have been imported since sys.modules had the names `earlier`."""
    files = {
        str(vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if name not in earlier and name.split(".")[0] != "cohort" and isinstance(module, ModuleType)
    }
    own = [f for f in files if f.endswith(".py") and not is_installed(f) and Path(f).is_file()]
    return digest_of_parts(sorted(map(read_source, own)))
