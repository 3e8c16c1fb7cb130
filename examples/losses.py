"""cohort's built-in losses, written again in Python, to start a loss of your own from.

Each tensor is [completions, tokens]. A function returns a loss for each token, or one for each
completion, and cohort takes their mean over the update. A function that adds up its tokens' losses
must weigh them first, so those take `correction_weights`. docs/losses.md has the rest.
"""

from typing import Any

import torch
from torch import Tensor


def dapo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, grpo: Any) -> Tensor:
    """PPO's clipped loss. Every token counts the same."""
    return _clipped((logprobs - old_logprobs).exp(), advantages, grpo)


def grpo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction_weights: Tensor,
    grpo: Any,
) -> Tensor:
    """Every completion counts the same."""
    return _mean(dapo(logprobs, old_logprobs, advantages, grpo) * correction_weights, mask)


def luspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction_weights: Tensor,
    grpo: Any,
) -> Tensor:
    """A completion counts for its length."""
    return (dapo(logprobs, old_logprobs, advantages, grpo) * correction_weights * mask).sum(1)


def dr_grpo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction_weights: Tensor,
    grpo: Any,
    length: int,
) -> Tensor:
    """`length` comes from grpo.loss_kwargs, and stands for rollout.max_completion_length."""
    return luspo(logprobs, old_logprobs, advantages, mask, correction_weights, grpo) / length


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, grpo: Any
) -> Tensor:
    """One ratio for a whole completion."""
    ratio = _mean(logprobs - old_logprobs, mask).exp()
    return _clipped(ratio, _mean(advantages, mask), grpo)


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cap: float = 5
) -> tuple[Tensor, dict[str, Tensor]]:
    """It caps a token's weight, but never drops its gradient. It also returns a metric."""
    ratio = (logprobs - old_logprobs).exp().detach()
    is_capped = (ratio > cap) & (advantages > 0)
    return -ratio.clamp(max=cap) * advantages * logprobs, {"clip_ratio/region_mean": is_capped}


def sapo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    correction_weights: Tensor,
    grpo: Any,
) -> Tensor:
    """A smooth gate in place of the clip."""
    tau = torch.where(advantages > 0, grpo.sapo_temperature_pos, grpo.sapo_temperature_neg)
    gate = 4 / tau * torch.sigmoid(tau * ((logprobs - old_logprobs).exp() - 1))
    return _mean(-gate * advantages * correction_weights, mask)


def _clipped(ratio: Tensor, advantages: Tensor, grpo: Any) -> Tensor:
    high = grpo.epsilon if grpo.epsilon_high is None else grpo.epsilon_high
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - grpo.epsilon, 1 + high) * advantages)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1) / mask.sum(1)
