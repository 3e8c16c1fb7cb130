"""GSM8K's rows as chat prompts, and a reward that math-verify decides."""

from typing import Any

from math_verify import parse, verify

INSTRUCTION = "Reason step by step, and put the final answer in \\boxed{}."


def to_prompt(row: dict[str, Any]) -> dict[str, Any]:
    """The dataset's answer is a worked solution that ends in `#### number`."""
    return {
        "prompt": [{"role": "user", "content": f"{row['question']}\n{INSTRUCTION}"}],
        "solution": row["answer"].rpartition("####")[2].strip().replace(",", ""),
    }


def correct(completions: list[list[dict[str, str]]], solution: list[str]) -> list[float]:
    answers = [parse(completion[0]["content"]) for completion in completions]
    return [
        float(verify(parse(gold), answer)) for gold, answer in zip(solution, answers, strict=True)
    ]
