"""Splits the scoring of a group of completions into reward calls, and merges their answers."""

import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass, replace
from typing import Any

from cohort.errors import InputError
from cohort.messages import LoggedMetric, Prepare, RewardFault, Scored
from cohort.rewards.chain import Answer, Call, Outcome, Search, score_chain
from cohort.rewards.function import RewardInput
from cohort.rewards.pool import Job, Pool, Process
from cohort.user_code import column_finder, find_column

log = logging.getLogger(__name__)


@dataclass
class _Group:
    """A group that is being scored."""

    scored: Scored
    inputs_by_reward: list[RewardInput]  # each with only the columns that its reward reads
    home: Process | None


@dataclass
class PlayedGroup:
    """What the scoring of a group needs to know of its episodes."""

    home: Process
    members: tuple[int, ...]  # whose episodes did not fail
    own_rewards: dict[int, Answer]  # the environment's or the agent's, by member


class Scorer:
    """Scores groups with all of a run's rewards, in a pool of processes."""

    def __init__(self, request: Prepare, folders: list[str]) -> None:
        options, schedule = request.rewards, request.schedule
        self._has_environments = request.episodes.environment is not None
        self._seed, self._group_size = schedule.seed, schedule.num_generations
        self._sources = options.sources
        self.names = [
            source.name
            or (source.model or "").rpartition("/")[2]
            or source.function.rpartition(":")[2]
            for source in self._sources
        ]
        for index, name in enumerate(self.names):
            if name in self.names[:index]:
                raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
        self.pool = Pool(options, request.episodes, folders)

    def add_own_reward(self, name: str) -> None:
        """Adds the reward that an environment or an agent gives its episodes."""
        if name in self.names:
            index = self.names.index(name)
            raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
        self.names.append(name)

    def used_columns(self, columns: list[str]) -> set[str]:
        """Those of `columns` that any reward asks for."""
        row = dict.fromkeys(columns)
        return {
            name
            for summary in self.pool.summaries()
            for name in _select_columns(row, summary["columns"])
        }

    def check(self, key: str, columns: Collection[str]) -> None:
        """Refuses a reward that needs a column that the data under `key` lacks."""
        for source, summary in zip(self._sources, self.pool.summaries(), strict=True):
            given = [*columns, "environments"] if self._has_environments else columns
            missing = [name for name in summary["needs"] if find_column(name, given) is None]
            has_truth = find_column("reward_model", given) or find_column("ground_truth", given)
            if summary["needs_ground_truth"] and not has_truth:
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

    def score(
        self,
        inputs: RewardInput,
        scored: Scored,
        place: str,
        done: Callable[[Scored], None],
        played: PlayedGroup | None = None,
    ) -> None:
        """Starts scoring a group. When all calls have ended, fills in `scored` and passes it to
        `done`. `place` names the row in error messages.

        Blocking rewards that take the whole group form one chain: they run in order in one process,
        as in TRL. Each async reward, and each call of a per-completion reward, runs independently.
        The result does not depend on which call ends first.
        """
        summaries = self.pool.summaries()
        whole_group = played.members if played else tuple(range(len(inputs.texts)))
        chains: list[list[Call]] = [[]]  # the first has the blocking calls on the whole group
        for reward, summary in enumerate(summaries if whole_group else []):
            if summary["takes_one"]:
                chains += [[Call(reward, (member,))] for member in whole_group]
            elif summary["is_async"]:
                chains.append([Call(reward, whole_group)])
            else:
                chains[0].append(Call(reward, whole_group))
        inputs_by_reward = [
            replace(inputs, row=_select_columns(inputs.row, summary["columns"]))
            for summary in summaries
        ]
        is_chat = not isinstance(inputs.prompt, str)

        group = _Group(scored, inputs_by_reward, played.home if played else None)
        own_rewards = played.own_rewards if played else {}
        known = [(Call(len(summaries), (member,)), own) for member, own in own_rewards.items()]

        def join(outcomes: list[Outcome]) -> None:
            outcome = sorted(itertools.chain(known, *outcomes), key=lambda pair: astuple(pair[0]))
            done(self._join(scored, outcome, place, is_chat))

        for chain, finish in zip(chains, _gather(len(chains), join), strict=True):
            self._drive(score_chain(chain), None, group, finish)

    def _drive(
        self, search: Search, answers: Any, group: _Group, done: Callable[[Outcome], None]
    ) -> None:
        """Sends `answers` to a `score_chain` generator and submits the chains that it yields.
        Repeats when they have all ended, until the generator returns its outcome to `done`."""
        try:
            chains = search.send(answers)
        except StopIteration as end:
            done(end.value)
            return
        resume = functools.partial(self._drive, search, group=group, done=done)
        for chain, finish in zip(chains, _gather(len(chains), resume), strict=True):
            self.pool.submit(self._next_job(chain, [], group, finish))

    def _next_job(
        self,
        chain: list[Call],
        answers: list[Answer],
        group: _Group,
        done: Callable[[list[Answer]], None],
    ) -> Job:
        """The job for a chain's first call that has no answer yet. Each job leads to the next."""
        call = chain[len(answers)]
        count = len(call.members)

        def on_answer(answer: Answer) -> Job | None:
            if len(answers) + 1 < len(chain) and (call.is_replay or not answer["failure"]):
                return self._next_job(chain, [*answers, answer], group, done)
            done([*answers, answer])
            return None

        def retry_padded_on_error(answer: Answer) -> Job | None:
            # A reward may assume num_generations completions, but evaluation and retries can give
            # it fewer. If it fails then, repeat the completions up to whole groups and try once
            # more.
            size = math.ceil(count / self._group_size) * self._group_size
            if (
                answer["failure"] != "error"
                or size == count
                or self.pool.summaries()[call.reward]["takes_one"]
            ):
                return on_answer(answer)
            padded = replace(call, members=(call.members * size)[:size])
            return self._job(
                padded, group, lambda again: on_answer(answer if again["failure"] else again)
            )

        return self._job(call, group, retry_padded_on_error)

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
        inputs = group.inputs_by_reward[call.reward]
        texts, ids = [inputs.texts[m] for m in call.members], [inputs.ids[m] for m in call.members]
        episodes = inputs.episodes and [inputs.episodes[m] for m in call.members]
        case = vars(replace(inputs, texts=texts, ids=ids, episodes=episodes))
        is_async = self.pool.summaries()[call.reward]["is_async"]
        if self._sources[call.reward].model:
            return Job(request, case, len(texts), is_async, count_time, is_for_model=True)
        return Job(request, case, len(texts), is_async, count_time, group.home)

    def _join(self, scored: Scored, outcome: Outcome, place: str, is_chat: bool) -> Scored:
        """Fills in `scored` with the scores, metrics, extras and faults of all calls."""
        scored.rewards = [[None] * len(self.names) for _ in scored.completions]
        extras: list[dict[str, Any]] = [{} for _ in scored.completions]
        logged = set()
        for call, answer in outcome:
            name = self.names[call.reward]
            # An answer is longer than its call if the group was padded.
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


def _select_columns(row: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
    """Keeps the columns in `names`, or all if it is None. The others may be large, and would be
    copied for every completion."""
    if names is None:
        return row
    found = set(map(column_finder(row), names))
    return {name: value for name, value in row.items() if name in found}


def _gather(count: int, done: Callable[[list[Any]], None]) -> list[Callable[[Any], None]]:
    """Returns `count` callbacks. When all have been called, `done` gets their values in order."""
    values: dict[int, Any] = {}

    def on_answer(index: int, value: Any) -> None:
        values[index] = value
        if len(values) == count:
            done([values[i] for i in range(count)])

    return [functools.partial(on_answer, index) for index in range(count)]
