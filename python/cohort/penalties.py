"""Rewards that come with cohort."""

from __future__ import annotations

from typing import Any


def soft_length(completion_ids: list[list[int]], trainer_state: Any, tokens: int) -> list[float]:
    """DAPO's soft overlong penalty: 0 for a short completion, falling linearly to -1 over the last
    `tokens` tokens of rollout.max_completion_length."""
    free = trainer_state.max_completion_length - tokens
    return [min(0.0, (free - len(ids)) / tokens) for ids in completion_ids]
