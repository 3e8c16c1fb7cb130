"""The rows of data.train or data.eval, as data.map leaves them, each with its prompt checked."""

import bisect
import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from cohort.data.arrow_tables import SelectColumns
from cohort.data.chats import is_chat
from cohort.data.order import Epochs, Mix
from cohort.data.sources import canonical_bytes, filter_rows, names_of, open_source
from cohort.data.spool import RowCache, Spool, Table
from cohort.digests import digest_of_parts
from cohort.errors import InputError, describe
from cohort.messages import DataOptions, FetchPrompts
from cohort.user_code import (
    column_finder,
    file_of,
    find_column,
    load_function,
    parameters_of,
    seed_user_code,
)

MAX_DEPTH = 64
IMAGE_COLUMNS = "images", "image"  # in TRL's order
ROWS_CHECKED_AT_THE_START = 10_000
ROWS_MAPPED_AT_THE_START = 1000

Row = dict[str, Any]


class Rows:
    """Random access to the rows of all sources, concatenated. data.map is applied when a row is
    first read."""

    def __init__(
        self,
        options: DataOptions,
        is_eval: bool,
        seed: int,
        tokenizer: Callable[[], Any],
        reward_columns: SelectColumns = list,
        refuses_images: bool = False,
        needs_prompt: bool = True,
        table: Table | None = None,
    ) -> None:
        """Opens the sources and checks the first rows. A bad row further on raises InputError when
        it is read. Without any source, the rows are those of `table`, or else one empty row."""
        self._needs_prompt = needs_prompt
        self._options = options
        self._seed = seed
        self._tokenizer = tokenizer
        self._tables: list[Table] = []
        self._refuses_images = refuses_images

        def used_columns(columns: list[str]) -> Collection[str]:
            prompt = find_column(options.prompt_column, columns)
            if options.map or options.filter or prompt is None:
                return columns
            names = "data_source", *IMAGE_COLUMNS * refuses_images
            others = (find_column(name, columns) for name in names)
            return {prompt, *others, *reward_columns(columns)}

        sources = options.eval if is_eval else options.train
        self._source_names = names_of(sources)
        self._paths = [Path(source.path) for source in sources] or [Path()]
        sizes = []
        for source in sources:
            tables = open_source(
                source, "test" if is_eval else "train", options.prompt_column, used_columns
            )
            if not any(map(len, tables)):
                raise InputError(f"{source.path} has no rows.")
            if options.filter:
                seed_user_code(seed, "filter")
                tables = [filter_rows(table, options.filter) for table in tables]
                if not any(map(len, tables)):
                    raise InputError(f"data.filter keeps no row of {source.path}.")
            self._tables += filter(len, tables)
            sizes.append(sum(map(len, tables)))
        self._tables = self._tables or [table or Spool("row ", [(1, b"{}")], json.loads)]
        self._starts = [0, *itertools.accumulate(map(len, self._tables))]
        self._source_ends = [*itertools.accumulate(sizes)]
        is_mixed = any(source.weight is not None for source in sources)
        weights = [1 if source.weight is None else source.weight for source in sources]
        if is_mixed and not any(weights):
            raise InputError("Every source has a weight of 0, so no row could be drawn.")
        self._orders = {  # by whether they shuffle
            key is not None: Mix(sizes, weights, key) if is_mixed else Epochs(len(self), key)
            for key in (seed, None)
        }
        self.known = len(self)  # the first rows, which can be read without drawing them
        self._map = load_function(options.map) if options.map else None
        # Cached because data.map may not be deterministic, and a reward must see the row that its
        # prompt came from.
        self._mapped_rows = RowCache()

        self.columns: dict[str, None] = {}  # of the rows that were checked, in order
        digest = hashlib.sha256("".join(table.digest for table in self._tables).encode())
        count = ROWS_MAPPED_AT_THE_START if self._map else ROWS_CHECKED_AT_THE_START
        # Each file's last row too, which shows whether it was cut short.
        edges = [edge for start in self._starts[1:] for edge in (start - 1, start % len(self))]
        checked = sorted({*range(min(len(self), count)), *edges})
        self._unmapped_columns: dict[str, None] = {}
        for table, offset in map(self._locate, checked if self._map else []):
            with contextlib.suppress(ValueError, TypeError):  # such a row is refused below
                self._unmapped_columns.update(dict.fromkeys(table.row(offset)))
        for index in checked:
            row = self[index]
            self.columns.update(dict.fromkeys(row))
            if self._map:
                digest.update(canonical_bytes(row))
        self.digest = digest.hexdigest()[:16]
        self.whole_digest = digest_of_parts([self.digest, *(t.rest_digest for t in self._tables)])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        """Returns a row. A column that only other rows have is None, as in `datasets`."""
        table, offset = self._locate(index)
        try:
            row = self._mapped_rows.get(index) or self._read(table, offset, index)
            row = with_prompt(row, self._options.prompt_column, self._needs_prompt)
            return _fill_missing_columns(row, self.columns)
        except ValueError as error:
            raise InputError(f"{table.place(offset)}: {error}.") from error

    def begin_fetch(self, request: FetchPrompts) -> None:
        """Comes before the draws for one request."""

    def draw(self, cursor: int, group: int, shuffle: bool) -> int:
        """The index of the row at a cursor, for that group's prompt."""
        return self._orders[shuffle].index_at(cursor)

    def row(self, index: int, group: int | None) -> Row:
        return self[index]

    def source_of(self, index: int) -> str | None:
        """The name of a row's source, if there are several."""
        names = self._source_names
        return names[bisect.bisect(self._source_ends, index)] if len(names) > 1 else None

    def folder_of(self, index: int) -> Path:
        """Where the files lie that a row names."""
        path = self._paths[bisect.bisect(self._source_ends, index)]
        return path if path.is_dir() else path.parent

    def place(self, index: int) -> str:
        """Says where a row comes from, for messages: for example, `train.csv:12`."""
        table, offset = self._locate(index)
        return table.place(offset)

    def _read(self, table: Table, offset: int, index: int) -> Row:
        row: Row = table.row(offset)
        if not isinstance(row, dict):
            example = f'{{"{self._options.prompt_column}": "..."}}'
            raise ValueError(f"a row must be an object, such as {example}")
        check_depth(row, "a row")
        if self._map:
            row = _fill_missing_columns(row, self._unmapped_columns)
            row |= self._apply_map(self._map, row, index)
        refuse_images(row, self._refuses_images)
        if self._map:
            self._mapped_rows.put(index, row)
        return row

    def _locate(self, index: int) -> tuple[Table, int]:
        number = bisect.bisect(self._starts, index) - 1
        return self._tables[number], index - self._starts[number]

    def _apply_map(self, function: Callable[..., Any], row: Row, index: int) -> Mapping[str, Any]:
        takes_tokenizer = "tokenizer" in parameters_of(function)
        arguments = {"tokenizer": self._tokenizer()} if takes_tokenizer else {}
        seed_user_code(self._seed, "map", index)  # independent of the rows mapped before
        try:
            result = function(row, **arguments)
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(self._options.map or ""))
            raise ValueError(f"data.map failed on this row ({cause})") from error
        if not isinstance(result, Mapping):
            raise ValueError(f"data.map must return a dict, but it returned {result!r:.80}")
        return result


