"""The one kind of error that is the user's to mend."""

import traceback


class InputError(Exception):
    """Its text is a sentence that names the key, file or row, and the remedy."""


def describe(error: BaseException, file: str | None = None) -> str:
    """Returns an exception in a few words, with the last line of `file` that it passed through."""
    text = " ".join(str(error).split()).rstrip(".")[:500]
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
    ]
    return f"{summary}, at line {frames[-1].lineno} of its code" if frames else summary
