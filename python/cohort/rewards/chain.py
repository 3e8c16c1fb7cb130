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
    is_replay: bool = False  # made again only for the state that it leaves; its answer is dropped


Outcome = list[tuple[Call, Answer]]

# Yields chains to run side by side, and gets the answers to each one's calls. A chain ends at the
# first call that fails and is no replay.
Search = Generator[list[list[Call]], list[list[Answer]], Outcome]


def score_chain(calls: list[Call]) -> Search:
    outcome: Outcome = []
    while calls:
        replays = _replays(outcome)
        [answers] = yield [replays + calls]
        *passed, (call, answer) = zip(calls, answers[len(replays) :], strict=False)
        outcome += passed
        if answer["failure"] and len(call.members) > 1:
            outcome += yield from _score_around_culprits(call, _replays(outcome))
        else:
            outcome.append((call, answer))
        calls = calls[len(passed) + 1 :]
    return outcome


def _score_around_culprits(call: Call, replays: list[Call]) -> Search:
    """Tries each completion alone, and then scores those that passed together, since a reward may
    compare them."""
    trials = [_narrowed([*replays, call], (member,)) for member in call.members]
    alone = [
        (trial[-1], answers[-1]) for trial, answers in zip(trials, (yield trials), strict=True)
    ]
    culprits = [(trial, answer) for trial, answer in alone if answer["failure"]]
    rest = tuple(trial.members[0] for trial, answer in alone if not answer["failure"])
    if not rest:
        return alone
    chain = _narrowed([*replays, call], rest)
    [[*_, answer]] = yield [chain]
    # An earlier reward has kept nothing of the completions on which it failed.
    intact = tuple(m for m in rest if all(m in replay.members for replay in replays))
    if answer["failure"] and 0 < len(intact) < len(rest):
        others = replace(call, members=tuple(m for m in rest if m not in intact))
        narrower = _narrowed(chain, intact)
        [[*_, again]] = yield [narrower]
        if not again["failure"]:
            return [*culprits, (others, answer), (narrower[-1], again)]
    if answer["failure"] and culprits:  # its failures are random, as a busy judge's are
        return alone
    return [*culprits, (chain[-1], answer)]


def _replays(outcome: Outcome) -> list[Call]:
    """One call for each reward so far, on the completions that it has scored."""
    members: dict[int, tuple[int, ...]] = {}
    for call, answer in outcome:
        if not answer["failure"]:
            members[call.reward] = members.get(call.reward, ()) + call.members
    return [Call(reward, scored, is_replay=True) for reward, scored in members.items()]


def _narrowed(calls: list[Call], members: tuple[int, ...]) -> list[Call]:
    narrowed = (replace(c, members=tuple(m for m in c.members if m in members)) for c in calls)
    return [call for call in narrowed if call.members]
