"""Reads the rows of data.train, and checks that each has a prompt."""

import codecs
import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cohort.errors import InputError, describe
from cohort.user_code import file_of, load_function

MAX_ROWS = 20_000_000
MAX_GENERATED_ROWS = 1_000_000
MAX_LINE_CHARACTERS = 16 << 20

Row = dict[str, Any]


@dataclass(slots=True)
class _Entry:
    source: str
    number: int  # of its line, or among the rows that a function yielded, from 1
    content: str | Row  # a line stays text, which is several times smaller

    @property
    def place(self) -> str:
        is_line = isinstance(self.content, str)
        return f"{self.source}:{self.number}" if is_line else f"{self.source}, row {self.number}"

    def row(self) -> Any:
        if not isinstance(self.content, str):
            return copy.deepcopy(self.content)  # a reward may change what it is given
        try:
            return json.loads(self.content)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", type(error).__name__)
            raise InputError(
                f"{self.place}: this line is cut short or is not JSON ({cause}); "
                "the file must be JSONL, with one whole object on each line."
            ) from error


class Rows:
    def __init__(self, sources: list[str], prompt_column: str) -> None:
        self._entries: list[_Entry] = []
        self.columns: dict[str, None] = {}  # of all rows, in order
        digest = hashlib.sha256()
        for source in sources:
            count_before = len(self)
            for entry in _generate(source) if ".py:" in source else _read_lines(source):
                if len(self) == MAX_ROWS:
                    raise InputError(f"data.train has over {MAX_ROWS:,} rows, which is the limit.")
                row = entry.row() if isinstance(entry.content, str) else entry.content
                _check(row, prompt_column, entry)
                self.columns.update(dict.fromkeys(row))
                self._entries.append(entry)
                digest.update(_canonical(row))
            if len(self) == count_before:
                raise InputError(f"{source} has no rows.")
        self.digest = digest.hexdigest()[:16]  # of the values, however their files were saved

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Row:
        """A column that only other rows have is None here, as in `datasets`."""
        row: Row = self._entries[index].row()
        return self.columns | row

    def place(self, index: int) -> str:
        return self._entries[index].place


def _canonical(row: Row) -> bytes:
    def plain(value: Any) -> Any:
        # Of other objects only the type counts, since a repr may hold an address.
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return json.dumps(row, skipkeys=True, default=plain).encode()


def _check(row: Any, column: str, entry: _Entry) -> None:
    if not isinstance(row, dict):
        raise InputError(f'{entry.place}: a row must be an object, such as {{"{column}": "..."}}.')
    if column not in row:
        columns = ", ".join(map(str, row))[:200] or "none"
        raise InputError(
            f"{entry.place}: the row has no {column} column (it has: {columns}); "
            "add one, or set data.prompt_column."
        )
    prompt = row[column]
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict)
        and "role" in message
        and message.keys() & {"content", "tool_calls"}
        for message in prompt
    )
    if not prompt or not (is_chat or isinstance(prompt, str)):
        raise InputError(
            f"{entry.place}: {column} is {prompt!r:.80}, but it must be some text or a list of "
            "messages, each with a role and a content."
        )


def _read_lines(path: str) -> Iterator[_Entry]:
    if path.endswith(".py"):
        raise InputError(f"data.train is {path}; name its function too, as in file.py:rows.")
    try:
        with open(path, "rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8"
        with open(path, encoding=encoding, errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                _check_line(line, f"{path}:{number}")
                if text := line.lstrip("\ufeff").strip():  # joined files have a BOM each
                    yield _Entry(path, number, text)
    except OSError as error:
        raise InputError(f"The data file {path} cannot be read ({error.strerror}).") from error
    except UnicodeError as error:
        raise InputError(f"{path} is cut short or is not text; save it as UTF-8.") from error


def _check_line(line: str, place: str) -> None:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(f"{place}: a line may have at most {MAX_LINE_CHARACTERS:,} characters.")
    try:
        line.encode()
    except UnicodeError as error:
        raise InputError(f"{place}: this is not UTF-8 text; save it as UTF-8 JSONL.") from error


def _generate(reference: str) -> Iterator[_Entry]:
    function = load_function(reference)
    try:
        for number, row in enumerate(function(), 1):
            if number > MAX_GENERATED_ROWS:
                raise InputError(
                    f"{reference} yields over {MAX_GENERATED_ROWS:,} rows; make it stop sooner "
                    "(the data repeats as needed), or write them to a file."
                )
            if not isinstance(row, Mapping):
                raise InputError(f"{reference} must yield dicts, but it yielded {row!r:.80}.")
            yield _Entry(reference, number, dict(row))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{reference} failed ({describe(error, file_of(reference))}).") from error
