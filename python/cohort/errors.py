"""Errors that reach the user as a message, without a traceback."""

from __future__ import annotations

import re
import sys
import traceback

# By module: the extra of pyproject.toml that has it, and what that requires.
EXTRAS = {
    "math_verify": ("math", "math-verify>=0.9"),
    "mlflow": ("mlflow", "mlflow-skinny>=3"),
    "openenv": ("openenv", "openenv>=0.10"),
    "verifiers": ("verifiers", "verifiers>=0.4,<0.5"),
    "wandb": ("wandb", "wandb>=0.20"),
}


class InputError(Exception):
    """The user's config, data or code is at fault. The message is a sentence that names the key,
    file or row, and the fix."""


class ServiceError(Exception):
    """An outside service has failed, so the same command may work later."""


def describe(error: BaseException, file: str | None = None) -> str:
    """Returns an exception in a few words, with the last line of `file` that it passed through."""
    text = " ".join(str(error).split()).rstrip(".")[:500]
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
    ]
    if frames:
        summary += f", at line {frames[-1].lineno} of its code"
    if isinstance(error, ModuleNotFoundError):
        summary += f"; {how_to_install(error.name or '')}"
    return summary


def how_to_install(module: str) -> str:
    """It names the extra's own requirement, since an index may have another package `cohort`."""
    pip = f"run {sys.executable} -m pip install"
    if found := EXTRAS.get(module.partition(".")[0]):
        return f"to add cohort's extra [{found[0]}], {pip} '{found[1]}'"
    return f"to add a package, {pip} PACKAGE"


def without_controls(text: str) -> str:
    """Escapes the control characters that a terminal would obey, but for tabs and newlines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
