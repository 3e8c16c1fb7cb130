"""The curricula that come with cohort. docs/data.md says how to write one."""

import random
from collections.abc import Sequence
from typing import Any


class Frontier:
    """Prefers the rows whose group's rewards last differed, as only those give a gradient.

    A row whose rewards were all the same is too easy or too hard for now. It is drawn `retry` times
    as often as the others, since the model changes. An untried row counts as differing.
    """

    def __init__(self, rows: Sequence[Any], retry: float = 0.1) -> None:
        if not rows:
            raise ValueError("it chooses among the rows of data.train, so set that")
        if not 0.001 <= retry <= 1:
            raise ValueError("retry must be from 0.001 to 1")
        self._size, self._retry = len(rows), retry
        self._flat: set[int] = set()  # the rows whose rewards were all the same

    def next(self, count: int, step: int) -> list[int]:
        """A row comes twice only if there are too few."""
        chosen: list[int] = []
        taken: set[int] = set()
        while len(chosen) < count:
            index = random.randrange(self._size)
            if index not in taken and (index not in self._flat or random.random() < self._retry):
                chosen.append(index)
                taken.add(index)
                if len(taken) == self._size:
                    taken.clear()
        return chosen

    def update(self, rows: list[int], rewards: list[list[float | None]]) -> None:
        for index, of_group in zip(rows, rewards, strict=True):
            if len({*of_group} - {None}) > 1:
                self._flat.discard(index)
            else:
                self._flat.add(index)

    def state_dict(self) -> dict[str, list[int]]:
        return {"flat": sorted(self._flat)}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self._flat = {*state["flat"]}
