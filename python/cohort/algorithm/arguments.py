"""Which arguments a loss or an advantage function gets: cohort's own, and the data's columns."""

from collections.abc import Collection
from typing import Any

from cohort.errors import InputError
from cohort.processes.jobs import Row, Signature
from cohort.user_code import column_finder


def check_signature(
    subject: str, signature: Signature, own: Collection[str], columns: Collection[str] | None
) -> None:
    """Refuses a function that needs what nobody will give. None is columns that are not known."""
    find = column_finder(columns or [])
    for name in signature.required:
        if name not in own and columns is not None and find(name) is None:
            raise InputError(
                f"{subject} needs the argument {name}, but data.train has no such column (it has: "
                f"{', '.join(map(str, columns))[:300]}). It can also ask for {', '.join(own)}."
            )


def columns_for(signature: Signature, own: Collection[str], rows: list[Row]) -> dict[str, Any]:
    """The columns that it asks for, each as a list with an entry for each row."""
    names = dict.fromkeys(name for row in rows for name in row)
    find = column_finder(names)
    found = {name: name for name in names if signature.takes_all and isinstance(name, str)}
    found |= {name: find(name) for name in signature.named if find(name) is not None}
    return {
        name: [row.get(column) for row in rows] for name, column in found.items() if name not in own
    }
