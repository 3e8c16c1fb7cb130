"""The workload that cohort and TRL both run: its sizes, its prompts and its reward."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 4
NUM_GENERATIONS = 8
MAX_COMPLETION_LENGTH = 128
LEARNING_RATE = 1e-6


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs inside every group, so that no trainer can skip any work."""
    return [float(sum(ids) % 1009) for ids in completion_ids]


def write_rows(file: Path, count: int, questions_file: Path | None) -> None:
    if questions_file is None:
        questions = [word_problem(seed) for seed in range(count)]
    else:
        with questions_file.open(encoding="utf-8") as lines:
            questions = [json.loads(line)["question"] for line in itertools.islice(lines, count)]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def word_problem(seed: int) -> str:
    """About as long as a question of GSM8K."""
    chance = random.Random(seed)
    goods = chance.choice(["apples", "bricks", "tickets", "stamps"])
    start, bought, days, sold = (chance.randint(3, 60) for _ in range(4))
    return (
        f"A shop starts the month with {10 * start} {goods}. Every morning it buys {bought + sold} "
        f"more, and every afternoon it sells {sold} of them to its customers. "
        f"How many {goods} does the shop have after {days} days?"
    )
