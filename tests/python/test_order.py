"""Which rows come when: mixes of sources, and the built-in curriculum."""

import collections
import random
from fractions import Fraction

import pytest

from cohort.curricula import Frontier
from cohort.data.order import Mix
from cohort.data.sources import names_of
from cohort.messages import DataSource
from cohort.processes import states


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_is_its_sources_turns_in_order_and_each_goes_through_whole_epochs(seed):
    chance = random.Random(seed)
    sizes = [chance.randint(1, 9) for _ in range(chance.randint(1, 5))]
    weights = [1, *(chance.choice([0, 0.1, 1, 3, 7.5, 100]) for _ in sizes[1:])]
    turns = sorted(
        (Fraction(2 * count + 1) / Fraction(weight), source)
        for source, weight in enumerate(weights)
        for count in range(200 * bool(weight))
    )
    sources = [source for source, size in enumerate(sizes) for _ in range(size)]
    mix = Mix(sizes, weights, seed)
    drawn = [mix.index_at(cursor) for cursor in range(200)]
    assert [sources[index] for index in drawn] == [source for _, source in turns[:200]]
    for source, size in enumerate(sizes):
        own = [index for index in drawn if sources[index] == source]
        epochs = [own[first : first + size] for first in range(0, len(own), size)]
        assert all(len({*epoch}) == len(epoch) for epoch in epochs)


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["/a/easy.jsonl.gz", "/a/task.py:hard", "/a/parts/*.csv"], ["easy", "hard", "parts"]),
        (["/gsm8k/train.parquet", "/math/train.parquet"], ["gsm8k", "math"]),
        (["/a/rows.csv", "/a/rows.csv"], ["rows_0", "rows_1"]),
    ],
)
def test_each_source_has_a_name_of_its_own(sources, names):
    assert names_of([DataSource(path, None, None) for path in sources]) == names


def test_frontier_prefers_rows_whose_rewards_last_differed_and_tries_the_others_again():
    random.seed(0)
    first = Frontier(range(4), retry=0.25)
    first.update([0, 1, 2], [[1, 1], [0, 0], [0.5, None]])
    first.update([1], [[0, 1]])
    frontier = Frontier(range(4), retry=0.25)
    frontier.load_state_dict(states.from_text(states.to_text(first.state_dict())))
    counts = collections.Counter(frontier.next(1, step)[0] for step in range(10_000))
    assert [counts[row] for row in range(4)] == pytest.approx([1000, 4000, 1000, 4000], rel=0.1)
    assert sorted(frontier.next(8, 1)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_state_keeps_its_integer_keys_and_its_infinities():
    state = {"scores": {3: 0.1, "3": [{10**30: None}]}, "best": float("-inf")}
    assert states.from_text(states.to_text(state)) == state
