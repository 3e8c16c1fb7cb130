"""Calls a loss that is written in Python on padded tensors, and differentiates it."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from cohort.errors import InputError
from cohort.processes.jobs import LossJob, LossSetup
from cohort.processes.results import MAX_NAME_LENGTH, MAX_NAMES, CallResult
from cohort.user_code import name_of, signature_of

DIFFERENTIATED = "logprobs", "entropies"


class _WrongResult(Exception):
    """Its text continues the sentence "The loss ..."."""


class Loss:
    def __init__(self, setup: LossSetup, load: Callable[[str], Callable[..., Any]]) -> None:
        self.reference = setup.function
        self._function = load(setup.function)
        self._setup = setup
        self.name = name_of(self._function)
        self.signature = signature_of(self._function, given=setup.kwargs)
        if unknown := setup.kwargs.keys() - self.signature.select(setup.kwargs):
            raise InputError(
                f"{setup.function} takes no argument {min(unknown)}; remove it from "
                "grpo.loss_kwargs."
            )

    def call(self, job: LossJob, result: CallResult) -> None:
        """Sets the result's value to the fields of a LossComputed."""
        is_sampled = torch.zeros(len(job.positions), max(p[-1] for p in job.positions) + 1).bool()
        for row, positions in zip(is_sampled, job.positions, strict=True):
            row[positions] = True
        mask = is_sampled.double()
        tensors = {
            name: torch.zeros_like(mask).masked_scatter(is_sampled, mask.new_tensor(values))
            for name, values in job.values.items()
        }
        weights = tensors.pop("weights")
        leaves = {n: tensors[n].requires_grad_() for n in DIFFERENTIATED if n in tensors}
        # Copies, so that the function may change them in place.
        arguments = {name: each.clone() for name, each in (tensors | {"mask": mask}).items()}
        arguments |= job.arguments | {"grpo": SimpleNamespace(**self._setup.grpo)}

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.Random(str(job.seed)).getrandbits(63))
            returned = self._function(**self.signature.select(arguments | self._setup.kwargs))
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        loss, metrics = returned if is_pair else (returned, {})
        try:
            # An overflow in the model is not the function's fault, and its update will be skipped.
            must_be_finite = all(each.isfinite().all() for each in tensors.values())
            result.value = _differentiate(loss, weights, leaves, is_sampled, must_be_finite)
            result.value["metrics"] = _sums_of(metrics, is_sampled)
        except _WrongResult as error:
            result.fail(str(error))


def _differentiate(
    loss: Any,
    weights: torch.Tensor,
    leaves: dict[str, torch.Tensor],
    is_sampled: torch.Tensor,
    must_be_finite: bool,
) -> dict[str, Any]:
    shape = [*is_sampled.shape]
    if not isinstance(loss, torch.Tensor) or [*loss.shape] not in (shape, shape[:1]):
        what = f"the shape {[*loss.shape]}" if isinstance(loss, torch.Tensor) else f"{loss!r:.80}"
        raise _WrongResult(
            f"returned {what}, but it must return a tensor of {shape}, with a loss for each token, "
            f"or of {shape[:1]}, with one for each completion. cohort takes the mean"
        )

    is_per_completion = loss.dim() == 1
    # The learner divides a completion's own loss, and its gradient, among that completion's tokens.
    lengths = is_sampled.sum(1, keepdim=True) if is_per_completion else 1
    weighted = loss.reshape(shape[0], -1) * weights
    by_token = weighted[is_sampled]
    total = (weighted / lengths)[is_sampled].sum()
    total += sum(0 * leaf.sum() for leaf in leaves.values())  # so that it uses them all
    gradients = [(g * lengths)[is_sampled] for g in torch.autograd.grad(total, [*leaves.values()])]
    if must_be_finite and not by_token.isfinite().all():
        raise _WrongResult("returned NaN or an infinite value")
    if must_be_finite and not all(each.isfinite().all() for each in gradients):
        raise _WrongResult("has a gradient that is NaN or infinite")
    return {
        "losses": by_token.tolist(),
        "gradients": {name: each.tolist() for name, each in zip(leaves, gradients, strict=True)},
        "is_per_completion": is_per_completion,
    }


def _sums_of(metrics: Any, is_sampled: torch.Tensor) -> list[tuple[str, float, float]]:
    """Each metric's name, sum and count. One number counts once for each token."""
    if not isinstance(metrics, Mapping) or len(metrics) > MAX_NAMES:
        raise _WrongResult(f"returned {metrics!r:.80}, not a dict of up to {MAX_NAMES} metrics")
    sums = []
    for name, value in metrics.items():
        is_number = isinstance(value, (int, float, torch.Tensor)) or hasattr(value, "dtype")
        values = torch.as_tensor(value, dtype=torch.float64).detach() if is_number else None
        if values is None or values.shape not in ((), is_sampled.shape, is_sampled.shape[:1]):
            raise _WrongResult(
                f"returned the metric {name!r:.80}, which is no number, nor a tensor with one for "
                "each token or each completion"
            )
        if values.dim() != 1:
            values = values.expand(is_sampled.shape)[is_sampled]
        sums.append((str(name)[:MAX_NAME_LENGTH], values.sum().item(), float(len(values))))
    return sums
