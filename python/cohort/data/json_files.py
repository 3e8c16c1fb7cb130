"""JSONL files, and JSON files that hold one list of rows."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from cohort.data.spool import MAX_ROW_BYTES, TOO_LARGE, Spool
from cohort.data.text_files import read_text
from cohort.errors import InputError

MAX_DIGITS = 100_000  # of an integer, whose parsing is quadratic
TOO_LONG = f"a number has over {MAX_DIGITS:,} digits, which is the limit; write it as text"

_CHUNK = 1 << 20
_SPACE = re.compile(r"\s*")


def open_json(path: str) -> Spool:
    sys.set_int_max_str_digits(MAX_DIGITS)
    is_list = re.match(r"\s*\[\s*[{\]]", next(read_text(path, _CHUNK), ""))
    records = _items(path) if is_list else enumerate(map(str.strip, read_text(path)), 1)
    encoded = ((line, text.encode(errors="surrogateescape")) for line, text in records if text)
    return Spool(f"{path}:", encoded, _decode)


def _decode(record: bytes) -> Any:
    try:
        return json.loads(record.decode())
    except UnicodeError as error:
        raise ValueError("this is not UTF-8 text; save it as UTF-8") from error
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", type(error).__name__)
        raise ValueError(
            f"this line is cut short or is not JSON ({cause}); the file must have one whole "
            "object on each line, or be one list of objects"
        ) from error
    except ValueError as error:
        raise ValueError(TOO_LONG) from error


def _items(path: str) -> Iterator[tuple[int, str]]:
    """Yields the first line number and the text of each item of a JSON list, holding only a chunk
    of the file in memory."""
    chunks = read_text(path, _CHUNK)
    text, position, line = "", 0, 1
    decoder = json.JSONDecoder(parse_int=str)  # which only finds where an item ends

    def read_more() -> bool:
        nonlocal text, position
        more = next(chunks, "")
        text, position = text[position:] + more, 0
        return bool(more)

    def move_to(end: int) -> None:
        nonlocal position, line
        line += text.count("\n", position, end)
        position = end

    def peek() -> str:
        while True:
            move_to(space.end() if (space := _SPACE.match(text, position)) else position)
            if position < len(text) or not read_more():
                return text[position : position + 1]

    character = peek()
    while character in ("[", ","):
        position += 1
        if (character := peek()) == "]":
            break
        while True:
            try:
                end = decoder.raw_decode(text, position)[1]
                break
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deep")
                if len(text) - position > MAX_ROW_BYTES or not read_more():
                    raise InputError(
                        f"{path}:{line}: this row is cut short or is not JSON ({cause}); "
                        f"{TOO_LARGE}."
                    ) from error
        yield line, text[position:end]
        move_to(end)
        character = peek()
    position += 1
    if character != "]" or peek():
        raise InputError(
            f"{path}:{line}: the list is cut short, lacks a comma or has text after it."
        )
