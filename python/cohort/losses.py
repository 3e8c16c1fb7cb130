"""The losses of cohort's that are written in Python, as a user's own are."""

import math
from typing import Any

import torch


def vespo(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    mask: torch.Tensor,
    correction_weights: torch.Tensor,
    grpo: Any,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """VESPO weighs each completion's gradient by w^k · exp(λ (1 - w)), where w is its probability
    ratio. That is 1 on policy, and fades on both sides. The correction is a factor of w."""
    lowest = math.log(1e-8)
    log_correction = (correction_weights.log().clamp(lowest, 20) * mask).sum(1)
    if grpo.correction.startswith("sequence"):  # each token has the whole completion's weight
        log_correction /= mask.sum(1)
    log_ratio = (logprobs.detach() - old_logprobs).clamp(-20, 20).sum(1)
    log_w = (log_ratio + log_correction).clamp(lowest, 20)[:, None]

    def weight(k: float, decay: float) -> torch.Tensor:
        return (k * log_w + max(decay, 1e-4) * (1 - log_w.exp())).exp()

    phi = torch.where(
        advantages >= 0,
        weight(grpo.vespo_k_pos, grpo.vespo_lambda_pos),
        weight(grpo.vespo_k_neg, grpo.vespo_lambda_neg),
    )
    return -phi * advantages * logprobs, {"vespo/phi_seq_mean": phi[:, 0]}
