"""The quickstart's task: turn an order such as "Send Ana 12 mugs." into one line of JSON."""

import json
import random
from collections.abc import Iterator
from typing import Any

NAMES = """Ana Ben Carla Dev Elena Farid Grace Hugo Ines Jon Kira Leo Mia Noah Olga Paul Rosa Sam
Tara Umar Vera Will Yara Zoe""".split()
ITEMS = """mugs pens books lamps chairs plates boxes towels candles forks hats maps shirts bottles
cables pillows baskets clocks""".split()
EXAMPLE = '"Send Bob 3 cups." is {"name": "Bob", "item": "cups", "count": 3} in JSON.'

Messages = list[dict[str, str]]
Order = dict[str, Any]


def rows() -> Iterator[dict[str, Any]]:
    """Each row has a prompt, and one more column that the rewards ask for by name."""
    for _ in range(2000):
        name, item, count = random.choice(NAMES), random.choice(ITEMS), random.randint(2, 99)
        yield {
            "prompt": f'{EXAMPLE} Now write "Send {name} {count} {item}." in JSON.',
            "order": {"name": name, "item": item, "count": count},
        }


def exact(completions: list[Messages], order: list[Order]) -> list[float]:
    """1 for one line of JSON that is the order, with nothing around it."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [
        float("\n" not in text and _parse(text) == wanted)
        for text, wanted in zip(texts, order, strict=True)
    ]


def part_marks(completions: list[Messages], order: list[Order]) -> list[float]:
    """From 0 to 1. It tells wrong answers apart, so that learning starts before any is right."""
    return [
        _marks(completion[0]["content"].strip(), wanted)
        for completion, wanted in zip(completions, order, strict=True)
    ]


def _marks(text: str, order: Order) -> float:
    checks = [text.startswith("{"), text.endswith("}"), _parse(text) is not None]
    checks.append("\n" not in text)
    for key, value in order.items():
        checks += [f'"{key}"' in text, f'"{key}": {json.dumps(value)}' in text]
    return sum(checks) / len(checks)


def _parse(text: str) -> Order | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
