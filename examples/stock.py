"""A tool task: which of two items does the warehouse have more of? Only the tool knows."""

import itertools
import random
import re
import zlib
from typing import Any

ITEMS = """apples bolts candles drums eggs forks gloves hats jars kites lamps mugs nails onions pens
quilts ropes spoons tiles vases whistles zippers bricks combs dice flags hooks keys maps plates
rugs socks towels wires baskets chairs ladders mirrors pillows shovels""".split()
HELD_OUT_ITEMS = 10  # the last ones, which training never sees


def stock(item: str) -> int:
    """Looks up how many of an item the warehouse has.

    Args:
        item: The item's name, such as pens.
    """
    if item.lower() not in ITEMS:
        raise ValueError(f"There is no item named {item}.")
    return 10 + zlib.crc32(item.lower().encode()) % 90


def _rows(items: list[str]) -> list[dict[str, str]]:
    pairs = [(a, b) for a, b in itertools.permutations(items, 2) if stock(a) != stock(b)]
    random.Random(0).shuffle(pairs)
    return [
        {
            "prompt": f'Do we have more {a} or more {b}? Look up both. Then say "We have more X."',
            "answer": max(a, b, key=stock),
            "other": min(a, b, key=stock),
        }
        for a, b in pairs
    ]


def train_rows() -> list[dict[str, str]]:
    return _rows(ITEMS[:-HELD_OUT_ITEMS])


def held_out_rows() -> list[dict[str, str]]:
    return _rows(ITEMS[-HELD_OUT_ITEMS:])


def correct(completions: list[Any], answer: list[str], other: list[str]) -> list[float]:
    """1 if the model looked up both items, and then said "more" of the right one alone."""
    scores = []
    for messages, right, wrong in zip(completions, answer, other, strict=True):
        results = {message["content"] for message in messages if message["role"] == "tool"}
        claims = set(re.findall(r"more (\w+)", messages[-1]["content"].lower()))
        scores.append(
            float({str(stock(right)), str(stock(wrong))} <= results and claims == {right})
        )
    return scores
