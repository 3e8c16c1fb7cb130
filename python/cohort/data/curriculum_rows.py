"""Rows that a user's curriculum chooses or makes."""

import itertools
import json
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cohort.data.rows import Row, Rows, check_depth, refuse_images, with_prompt
from cohort.errors import InputError, describe
from cohort.messages import FetchPrompts, GatherState, Prepare
from cohort.processes import states
from cohort.user_code import file_of, load_function, seed_user_code

MADE = -1  # the index of a row that the curriculum has made itself


class _RowSequence(Sequence[Row]):
    """What a curriculum gets as `rows`. It reads each when it is asked for."""

    def __init__(self, rows: Rows, size: int) -> None:
        self._rows, self._indices = rows, range(size)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        return (
            [self._rows[each] for each in found] if isinstance(found, range) else self._rows[found]
        )


class CurriculumRows:
    """As Rows, whose members it has too. It keeps what it has drawn until that is trained on, so
    the same cursor gets the same row, also after a resume."""

    known = 0

    def __init__(self, rows: Rows, request: Prepare) -> None:
        data = request.data
        assert data.curriculum
        self._rows, self._request, self._reference = rows, request, data.curriculum
        self.digest, self.whole_digest, self.columns = rows.digest, rows.whole_digest, rows.columns
        self._size = len(rows) if data.train or request.episodes.has_tasks else 0
        self._drawn: dict[int, int | Row] = {}  # by cursor
        self._cursors: dict[int, int] = {}  # by group
        self._fetch = FetchPrompts(0, 0, 1, step=1)

        make, kwargs = load_function(data.curriculum), json.loads(data.curriculum_kwargs)
        sequence = _RowSequence(rows, self._size)
        self._curriculum = self._call("__init__", lambda: make(sequence, **kwargs))
        has_methods = [hasattr(self._curriculum, name) for name in states.METHODS]
        if not hasattr(self._curriculum, "next") or any(has_methods) != all(has_methods):
            raise InputError(
                f"{data.curriculum} must have the method next(count, step), and either both "
                "state_dict and load_state_dict or neither."
            )
        self.warnings = [
            f"Warning: {data.curriculum} has update but no state_dict, so a resume would start it "
            "afresh."
        ] * (hasattr(self._curriculum, "update") and not any(has_methods))

    def __len__(self) -> int:
        return len(self._rows)

    def begin_fetch(self, request: FetchPrompts) -> None:
        self._fetch = request
        trained = [group for group in self._cursors if group < request.trained_groups]
        last = max(map(self._cursors.pop, trained), default=-1)
        self._drawn = {cursor: row for cursor, row in self._drawn.items() if cursor > last}

    def draw(self, cursor: int, group: int, shuffle: bool) -> int:
        if cursor not in self._drawn:
            count = self._fetch.first_group + self._fetch.count - group
            self._drawn.update(enumerate(self._next(count, cursor), cursor))
        self._cursors[group] = cursor
        drawn = self._drawn[cursor]
        return drawn if isinstance(drawn, int) else MADE

    def row(self, index: int, group: int | None) -> Row:
        if index != MADE:
            return self._rows[index]
        assert group is not None
        row = self._drawn[self._cursors[group]]
        assert isinstance(row, dict)
        return self._checked(row)

    def place(self, index: int) -> str:
        return f"a row of {self._reference}" if index == MADE else self._rows.place(index)

    def folder_of(self, index: int) -> Path:
        return Path() if index == MADE else self._rows.folder_of(index)

    def source_of(self, index: int) -> str | None:
        return None if index == MADE else self._rows.source_of(index)

    def finish_step(self, request: GatherState) -> str:
        """Tells the curriculum of a step's rewards. Returns the state after that step."""
        scored = sorted(zip(request.groups, request.rewards, strict=True))
        rows = [self._drawn[self._cursors[group]] for group, _ in scored]
        if rows and hasattr(self._curriculum, "update"):
            rewards = [each for _, each in scored]
            self._call("update", lambda: self._curriculum.update(rows, rewards), request.step)

        def text_of_state() -> str:
            ahead = {at: row for at, row in self._drawn.items() if at >= request.cursor}
            own = getattr(self._curriculum, "state_dict", lambda: None)()
            return states.to_text({"own": own, "ahead": ahead})

        return str(self._call("state_dict", text_of_state))

    def restore(self, text: str) -> None:
        state = states.from_text(text)
        self._drawn = state["ahead"]
        self._note_columns(self._drawn.values())
        if states.has_state(self._curriculum) and state["own"] is not None:
            self._call("load_state_dict", lambda: self._curriculum.load_state_dict(state["own"]))

    def _next(self, count: int, cursor: int) -> list[int | Row]:
        def draw() -> list[Any]:
            return [*itertools.islice(self._curriculum.next(count, self._fetch.step), count + 1)]

        def is_index(item: Any) -> bool:
            return isinstance(item, numbers.Integral) and 0 <= int(item) < self._size

        items = self._call("next", draw, cursor)
        items = [each.tolist() if hasattr(each, "tolist") else each for each in items]
        if len(items) != count or not all(isinstance(i, Mapping) or is_index(i) for i in items):
            indices = f", or indices from 0 to {self._size - 1}" if self._size else ""
            raise InputError(
                f"The curriculum {self._reference} returned {items!r:.120} from next, but it must "
                f"return {count} rows as dicts{indices}."
            )
        drawn = [dict(each) if isinstance(each, Mapping) else int(each) for each in items]
        self._note_columns(drawn)
        return drawn

    def _note_columns(self, drawn: Iterable[int | Row]) -> None:
        for row in drawn:
            if isinstance(row, dict):  # a fault of the curriculum's would be in all its rows
                self.columns = self.columns | dict.fromkeys(self._checked(row))

    def _checked(self, row: Row) -> Row:
        request = self._request
        try:
            check_depth(row, "a row")
            refuse_images(row, request.refuses_images)
            return with_prompt(row, request.data.prompt_column, not request.episodes.takes_rows)
        except ValueError as error:
            raise InputError(f"In {self.place(MADE)}, {error}.") from error

    def _call(self, method: str, call: Callable[[], Any], *key: int) -> Any:
        seed_user_code(self._request.schedule.seed, "curriculum", method, *key)
        try:
            return call()
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(self._reference))
            raise InputError(
                f"The curriculum {self._reference} failed in {method} ({cause})."
            ) from error
