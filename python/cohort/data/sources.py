"""Opens one entry of data.train or data.eval."""

import glob
import hashlib
import json
import pickle
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cohort.data.arrow_tables import SelectColumns, is_saved_dataset, open_dataset, open_parquet
from cohort.data.csv_files import open_csv
from cohort.data.json_files import open_json
from cohort.data.spool import Spool, Table
from cohort.errors import InputError, describe
from cohort.messages import DataSource
from cohort.user_code import file_of, load_function

MAX_GENERATED_ROWS = 1_000_000

_SPLIT = re.compile(r"([\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


class _Selection:
    """Some rows of a table. `digest` says which."""

    def __init__(self, table: Table, indices: Sequence[int], digest: str) -> None:
        self._table = table
        self._indices = indices
        self.digest = table.digest + digest
        self.rest_digest = table.rest_digest

    def __len__(self) -> int:
        return len(self._indices)

    def row(self, index: int) -> Any:
        return self._table.row(self._indices[index])

    def place(self, index: int) -> str:
        return self._table.place(self._indices[index])


def open_source(
    source: DataSource, default_split: str, prompt_column: str, select: SelectColumns
) -> list[Table]:
    """Opens a hub data set, a folder, a `file.py:function`, a file or a glob. A glob gives one
    table for each file."""
    path = source.path
    uses_load_dataset = not path.startswith("/") or (
        Path(path).is_dir() and not is_saved_dataset(path)
    )
    if uses_load_dataset:
        if any(Path(path).glob("*.[ct]sv")) and not Path(path, "README.md").exists():
            raise InputError(f"{path} is a folder of CSV files; name them, as in {path}/*.csv.")
        return [open_dataset(path, source.name, source.split or default_split, source.revision)]
    split = _SPLIT.fullmatch(source.split or "")
    if split is None or source.name is not None or source.revision is not None:
        raise InputError(
            f"{path} takes no name or revision, and only a split such as train[:100] or train[:5%]."
        )
    if is_saved_dataset(path):
        tables: list[Table] = [open_dataset(path, None, split[1] or default_split, None)]
    elif ".py:" in path:
        tables = [_generate(path)]
    else:
        files = [path] if Path(path).exists() else sorted(glob.glob(path)) or [path]
        tables = [_open_file(file, prompt_column, select) for file in files]
    return [_slice(table, split[2], split[3]) for table in tables]


def names_of(sources: list[DataSource]) -> list[str]:
    """For the metrics: each one's file without its endings, or its function. Where that is not
    enough, its name, folder or number tells it apart."""

    def candidates(number: int, source: DataSource) -> list[str]:
        path = Path(source.path)
        stem = path.name.partition(".py:")[2] or path.name.partition(".")[0]
        stem = path.parent.name if glob.has_magic(stem) else stem
        return [stem, source.name or path.parent.name, f"{stem}_{number}"]

    every = [candidates(number, source) for number, source in enumerate(sources)]
    kinds = ([*names] for names in zip(*every, strict=True))
    return next((names for names in kinds if len({*names}) == len(names)), [])


def _slice(table: Table, start: str | None, stop: str | None) -> Table:
    """The part of a table that a split such as train[:100] or train[:5%] selects."""

    def bound(text: str | None) -> int | None:
        if text is None or not text.endswith("%"):
            return None if text is None else int(text)
        return round(int(text[:-1]) * len(table) / 100)

    indices = range(len(table))[bound(start) : bound(stop)]
    return _Selection(table, indices, str(indices))


def filter_rows(table: Table, reference: str) -> Table:
    """The rows that the user's function keeps. All are read, as an epoch needs their number."""
    keeps = load_function(reference)
    kept = array("I")
    for index in range(len(table)):
        try:
            row = table.row(index)
        except ValueError as error:
            raise InputError(f"{table.place(index)}: {error}.") from error
        try:
            if keeps(row):
                kept.append(index)
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(reference))
            raise InputError(f"{table.place(index)}: data.filter failed ({cause}).") from error
    return _Selection(table, kept, hashlib.sha256(kept).hexdigest())


def canonical_bytes(row: Any) -> bytes:
    """Serializes a row for hashing, to the same bytes in every process."""

    def plain(value: Any) -> Any:
        # Of other objects only the type counts, since a repr may hold an address.
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return json.dumps(row, skipkeys=True, default=plain).encode()


def _open_file(path: str, prompt_column: str, select: SelectColumns) -> Table:
    if path.endswith(".py"):
        raise InputError(f"{path} is code; name its function too, as in file.py:rows.")
    if not Path(path).is_file():
        hint = "" if Path(path).suffix else " For a dataset on the hub, write {path: owner/name}."
        raise InputError(f"The data file {path} cannot be read (there is no such file).{hint}")
    try:
        with open(path, "rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"The data file {path} cannot be read ({error.strerror}).") from error
    if start in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is a workbook or an archive; save its rows as CSV or JSONL.")
    if start == b"PAR1" or path.endswith(".parquet"):
        return open_parquet(path, select)
    is_csv = path.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    return open_csv(path, prompt_column) if is_csv else open_json(path)


def _generate(reference: str) -> Spool:
    """Calls the user's function, and stores the rows that it yields."""
    function = load_function(reference)
    digest = hashlib.sha256()

    def records() -> Iterator[tuple[int, bytes]]:
        try:
            for number, row in enumerate(function(), 1):
                if number > MAX_GENERATED_ROWS:
                    raise InputError(
                        f"{reference} yields over {MAX_GENERATED_ROWS:,} rows; make it stop sooner "
                        "(the data repeats as needed), or write them to a file."
                    )
                if not isinstance(row, Mapping):
                    raise InputError(f"{reference} must yield dicts, but it yielded {row!r:.80}.")
                digest.update(canonical_bytes(dict(row)))
                yield number, pickle.dumps(dict(row))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(reference))
            raise InputError(f"{reference} failed ({cause}).") from error

    spool = Spool(f"{reference}, row ", records(), pickle.loads)
    spool.digest = digest.hexdigest()  # a pickle's bytes are not stable
    return spool
