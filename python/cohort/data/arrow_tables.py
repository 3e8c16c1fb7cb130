"""Parquet files, and what the `datasets` library loads. Both are mapped from the disk."""

import hashlib
import mmap
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

from cohort.data.spool import MAX_ROW_BYTES, MAX_ROWS, TOO_LARGE, room_for
from cohort.errors import InputError, describe
from cohort.hub import error_of_fetch

ROWS_DIGESTED = 1000  # of a dataset, spread evenly
BATCH_BYTES = 4 << 20  # unpacked or hashed at a time

# Picks, from a file's columns, those that the run reads.
SelectColumns = Callable[[list[str]], Collection[str]]


class ArrowTable:
    def __init__(self, source: str, table: Any, digest: str | None = None) -> None:
        if len(table) > MAX_ROWS:
            raise InputError(f"{source} has over {MAX_ROWS:,} rows, which is the limit.")
        self._source = source
        self._table = table
        self.digest, self.rest_digest = (digest, "") if digest else _digests_of(table)

    def __len__(self) -> int:
        return len(self._table)

    def row(self, index: int) -> Any:
        row = self._table[index : index + 1]
        if row.nbytes > MAX_ROW_BYTES:
            raise ValueError(TOO_LARGE)
        return row.to_pylist()[0]

    def place(self, index: int) -> str:
        return f"{self._source}, row {index + 1}"


class _MappedTable(ArrowTable):
    """An unpacked Parquet file. It releases each row's pages, which would add up to the whole
    file. Those of `columns` that were not unpacked are None in every row."""

    def __init__(self, source: str, unpacked: IO[bytes], digest: str, columns: list[str]) -> None:
        import pyarrow as pa

        self._columns = columns
        self._pages = mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ)
        batches = []
        stream = pa.ipc.open_stream(pa.py_buffer(self._pages))
        for batch in stream:
            batches.append(batch)
            self._pages.madvise(mmap.MADV_DONTNEED)
        super().__init__(source, pa.Table.from_batches(batches, stream.schema), digest)

    def row(self, index: int) -> Any:
        try:
            return dict.fromkeys(self._columns) | super().row(index)
        finally:
            self._pages.madvise(mmap.MADV_DONTNEED)


def _rows_in_a_batch(row_bytes: int) -> int:
    return 1 + BATCH_BYTES // max(2048, row_bytes)


def _digests_of(table: Any) -> tuple[str, str]:
    """Of a sample of the rows, and of all. The latter depends on the size of its batches, so that
    follows from the sample's text, which is the same however the rows are stored."""
    digest = hashlib.sha256(f"[{len(table)}".encode())
    sample, size = range(0, len(table), 1 + len(table) // ROWS_DIGESTED), 0
    for index in sample:
        text = f", {table[index : index + 1].to_pylist()!a}".encode()
        digest.update(text)
        size += len(text)
    digest.update(b"]")
    return digest.hexdigest(), _digest_of_all(table, _rows_in_a_batch(size // max(1, len(sample))))


def _digest_of_all(table: Any, batch_rows: int) -> str:
    """Hashes the values in Arrow's own layout, which is many times quicker than reading rows."""
    import pyarrow as pa
    import xxhash

    def widened(kind: Any) -> Any:
        """Libraries differ, and change, in the width of offsets that they choose."""
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            return pa.large_list(widened(kind.value_type))
        if pa.types.is_struct(kind):
            return pa.struct((field.name, widened(field.type)) for field in kind)
        return pa.large_string() if pa.types.is_string(kind) else kind

    schema = pa.schema((field.name, widened(field.type)) for field in table[:1].schema)
    digest = xxhash.xxh3_64()
    for first in range(0, len(table), batch_rows):
        rows = table[first : first + batch_rows].cast(schema).combine_chunks()
        # A copy, since a slice's padding holds its neighbours.
        for batch in rows.take(pa.array(range(len(rows)))).to_batches():
            digest.update(pa.ipc.read_message(batch.serialize()).body)
    return str(digest.hexdigest())


def open_parquet(path: str, select: SelectColumns) -> ArrowTable:
    """Unpacks the file first, since reading one row would unpack a whole row group.

    Unused columns are skipped: a page of large values is unpacked whole, and may hold gigabytes.
    """
    import pyarrow as pa
    from pyarrow import parquet

    with tempfile.NamedTemporaryFile() as unpacked, open(path, "rb") as packed:
        try:
            # Pre-buffering would hold the whole file in memory.
            file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            columns = file.schema_arrow.names
            used = select(columns)
            schema = pa.schema(field for field in file.schema_arrow if field.name in used)
            with pa.ipc.new_stream(unpacked.name, schema) as writer:
                for batch in file.iter_batches(_rows_in_a_batch(row_bytes), columns=schema.names):
                    with room_for(path):
                        writer.write_batch(batch.select(schema.names))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is cut short or damaged ({describe(error)}).") from error
        digest = hashlib.file_digest(packed, "sha256").hexdigest()
        return _MappedTable(path, unpacked, digest, columns)


def is_saved_dataset(path: str) -> bool:
    return any(Path(path, name).exists() for name in ("state.json", "dataset_dict.json"))


def open_dataset(path: str, name: str | None, split: str, revision: str | None) -> ArrowTable:
    """A folder that `save_to_disk` wrote, or whatever `load_dataset` takes."""
    import datasets

    datasets.disable_progress_bars()
    try:
        if is_saved_dataset(path):
            dataset = datasets.load_from_disk(path)
        else:
            dataset = datasets.load_dataset(path, name, split=split, revision=revision)
    except Exception as error:
        if not path.startswith("/"):
            raise error_of_fetch(f"The dataset {path} does not load", error) from error
        raise InputError(f"The dataset {path} does not load ({describe(error)}).") from error
    if isinstance(dataset, datasets.DatasetDict):
        if split not in dataset:
            raise InputError(
                f"{path} has no split named {split}, but {', '.join(dataset)}; "
                "name one, as in {path: ..., split: ...}."
            )
        dataset = dataset[split]
    return ArrowTable(f"{path} ({split})", dataset.with_format("arrow"))
