"""Scores a group with rewards that follow one another, and finds the completions that break one.

TRL calls its rewards in order in one process, and a later one may use what an earlier one has
kept. So a chain of calls runs in one process, and a call that is made again has those before it
made again too.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

Answer = dict[str, Any]  # a Report's fields


@dataclass(frozen=True)
class Call:
    reward: int
    members: tuple[int, ...]  # of the group


Outcome = list[tuple[Call, Answer]]

# Yields chains to run side by side, and gets the answers to each one's calls.
Search = Generator[list[list[Call]], list[list[Answer]], Outcome]


def score_chain(calls: list[Call]) -> Search:
    """A call that fails is tried on each completion alone, and then made on those that passed.
    Only that last call gives scores, since a reward may compare completions."""
    failures: Outcome = []
    searched: set[int] = set()
    while calls:
        [answers] = yield [calls]
        failed = next((i for i, answer in enumerate(answers) if answer["failure"]), None)
        if failed is None:
            return failures + list(zip(calls, answers, strict=True))
        call = calls[failed]
        rest: tuple[int, ...] = ()
        if call.reward in searched or len(call.members) == 1:
            failures.append((call, answers[failed]))
        else:
            searched.add(call.reward)
            trials = [_for_one(calls[: failed + 1], member) for member in call.members]
            for trial, (*_, answer) in zip(trials, (yield trials), strict=True):
                if answer["failure"]:
                    failures.append((trial[-1], answer))
                else:
                    rest += trial[-1].members
        calls = [
            *calls[:failed],
            *([replace(call, members=rest)] if rest else []),
            *calls[failed + 1 :],
        ]
    return failures


def _for_one(calls: list[Call], member: int) -> list[Call]:
    return [replace(call, members=(member,)) for call in calls if member in call.members]
