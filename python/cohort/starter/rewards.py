"""A reward gets the completions of one prompt, and returns a score for each.

It also gets any column of the data that it names, here `answer`.
"""

Messages = list[dict[str, str]]


def exact(completions: list[Messages], answer: list[str]) -> list[float]:
    """1 for the answer with nothing around it."""
    return [float(text == wanted) for text, wanted in _pairs(completions, answer)]


def part_marks(completions: list[Messages], answer: list[str]) -> list[float]:
    """The answer's share of the text. Learning starts only once some completions beat others."""
    return [
        len(wanted) / len(text) if text and wanted in text else 0.0
        for text, wanted in _pairs(completions, answer)
    ]


def _pairs(completions: list[Messages], answer: list[str]) -> list[tuple[str, str]]:
    return [
        (completion[0]["content"].strip(" .\n").lower(), wanted.lower())
        for completion, wanted in zip(completions, answer, strict=True)
    ]
