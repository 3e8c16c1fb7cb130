"""A task for a base model: find where someone lives, and answer in tags. The demonstrations
have two people, and the rows up to eight."""

import random
from collections.abc import Iterator

NAMES = "Ana Ben Carla Dev Elena Grace Hugo Jon Kira Leo Mia Noah Olga Paul Rosa Sam".split()
CITIES = "Paris Rome Oslo Cairo Lima Tokyo Delhi Berlin Madrid Sydney Boston Vienna".split()

Row = dict[str, str]


def demonstrations() -> Iterator[Row]:
    for _ in range(200):
        row = _row(people=2)
        yield {"prompt": row["prompt"], "completion": row["answer"]}


def rows() -> Iterator[Row]:
    for _ in range(2000):
        yield _row(people=random.randint(2, 8))


def exact(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]


def names_the_city(completions: list[str], answer: list[str]) -> list[float]:
    """For a model that has seen no demonstration of the tags."""
    cities = [wanted.removeprefix("<answer>").removesuffix("</answer>") for wanted in answer]
    return [float(city in text) for text, city in zip(completions, cities, strict=True)]


def _row(people: int) -> Row:
    homes = [*zip(random.sample(NAMES, people), random.sample(CITIES, people), strict=True)]
    facts = " ".join(f"{name} lives in {city}." for name, city in homes)
    name, city = random.choice(homes)
    return {"prompt": f"{facts} Where does {name} live?\n", "answer": f"<answer>{city}</answer>"}
