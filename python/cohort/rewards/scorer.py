"""Cuts a group into calls of each reward, and joins their answers."""

import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass, replace
from typing import Any

from cohort.errors import InputError
from cohort.messages import LoggedMetric, RewardFault, RewardOptions, Schedule, Scored
from cohort.rewards.chain import Answer, Call, Outcome, Search, score_chain
from cohort.rewards.function import Case
from cohort.rewards.pool import Job, Pool
from cohort.user_code import column_finder, find_column

log = logging.getLogger(__name__)


@dataclass
class _Group:
    scored: Scored
    cases: list[Case]  # by reward, with the columns that it asks for


class Scorer:
    def __init__(self, options: RewardOptions, schedule: Schedule, folders: list[str]) -> None:
        self._seed, self._group_size = schedule.seed, schedule.num_generations
        self._sources = options.sources
        self.names = [source.name or source.function.rpartition(":")[2] for source in self._sources]
        for index, name in enumerate(self.names):
            if name in self.names[:index]:
                raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
        self.pool = Pool(options, folders)

    def check(self, key: str, columns: Collection[str]) -> None:
        """Refuses a reward that needs a column that the data under `key` lacks."""
        for source, summary in zip(self._sources, self.pool.summaries(), strict=True):
            missing = [name for name in summary["needs"] if find_column(name, columns) is None]
            if summary["needs_ground_truth"] and not {"reward_model", "ground_truth"} & {*columns}:
                raise InputError(
                    f"{source.function} gets ground_truth from the column reward_model or "
                    f"ground_truth, but {key} has neither; add one, perhaps with data.map."
                )
            if missing:
                raise InputError(
                    f"{source.function} needs the argument {missing[0]}, but {key} has no such "
                    f"column (it has: {', '.join(map(str, columns))[:300]}). Add one, or give it "
                    f"under the reward's kwargs. It can also ask for {', '.join(summary['given'])}."
                )

    def score(self, case: Case, scored: Scored, place: str, done: Callable[[Scored], None]) -> None:
        """Fills in `scored`, in an order that does not depend on which call ends first."""
        summaries = self.pool.summaries()
        everyone = tuple(range(len(case.texts)))
        chains: list[list[Call]] = [[]]  # the first has the blocking calls on the whole group
        for reward, summary in enumerate(summaries):
            if summary["takes_one"]:
                chains += [[Call(reward, (member,))] for member in everyone]
            elif summary["is_async"]:
                chains.append([Call(reward, everyone)])
            else:
                chains[0].append(Call(reward, everyone))
        cases = [replace(case, row=_asked(case.row, summary["columns"])) for summary in summaries]
        is_chat = not isinstance(case.prompt, str)

        def join(outcomes: list[Outcome]) -> None:
            outcome = sorted(itertools.chain(*outcomes), key=lambda pair: astuple(pair[0]))
            done(self._join(scored, outcome, place, is_chat))

        for chain, finish in zip(chains, _gather(len(chains), join), strict=True):
            self._drive(score_chain(chain), None, _Group(scored, cases), finish)

    def _drive(
        self, search: Search, answers: Any, group: _Group, done: Callable[[Outcome], None]
    ) -> None:
        """Takes a search one round further."""
        try:
            chains = search.send(answers)
        except StopIteration as end:
            done(end.value)
            return
        go_on = functools.partial(self._drive, search, group=group, done=done)
        for chain, finish in zip(chains, _gather(len(chains), go_on), strict=True):
            self.pool.submit(self._first_job(chain, [], group, finish))

    def _first_job(
        self,
        chain: list[Call],
        answers: list[Answer],
        group: _Group,
        done: Callable[[list[Answer]], None],
    ) -> Job:
        """The job for a chain's first call that has no answer yet. Each job leads to the next."""
        call = chain[len(answers)]
        count = len(call.members)

        def take(answer: Answer) -> Job | None:
            if len(answers) + 1 < len(chain) and (call.is_replay or not answer["failure"]):
                return self._first_job(chain, [*answers, answer], group, done)
            done([*answers, answer])
            return None

        def take_or_fill_up(answer: Answer) -> Job | None:
            # A reward may count on whole groups, which evaluation and a search do not give it.
            size = math.ceil(count / self._group_size) * self._group_size
            if (
                answer["failure"] != "error"
                or size == count
                or self.pool.summaries()[call.reward]["takes_one"]
            ):
                return take(answer)
            filled = replace(call, members=(call.members * size)[:size])
            return self._job(
                filled, group, lambda again: take(answer if again["failure"] else again)
            )

        return self._job(call, group, take_or_fill_up)

    def _job(self, call: Call, group: _Group, done: Callable[[Answer], Job | None]) -> Job:
        def count_time(answer: Answer) -> Job | None:
            group.scored.seconds += answer["seconds"]
            return done(answer)

        timeout_s = self._sources[call.reward].timeout_s
        request = {
            "reward": call.reward,
            "seed": (self._seed, group.scored.group, call.reward, call.members[0]),
            "timeout_s": timeout_s,
            "late": f"ran past its timeout_s of {timeout_s:g}",
        }
        case = group.cases[call.reward]
        texts, ids = [case.texts[m] for m in call.members], [case.ids[m] for m in call.members]
        is_async = self.pool.summaries()[call.reward]["is_async"]
        return Job(request, replace(case, texts=texts, ids=ids), is_async, count_time)

    def _join(self, scored: Scored, outcome: Outcome, place: str, is_chat: bool) -> Scored:
        scored.rewards = [[None] * len(self.names) for _ in scored.completions]
        extras: list[dict[str, Any]] = [{} for _ in scored.completions]
        logged = set()
        for call, answer in outcome:
            name = self.names[call.reward]
            # An answer is longer than its call where the group was filled up.
            for member, score, extra in zip(
                call.members, answer["scores"], answer["extras"], strict=False
            ):
                scored.rewards[member][call.reward] = score
                extras[member] |= extra
            returned = [(f"rewards/{name}/{key}/mean", value) for key, value in answer["returned"]]
            scored.metrics += [LoggedMetric(*metric) for metric in answer["metrics"] + returned]
            for begin, end, what, traceback in answer["faults"]:
                summary = f"On {place}, the reward {name} {what}."
                if "string indices" in what and not is_chat:
                    summary += " Completions are text here; for messages, set data.chat: true."
                if "'list'" in what and is_chat:
                    summary += ' A completion is a list here; its text is [0]["content"].'
                if summary not in logged:
                    logged.add(summary)
                    log.warning("%s", f"{summary}\n{traceback}".strip())
                scored.faults += [
                    RewardFault(call.reward, member, member + 1, summary, traceback)
                    for member in call.members[begin:end]
                ]
        scored.extras = [json.dumps(extra, ensure_ascii=False) for extra in extras]
        return scored


def _asked(row: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
    """Other columns may be large, and would be copied for every completion."""
    if names is None:
        return row
    found = set(map(column_finder(row), names))
    return {name: value for name, value in row.items() if name in found}


def _gather(count: int, done: Callable[[list[Any]], None]) -> list[Callable[[Any], None]]:
    """Returns so many callbacks. When all have been called, `done` gets their values in order."""
    values: dict[int, Any] = {}

    def take(index: int, value: Any) -> None:
        values[index] = value
        if len(values) == count:
            done([values[i] for i in range(count)])

    return [functools.partial(take, index) for index in range(count)]
