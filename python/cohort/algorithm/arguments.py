"""Which arguments a loss or an advantage function gets: cohort's own, and the data's columns."""

from collections.abc import Collection
from typing import Any

from cohort.errors import InputError
from cohort.processes.jobs import Row, Signature
from cohort.user_code import column_finder


class Arguments:
    def __init__(self, subject: str, signature: Signature, own: Collection[str]) -> None:
        self.signature = signature
        self._subject, self._own = subject, own
        self._columns: Collection[str] = []

    def take_columns(self, columns: Collection[str]) -> None:
        """Those of the data, of which a row may lack some. Refuses a function that needs more."""
        self._columns = columns
        found = self.columns_among(columns)
        for name in self.signature.required:
            if name not in self._own and name not in found:
                raise InputError(
                    f"{self._subject} needs the argument {name}, but data.train has no such column "
                    f"(it has: {', '.join(map(str, columns))[:300]}). It can also ask for "
                    f"{', '.join(self._own)}."
                )

    def columns_among(self, columns: Collection[str]) -> dict[str, Any]:
        """Those that it asks for, by argument."""
        find, signature = column_finder(columns), self.signature
        found = {name: name for name in columns if signature.takes_all and isinstance(name, str)}
        found |= {name: find(name) for name in signature.named if find(name) is not None}
        return {name: column for name, column in found.items() if name not in self._own}

    def of_rows(self, rows: list[Row]) -> dict[str, list[Any]]:
        """The columns that it asks for, each with an entry for each row."""
        columns = dict.fromkeys(name for row in (self._columns, *rows) for name in row)
        found = self.columns_among(columns)
        return {name: [row.get(column) for row in rows] for name, column in found.items()}
