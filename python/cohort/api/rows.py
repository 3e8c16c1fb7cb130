"""Serves a script's data set to a run, one row at a time. The run gets a row's plain values, and
the script's rewards get the row itself."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from cohort.digests import digest_of_parts
from cohort.processes.jobs import Row
from cohort.processes.results import data_url_or_text, to_json_value

MAX_HELD_OUT_ROWS = 100_000
ROWS_READ_AHEAD = 100  # to check them, if reading changes nothing


def copy_of_containers(value: Any) -> Any:
    """A reward may change its lists and dicts. Other objects may be clients or files."""
    if type(value) is dict:
        return {key: copy_of_containers(item) for key, item in value.items()}
    return [*map(copy_of_containers, value)] if type(value) is list else value


class ServedRows:
    """`batch` asks for TRL's order, whose epochs are whole batches of so many rows. `source` names
    the rows in the run's metrics."""

    def __init__(
        self,
        dataset: Any,
        is_held_out: bool = False,
        batch: int | None = None,
        source: str | None = None,
    ) -> None:
        self.is_held_out = is_held_out
        self._dataset, self._batch, self._source = dataset, batch, source
        kinds = {kind.__name__ for kind in type(dataset).__mro__}
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        self._size = len(dataset) if is_indexed and "IterableDataset" not in kinds else None
        is_table = hasattr(dataset, "column_names") and self._size is not None
        self.is_stored = isinstance(dataset, (list, tuple)) or (
            is_table and dataset.format["type"] != "custom"  # which is a transform
        )
        self._columns: Row = {}
        self._first: list[Row] = []
        self._drawn: dict[int, tuple[int, int, Row]] = {}  # by group: the cursor, index and row
        self._order: Iterator[tuple[int, Any]] = iter(())  # indices, and a stream's rows
        self._cursor = -1  # of the next item of that order

    def digest(self) -> str:
        """Of a sample, so that its time does not grow with the rows."""
        from cohort.data.sources import canonical_bytes

        size = self._size or 0
        sample = range(0, size, size // 32 + 1) if self.is_stored else []
        return digest_of_parts([size, *(canonical_bytes(self._dataset[index]) for index in sample)])

    def own(self, key: int) -> Row:
        return self._first[key] if self.is_held_out else self._drawn[key][2]

    # The methods that a RowsJob calls

    def describe(self, shuffles: bool, seed: int, with_images: bool = False) -> dict[str, Any]:
        self._of_other = data_url_or_text if with_images else str
        self._seed = seed if shuffles else None
        dataset, size = self._dataset, self._size
        if isinstance(dataset, (list, tuple)):
            self._columns = {name: None for row in dataset for name in _checked(row)}
        rows = dataset if size is None else map(dataset.__getitem__, range(size))
        if self.is_held_out or self.is_stored:
            count = MAX_HELD_OUT_ROWS + 1 if self.is_held_out else ROWS_READ_AHEAD
            self._first = [self._columns | _checked(row) for row in itertools.islice(rows, count)]
            size = len(self._first) if self.is_held_out else size
        if size == 0:
            raise ValueError("The data set has no rows.")
        first = [*map(self._plain, self._first)]
        examples = first or [self.draw(cursor=0, group=0, trained_groups=0)[1]]
        columns = [*dict.fromkeys(name for row in examples for name in row)]
        return {"size": size, "columns": columns, "first": first}

    def draw(self, cursor: int, group: int, trained_groups: int) -> tuple[int, Row]:
        while self._drawn and (oldest := next(iter(self._drawn))) < trained_groups:
            del self._drawn[oldest]
        if self._drawn.get(group, [None])[0] != cursor:
            if cursor != self._cursor:
                self._order = itertools.islice(self._whole_order(), cursor, None)
            (index, row), self._cursor = next(self._order), cursor + 1
            row = row if self._size is None else self._dataset[index]
            self._drawn[group] = cursor, index, self._columns | _checked(row)
        return self._drawn[group][1], self.drawn(group)

    def drawn(self, group: int) -> Row:
        return self._plain(self._drawn[group][2])

    def _plain(self, row: Row) -> Row:
        plain: Row = to_json_value(row, self._of_other)
        return {"data_source": self._source} | plain if self._source else plain

    def _whole_order(self) -> Iterator[tuple[int, Any]]:
        if self._size is None:
            return self._passes_over_the_stream()
        if self._batch:
            return ((index, None) for index in self._order_of_trl(self._size, self._batch))
        from cohort.data.order import Epochs

        epochs = Epochs(self._size, self._seed)
        return ((epochs.index_at(each), None) for each in itertools.count())

    def _order_of_trl(self, size: int, batch: int) -> Iterator[int]:
        import torch

        generator = torch.Generator().manual_seed(self._seed or 0)
        while True:
            is_shuffled = self._seed is not None
            order = (
                torch.randperm(size, generator=generator).numpy() if is_shuffled else range(size)
            )
            yield from map(int, order[: size // batch * batch])

    def _passes_over_the_stream(self) -> Iterator[tuple[int, Any]]:
        stream = self._dataset
        if self._seed is not None and hasattr(stream, "shuffle"):
            stream = stream.shuffle(seed=self._seed)
        for epoch in itertools.count():
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            rows = enumerate(stream)
            if (first := next(rows, None)) is None:
                raise ValueError("The data set has no rows left.")
            yield from itertools.chain([first], rows)


def _checked(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise ValueError('Each row of a data set must be a dict, such as {"prompt": "..."}.')
    return row if type(row) is dict else dict(row)
