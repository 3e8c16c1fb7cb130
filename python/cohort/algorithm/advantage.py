"""A user's own advantage function, which gets a whole batch's rewards."""

import itertools
import math
import statistics
from typing import Any

from cohort.algorithm.arguments import Arguments
from cohort.errors import InputError, describe
from cohort.messages import AdvantagesComputed, Completion, ComputeAdvantages, Group
from cohort.processes.jobs import Row
from cohort.user_code import file_of, load_function, seed_user_code, signature_of

ARGUMENTS = "rewards", "scores", "lengths", "step", "logprobs", "completion_ids", "mask"

Member = list[Completion]  # its parts


class AdvantageFunction:
    def __init__(self, reference: str, reward_names: list[str], seed: int) -> None:
        self._reference, self._reward_names, self._seed = reference, reward_names, seed
        self._function = load_function(reference)
        self.arguments = Arguments(reference, signature_of(self._function), ARGUMENTS)

    def compute(self, request: ComputeAdvantages, rows: list[Row]) -> AdvantagesComputed:
        """`rows` are those of the request's groups."""
        groups = [_members_of(group) for group in request.groups]
        arguments = self._arguments(request, groups) | self.arguments.of_rows(rows)
        seed_user_code(self._seed, "advantage", request.step)
        try:
            result = self._function(**self.arguments.signature.select(arguments))
            values = [[*map(_numbers_of, group)] for group in result]
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(self._reference))
            raise InputError(f"grpo.advantage failed in step {request.step} ({cause}).") from error

        if [*map(len, values)] != [*map(len, groups)] or not all(
            map(_fits, itertools.chain(*values), itertools.chain(*groups))
        ):
            raise InputError(
                f"grpo.advantage returned {values!r:.120}, but it must return {len(groups)} lists "
                f"of {len(groups[0])} finite numbers. In place of a number it may give a list, "
                "with one for each of that completion's completion_ids."
            )
        pairs = [[*zip(*group, strict=True)] for group in zip(values, groups, strict=True)]
        return AdvantagesComputed(
            request.step,
            [[_mean_of(*pair) for pair in group] for group in pairs],
            [[part for pair in group for part in _by_part(*pair)] for group in pairs],
        )

    def _arguments(self, request: ComputeAdvantages, groups: list[list[Member]]) -> dict[str, Any]:
        def by_token(field: str) -> list[list[list[Any]]]:
            return [[_joined(member, field) for member in group] for group in groups]

        mask = by_token("mask")
        return {
            "rewards": request.rewards,
            "scores": {
                name: [[member[index] for member in group] for group in request.scores]
                for index, name in enumerate(self._reward_names)
            },
            "lengths": [[*map(sum, group)] for group in mask],
            "step": request.step,
            "logprobs": by_token("logprobs"),
            "completion_ids": by_token("ids"),
            "mask": mask,
        }


def _members_of(group: Group) -> list[Member]:
    members: list[Member] = []
    for completion in group.completions:
        if completion.part == 0:
            members.append([])
        members[-1].append(completion)
    return members


def _joined(member: Member, field: str) -> list[Any]:
    return [value for part in member for value in getattr(part, field)]


def _numbers_of(value: Any) -> float | list[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(float, value)] if isinstance(value, (list, tuple)) else float(value)


def _fits(value: float | list[float], member: Member) -> bool:
    if not isinstance(value, list):
        return math.isfinite(value)
    return len(value) == len(_joined(member, "ids")) and all(map(math.isfinite, value))


def _mean_of(value: float | list[float], member: Member) -> float:
    """Over the sampled tokens."""
    if not isinstance(value, list):
        return value
    return statistics.fmean([*itertools.compress(value, _joined(member, "mask"))] or [0])


def _by_part(value: float | list[float], member: Member) -> list[list[float]]:
    values = iter(value if isinstance(value, list) and any(value) else [])
    return [[*itertools.islice(values, len(part.ids))] for part in member]
