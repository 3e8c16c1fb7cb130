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
            "prompt": f"Do we have more {a} or more {b}? Look up both, then answer in one word.",
            "answer": max(a, b, key=stock),
            "other": min(a, b, key=stock),
        }
        for a, b in pairs
    ]


def train_rows() -> list[dict[str, str]]:
    return _rows(ITEMS[:-HELD_OUT_ITEMS])


def held_out_rows() -> list[dict[str, str]]:
    return _rows(ITEMS[-HELD_OUT_ITEMS:])


def _share_looked_up(messages: list[dict[str, Any]], items: set[str]) -> float:
    results = {message["content"] for message in messages if message["role"] == "tool"}
    return sum(str(stock(item)) in results for item in items) / len(items)


def correct(completions: list[Any], answer: list[str], other: list[str]) -> list[float]:
    """1 if the model looked up both items, and its last message names the right one alone."""
    scores = []
    for messages, right, wrong in zip(completions, answer, other, strict=True):
        words = re.findall(r"[a-z]+", messages[-1]["content"].lower())
        is_right = right in words and wrong not in words
        scores.append(float(is_right and _share_looked_up(messages, {right, wrong}) == 1))
    return scores


def looked_up(completions: list[Any], answer: list[str], other: list[str]) -> list[float]:
    """Partial credit: the share of the two items that the model looked up."""
    return [
        _share_looked_up(messages, {right, wrong})
        for messages, right, wrong in zip(completions, answer, other, strict=True)
    ]
