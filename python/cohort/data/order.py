"""Which row is at a cursor: a function of the cursor and the seed alone."""

import functools
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np


def _permutation(seed: int, epoch: int, size: int, *more: int) -> Any:
    # RandomState's stream is frozen, so a seed means the same order under every NumPy.
    key = [*divmod(seed, 1 << 32), epoch % (1 << 32), *more]
    return np.random.RandomState(key).permutation(size)


class Epochs:
    """Goes through `size` rows again and again, each time in another order if there is a seed.
    `source` gives each of several sources its own orders."""

    def __init__(self, size: int, seed: int | None, *source: int) -> None:
        self._size, self._seed, self._source = size, seed, source
        self._permutation = functools.lru_cache(maxsize=2)(_permutation)

    def index_at(self, cursor: int) -> int:
        epoch, index = divmod(cursor, self._size)
        if self._seed is None:
            return index
        return int(self._permutation(self._seed, epoch, self._size, *self._source)[index])


class Mix:
    """Takes turns among sources, each of which goes through its own epochs. A source of weight w
    has its turns at the times (k + 1/2) / w, so every batch is close to the weights' shares."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int | None) -> None:
        total = sum(map(Fraction, weights))
        self._shares = {i: Fraction(weight) / total for i, weight in enumerate(weights) if weight}
        self._epochs = [Epochs(size, seed, source) for source, size in enumerate(sizes)]
        self._starts = [sum(sizes[:source]) for source in range(len(sizes))]

    def index_at(self, cursor: int) -> int:
        """In the sources' rows, end to end."""
        half, shares = Fraction(1, 2), self._shares

        def turn(source: int, count: int) -> tuple[Fraction, int, int]:
            return (count + half) / shares[source], source, count

        time = max(0, cursor - len(shares))  # by which no more than `cursor` turns have been
        turns = sorted(turn(i, math.floor(time * share + half)) for i, share in shares.items())
        for _ in range(cursor - sum(count for _, _, count in turns)):
            _, source, count = turns[0]
            heapq.heapreplace(turns, turn(source, count + 1))
        _, source, count = turns[0]
        return self._starts[source] + self._epochs[source].index_at(count)
