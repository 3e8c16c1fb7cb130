"""A reward with verl's signature, and GSM8K's rows in the layout of verl's Parquet files."""

import re
from typing import Any

INSTRUCTION = 'Reason step by step, and end with "#### " and the number.'


def to_verl_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "data_source": "gsm8k",
        "prompt": [{"role": "user", "content": f"{row['question']}\n{INSTRUCTION}"}],
        "reward_model": {"style": "rule", "ground_truth": _final_number(row["answer"])},
    }


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: dict[str, Any] | None = None,
    format_score: float = 0.0,
) -> dict[str, Any]:
    """All that is beside the score is logged."""
    number = _final_number(solution_str)
    is_right = number == ground_truth
    score = 1.0 if is_right else format_score if number else 0.0
    return {"score": score, "accuracy": is_right, "number": number}


def _final_number(text: str) -> str | None:
    numbers = re.findall(r"####\s*(-?[\d,]*\.?\d+)", text)
    return numbers[-1].replace(",", "") if numbers else None
