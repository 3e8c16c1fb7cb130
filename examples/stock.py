"""A tool task: how many does the warehouse have of what an order asks for? That takes two calls,
and the second needs the first one's result."""

import random
import re
from typing import Any

ITEMS = """apples bolts candles drums eggs forks gloves hats jars kites lamps mugs nails onions pens
quilts ropes spoons tiles vases whistles zippers bricks combs dice flags hooks keys maps plates
rugs socks towels wires baskets chairs ladders mirrors pillows shovels""".split()
TRAINING_ORDERS, HELD_OUT_ORDERS = range(100, 900), range(900, 1000)


def order(number: int) -> str:
    """Looks up which item an order is for.

    Args:
        number: The order's number.
    """
    # Training never sees the held-out orders' items.
    items = ITEMS[30:] if int(number) in HELD_OUT_ORDERS else ITEMS[:30]
    return random.Random(int(number)).choice(items)


def stock(item: str) -> int:
    """Looks up how many of an item the warehouse has.

    Args:
        item: The item's name.
    """
    if item not in ITEMS:
        raise ValueError(f"There is no item named {item}.")
    return random.Random(item).randint(10, 99)


def _rows(numbers: range) -> list[dict[str, Any]]:
    return [
        {"prompt": f"Look up order {n}. How many do we have?", "item": order(n)} for n in numbers
    ]


def train_rows() -> list[dict[str, Any]]:
    return _rows(TRAINING_ORDERS)


def held_out_rows() -> list[dict[str, Any]]:
    return _rows(HELD_OUT_ORDERS)


def correct(completions: list[Any], item: list[str]) -> list[float]:
    """1 if the model's last message gives the right count, and no other."""
    count = str(stock(item[0]))  # a call is for one row
    return [
        float(last["role"] == "assistant" and re.findall(r"\b\d\d\b", last["content"]) == [count])
        for *_, last in completions
    ]


def looked_up(completions: list[Any], item: list[str]) -> list[float]:
    """Partial credit: a half for finding the item, and a half for finding its count."""
    wanted = {item[0], str(stock(item[0]))}
    return [
        len(wanted & {message["content"] for message in messages if message["role"] == "tool"}) / 2
        for messages in completions
    ]
