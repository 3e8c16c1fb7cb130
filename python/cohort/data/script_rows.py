"""Rows that the script holds. It draws each when a batch needs it, so none is copied ahead."""

from pathlib import Path
from typing import Any

from cohort import waiting
from cohort.data.rows import Row, refuse_images, with_prompt
from cohort.errors import InputError
from cohort.messages import DataOptions, FetchPrompts, Prepare
from cohort.processes.jobs import RowsJob, ScriptRow
from cohort.processes.pool import Pool


class ScriptRows:
    """As Rows, whose members it has too. The script decides the order, and keeps each group's row
    for its rewards. Its methods wait for the script, so call them outside the event loop."""

    def __init__(self, pool: Pool, request: Prepare, is_eval: bool) -> None:
        options = request.data
        self._pool, self._request, self._is_eval = pool, request, is_eval
        self.digest = self.whole_digest = _digest_of_source(options, is_eval)
        description = self._ask(
            "describe",
            shuffles=options.shuffle,
            seed=request.schedule.seed,
            with_images=bool(request.tower),
        )
        self.columns: dict[str, None] = dict.fromkeys(description["columns"])
        self._first: list[Row] = description["first"]  # which reading does not change
        self._drawn: dict[int, Row] = {}  # by group
        self._trained_groups = 0
        self.known = len(self._first)
        self._size: int | None = description["size"]
        if self._size is None and request.schedule.epochs:
            raise InputError("epochs counts the rows, but data.train has no length. Set steps.")

    def __len__(self) -> int:
        return self._size or self._request.schedule.steps * self._request.schedule.prompts_per_step

    def begin_fetch(self, request: FetchPrompts) -> None:
        self._trained_groups = trained = request.trained_groups
        self._drawn = {group: row for group, row in self._drawn.items() if group >= trained}

    def draw(self, cursor: int, group: int, shuffle: bool) -> int:
        index, self._drawn[group] = self._ask(
            "draw", cursor=cursor, group=group, trained_groups=self._trained_groups
        )
        return int(index)

    def row(self, index: int, group: int | None) -> Row:
        if group is None or self._is_eval:
            values, key = self._first[index], index
        else:
            if group not in self._drawn:  # an earlier text worker drew it
                self._drawn[group] = self._ask("drawn", group=group)
            values, key = self._drawn[group], group
        try:
            refuse_images(values, self._request.refuses_images)
            needs_prompt = not self._request.episodes.takes_rows
            row = ScriptRow(with_prompt(values, self._request.data.prompt_column, needs_prompt))
        except ValueError as error:
            raise InputError(f"{self.place(index)}: {error}.") from error
        row.key = self._is_eval, key
        return row

    def place(self, index: int) -> str:
        return f"row {index} of the script's {'held-out ' * self._is_eval}data"

    def folder_of(self, index: int) -> Path:
        return Path()

    def source_of(self, index: int) -> None:
        return None

    def _ask(self, method: str, **arguments: Any) -> Any:
        result = waiting.wait(self._pool.call(RowsJob(self._is_eval, method, arguments)))
        if result.failure:
            raise InputError(f"The script's data set {result.faults[0][2]}.")
        return result.value


def _digest_of_source(options: DataOptions, is_eval: bool) -> str:
    sources = options.eval if is_eval else options.train
    if len(sources) > 1 or options.map or options.filter or (options.curriculum and not is_eval):
        raise InputError(
            "Rows that a script hands over take no data.map, data.filter, data.curriculum or "
            "second source. Map, filter, choose or join them in the script."
        )
    return "".join(source.path[source.path.rfind("@") :] for source in sources)
