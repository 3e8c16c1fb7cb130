"""Parquet files, and what the `datasets` library loads. Both are mapped from the disk."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from cohort.data.spool import MAX_ROW_BYTES, MAX_ROWS, TOO_LARGE, room_for
from cohort.errors import InputError, describe

ROWS_DIGESTED = 1000  # of a dataset, spread evenly


class ArrowTable:
    def __init__(self, source: str, table: Any, digest: str | None = None) -> None:
        if len(table) > MAX_ROWS:
            raise InputError(f"{source} has over {MAX_ROWS:,} rows, which is the limit.")
        self._source = source
        self._table = table
        sample = range(0, len(table), 1 + len(table) // ROWS_DIGESTED)
        rows = (table[index : index + 1].to_pylist() for index in sample)
        self.digest = digest or hashlib.sha256(ascii([len(table), *rows]).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._table)

    def row(self, index: int) -> Any:
        row = self._table[index : index + 1]
        if row.nbytes > MAX_ROW_BYTES:
            raise ValueError(TOO_LARGE)
        return row.to_pylist()[0]

    def place(self, index: int) -> str:
        return f"{self._source}, row {index + 1}"


def open_parquet(path: str) -> ArrowTable:
    """Unpacks it first, since reading one row would unpack a whole group of rows."""
    import pyarrow as pa
    from pyarrow import parquet

    with tempfile.NamedTemporaryFile() as unpacked, open(path, "rb") as packed:
        try:
            file = parquet.ParquetFile(path, buffer_size=1 << 20)
            with pa.ipc.new_stream(unpacked.name, file.schema_arrow) as writer:
                for batch in file.iter_batches(batch_size=2048):
                    with room_for(path):
                        writer.write_batch(batch)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is cut short or damaged ({describe(error)}).") from error
        table = pa.ipc.open_stream(pa.memory_map(unpacked.name)).read_all()
        return ArrowTable(path, table, hashlib.file_digest(packed, "sha256").hexdigest())


def is_saved_dataset(path: str) -> bool:
    return any(Path(path, name).exists() for name in ("state.json", "dataset_dict.json"))


def open_dataset(path: str, name: str | None, split: str) -> ArrowTable:
    """A folder that `save_to_disk` wrote, or whatever `load_dataset` takes."""
    import datasets

    datasets.disable_progress_bars()
    try:
        if is_saved_dataset(path):
            dataset = datasets.load_from_disk(path)
        else:
            dataset = datasets.load_dataset(path, name, split=split)
    except Exception as error:
        raise InputError(f"The dataset {path} does not load ({describe(error)}).") from error
    if isinstance(dataset, datasets.DatasetDict):
        if split not in dataset:
            raise InputError(
                f"{path} has no split named {split}, but {', '.join(dataset)}; "
                "name one, as in {path: ..., split: ...}."
            )
        dataset = dataset[split]
    return ArrowTable(f"{path} ({split})", dataset.with_format("arrow"))
