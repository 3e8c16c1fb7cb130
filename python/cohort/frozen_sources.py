"""Keeps a run to the code that it began with, though its processes are replaced while users edit.

The first process to load the rewards leaves a copy of each source file, from which all later ones
import.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sysconfig
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

MAX_NEIGHBOURS = 1000
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
FILE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, by which files are dated

_copies: Path | None = None
_call_began: float | None = None


def freeze_sources(copies: str, folders: list[str]) -> None:
    """From now on, for all code but installed packages. The files in `folders` are copied at once,
    since a reward may import one only when it is called."""
    global _copies
    _copies = Path(copies)
    get_code = SourceFileLoader.get_code

    def get_frozen_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if _is_installed(loader.path):
            return get_code(loader, fullname)
        return loader.source_to_code(read_source(loader.path), loader.path)

    SourceFileLoader.get_code = get_frozen_code  # type: ignore[method-assign, assignment]
    for folder in folders:
        for file in sorted(Path(folder).glob("*.py"))[:MAX_NEIGHBOURS]:
            with contextlib.suppress(OSError):
                read_source(str(file))


def note_call() -> None:
    """A call may write a file and import it, such as a completion's program. That is not frozen."""
    global _call_began
    _call_began = time.clock_gettime(FILE_CLOCK)


def read_source(file: str) -> bytes:
    if _copies is None or not file.endswith(".py") or _is_installed(file):
        return Path(file).read_bytes()
    copy = _copies / hashlib.sha256(os.fsencode(file)).hexdigest()
    if _call_began and (not copy.exists() or os.stat(file).st_ctime >= _call_began):
        return Path(file).read_bytes()
    if not copy.exists():
        own = copy.with_suffix(f".{os.getpid()}")
        own.write_bytes(Path(file).read_bytes())
        own.rename(copy)
    return copy.read_bytes()


def _is_installed(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) or "-packages/" in file
