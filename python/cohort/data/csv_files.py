"""CSV and TSV files, as spreadsheets and people save them. Every cell stays text."""

import collections
import contextlib
import csv
import itertools
import marshal
from collections.abc import Iterator
from dataclasses import dataclass

from cohort.data.spool import MAX_ROW_BYTES, Spool
from cohort.data.text_files import read_text
from cohort.errors import InputError

RECORDS_SEARCHED = 50  # for the header
DELIMITERS = ",;\t|"
TOTALS = ("total", "totals", "grand total")

Record = tuple[int, list[str]]  # its first line, and its cells


@dataclass
class _Header:
    """A guess at a file's delimiter and header row."""

    delimiter: str
    line: int
    cells: list[str]
    has_prompt: bool
    matching_records: int  # records with as many cells as the header; 0 if it has only one


def open_csv(path: str, prompt_column: str) -> Spool:
    """Reads a CSV file, detecting its delimiter and header.

    It prefers the delimiter that reveals the prompt column, then the one that splits the most
    records into as many cells as the header, and then the one with the widest header.
    """
    csv.field_size_limit(MAX_ROW_BYTES)
    expected = "\t" if ".tsv" in path.lower() else ","
    guesses = [_find_header(path, mark, prompt_column) for mark in expected + DELIMITERS]
    header = max(
        guesses, key=lambda guess: (guess.has_prompt, guess.matching_records, _width(guess.cells))
    )
    names = [cell.strip() for cell in header.cells[: _width(header.cells)]]
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{path}:{header.line}: two columns are named {name}; rename one.")

    def decode(record: bytes) -> dict[str, str]:
        cells = marshal.loads(record)
        try:
            "".join(cells).encode()
        except UnicodeError as error:
            raise ValueError("this is not UTF-8 text; save it as CSV UTF-8") from error
        return {name: cell for name, cell in zip(names, cells, strict=True) if name}

    spool = Spool(f"{path}:", _rows(path, header, len(names)), decode)
    spool.digest += repr(names)
    return spool


def _width(cells: list[str]) -> int:
    """Counts cells, without the empty ones that a spreadsheet leaves at the end of a row."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _records(path: str, delimiter: str, space_after_delimiter: bool = False) -> Iterator[Record]:
    """Yields the file's records, except blank ones."""
    reader = csv.reader(
        read_text(path), delimiter=delimiter, strict=True, skipinitialspace=space_after_delimiter
    )
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: this row is cut short, is over 16 MiB or has a stray quote ({error}); "
            'put a cell with quotes inside quotes, and double its own, as in "say ""hi""".'
        ) from error


def _find_header(path: str, delimiter: str, prompt_column: str) -> _Header:
    """Finds the header, which may lie below a title: the first record that names the prompt column,
    or else the first that has at least the most common width."""
    records: list[Record] = []
    with contextlib.suppress(InputError):  # raised again later, if this delimiter is chosen
        records += itertools.islice(_records(path, delimiter), RECORDS_SEARCHED)
    widths = collections.Counter(_width(cells) for _, cells in records)
    expected = max(widths, key=lambda width: (widths[width], width), default=0)
    wanted = prompt_column.casefold()
    naming = [record for record in records if wanted in (c.strip().casefold() for c in record[1])]
    wide = (record for record in records if _width(record[1]) >= expected)
    line, header = next(itertools.chain(naming, wide), (0, []))
    matching_records = sum(len(cells) == len(header) > 1 for _, cells in records)
    return _Header(delimiter, line, header, bool(naming), matching_records)


def _rows(path: str, header: _Header, width: int) -> Iterator[tuple[int, bytes]]:
    """Yields the line number and the serialized cells of each row below the header."""
    space_after_delimiter = width > 1 and all(
        cell.startswith(" ") for cell in header.cells[1:width]
    )
    repeated = (
        [cell.lstrip(" ") for cell in header.cells] if space_after_delimiter else header.cells
    )
    cells: list[str] = []
    for line, cells in _records(path, header.delimiter, space_after_delimiter):
        if line <= header.line or cells == repeated:  # joined files have a header each
            continue
        if width > 1 and cells == ["```"]:  # the end of a block that was pasted from a chat
            continue
        if len(cells) != width and (len(cells) < width or _width(cells) > width):
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells, but the header in line "
                f"{header.line} has {width}; put a cell that holds {header.delimiter!r} in quotes."
            )
        # Marshal version 2, as later ones do not always give the same bytes, and these are hashed.
        yield line, marshal.dumps(cells[:width], 2)
    if width > 1 and cells and cells[0].strip().casefold() in TOTALS:
        raise InputError(
            f"{path}:{line}: the last row looks like a spreadsheet's total; remove it."
        )