def _fill_missing_columns(row: Row, columns: dict[str, None]) -> Row:
    """Adds the `columns` that a row lacks. Each takes the value of a column spelt like it, as one
    file's `Answer` is another's `answer`, or else None."""
    find = column_finder(row)
    return {name: row.get(find(name)) for name in columns} | row


def check_depth(value: dict[str, Any], name: str) -> None:
    """Raises ValueError for a value so deep that copying or printing it could exhaust the stack."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        values = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in values for item in items if isinstance(item, (dict, list))]
        if not level:
            return
    raise ValueError(f"{name} may be nested at most {MAX_DEPTH} deep")


def refuse_images(row: Row, is_on: bool) -> None:
    if is_on and any(row.get(find_column(name, row) or name) for name in IMAGE_COLUMNS):
        raise ValueError(
            "the row has an image, but cohort gives this model only text. "
            "If the text is enough, remove that column"
        )


def with_prompt(row: Row, column: str, is_needed: bool) -> Row:
    """Checks a row's prompt, and returns the row with the prompt under the exact name `column`."""
    found = find_column(column, row)
    if not is_needed and not row.get(found):
        return row
    if found is None:
        columns = ", ".join(map(str, row))[:200] or "none"
        raise ValueError(
            f"the row has no {column} column (it has: {columns}); "
            "add one, or set data.prompt_column"
        )
    prompt = row[found]
    if not prompt or not (is_chat(prompt) or isinstance(prompt, str)):
        raise ValueError(
            f"{column} is {prompt!r:.80}, but it must be some text or a list of messages, "
            "each with a role and a content"
        )
    return {column if name == found else name: value for name, value in row.items()}
