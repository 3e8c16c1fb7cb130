"""Keeps rows in a temporary file, so that any can be read at once and memory stays small."""

import contextlib
import hashlib
import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from cohort.errors import InputError, describe

MAX_ROWS = 50_000_000
MAX_ROW_BYTES = 16 << 20
TOO_LARGE = "a row may have at most 16 MiB"


class Table(Protocol):
    """Random access to the rows of one source. `digest` identifies its content, though perhaps by a
    sample. `rest_digest` then covers all of it, and is otherwise empty."""

    digest: str
    rest_digest: str

    def __len__(self) -> int: ...

    def row(self, index: int) -> Any:
        """Returns a row, or raises ValueError with a message that can follow the row's `place`."""

    def place(self, index: int) -> str:
        """Says where a row comes from, for messages: for example, `train.csv:12`."""


class Spool:
    """A Table stored in a temporary file.

    Each record comes with its line or row number in the source, which messages show after `prefix`.
    `decode` turns a record into a row when it is read.
    """

    rest_digest = ""

    def __init__(
        self, prefix: str, records: Iterable[tuple[int, bytes]], decode: Callable[[bytes], Any]
    ) -> None:
        self._prefix = prefix
        self._decode = decode
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._numbers = array("I")
        size = 0
        with room_for(prefix):
            for number, record in records:
                if len(record) > MAX_ROW_BYTES:
                    raise InputError(f"{prefix}{number}: {TOO_LARGE}.")
                if len(self._numbers) == MAX_ROWS:
                    raise InputError(f"{prefix}{number}: the limit is {MAX_ROWS:,} rows.")
                size += self._file.write(record)
                self._ends.append(size)
                self._numbers.append(number)
            self._file.seek(0)
        self.digest = hashlib.file_digest(self._file, "sha256").hexdigest()

    def __len__(self) -> int:
        return len(self._numbers)

    def row(self, index: int) -> Any:
        self._file.seek(self._ends[index])
        return self._decode(self._file.read(self._ends[index + 1] - self._ends[index]))

    def place(self, index: int) -> str:
        return f"{self._prefix}{self._numbers[index]}"


class RowCache:
    """Rows by index, pickled into a temporary file. They may be added in any order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts: dict[int, int] = {}

    def put(self, index: int, row: Any) -> None:
        try:
            record = pickle.dumps(row)
        except Exception as error:
            raise ValueError(f"the row cannot be pickled ({describe(error)})") from error
        with room_for("the rows of data.map"):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(record)
            self._file.flush()
        self._starts[index] = start

    def get(self, index: int) -> Any:
        """Returns None for a row that is not there."""
        if index not in self._starts:
            return None
        self._file.seek(self._starts[index])
        return pickle.load(self._file)


@contextlib.contextmanager
def room_for(source: str) -> Iterator[None]:
    """Turns a failure to write the temporary copy of `source` into advice to set TMPDIR."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Could not copy {source.rstrip(':')} to {tempfile.gettempdir()} ({error}); "
            "set TMPDIR to a folder with room for it."
        ) from error
