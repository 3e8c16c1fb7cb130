"""A task for a model that reads images: count the circles in a picture."""

import random
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

CELLS, CELL_SIZE = 4, 64  # a circle has a cell of a grid to itself
COLOURS = "red", "green", "blue", "orange", "purple"


def rows() -> Iterator[dict[str, Any]]:
    for _ in range(500):
        count = random.randint(1, 6)
        yield {"image": _draw(count), "prompt": "How many circles are there?", "count": count}


def counted(completions: list[list[dict[str, str]]], count: list[int]) -> list[float]:
    """Whether the first number in the answer is the right one."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[:1] == [str(n)]) for found, n in zip(numbers, count, strict=True)]


def _draw(circles: int) -> Image.Image:
    image = Image.new("RGB", (CELLS * CELL_SIZE, CELLS * CELL_SIZE), "white")
    pen = ImageDraw.Draw(image)
    for cell in random.sample(range(CELLS**2), circles):
        x, y = (CELL_SIZE * each + random.randint(4, 16) for each in divmod(cell, CELLS))
        pen.ellipse((x, y, x + 44, y + 44), fill=random.choice(COLOURS))
    return image
