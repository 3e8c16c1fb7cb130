"""Splits the scoring of groups of completions into reward calls, and merges their results."""

import asyncio
import itertools
import json
import logging
import math
from collections.abc import Collection
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

from cohort import waiting
from cohort.errors import InputError
from cohort.messages import LoggedMetric, Prepare, RewardFault, Scored
from cohort.processes.jobs import Case, RewardJob, RewardSummary, Row, is_of_script, verifiers_id
from cohort.processes.pool import Pool, Seat, place_of
from cohort.processes.process import Process
from cohort.processes.results import CallResult
from cohort.rewards.chain import Call, Outcome, score_chain
from cohort.user_code import column_finder, find_column

log = logging.getLogger(__name__)


@dataclass
class Group:
    """A group that is being scored."""

    scored: Scored  # which the scorer fills in
    place: str  # of its row, for messages
    state: dict[str, Any]  # the attributes of trainer_state
    is_chat: bool
    cases: dict[int, Case]  # by member, but for episodes that have failed
    home: Process | None = None
    own_rewards: dict[int, CallResult] = field(default_factory=dict)  # an episode's, by member


Member = tuple[Group, int]


class Scorer:
    """Scores groups with all of a run's rewards, in a pool of processes."""

    def __init__(self, request: Prepare, folders: list[str]) -> None:
        options, schedule, data = request.rewards, request.schedule, request.data
        environment = request.episodes.environment
        self._has_environments = environment is not None and not verifiers_id(environment)
        self._seed, self._group_size = schedule.seed, schedule.num_generations
        self._sources = options.sources
        self.names: list[str] = []
        for source in self._sources:
            model = (source.model or "").rpartition("/")[2]
            self.add_reward(source.name or model or source.function.rpartition(":")[2])
        has_script_rows = any(is_of_script(source.path) for source in data.train + data.eval)
        self.pool = Pool(options, request.episodes, folders, has_script_rows, request.loss)

    def add_reward(self, name: str) -> None:
        """The reward that an environment or an agent gives its episodes comes last."""
        if name in self.names:
            index = self.names.index(name)
            raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
        self.names.append(name)

    @cached_property
    def summaries(self) -> list[RewardSummary]:
        """Its first use waits for the processes, and so must be outside the event loop."""
        return waiting.wait(self.pool.loaded())[0]

    def used_columns(self, columns: list[str]) -> set[str]:
        """Those of `columns` that any reward asks for."""
        row = dict.fromkeys(columns)
        return {name for each in self.summaries for name in _select_columns(row, each.columns)}

    def check(self, key: str, columns: Collection[str]) -> None:
        """Refuses a reward that needs a column that the data under `key` lacks."""
        for source, name, summary in zip(self._sources, self.names, self.summaries, strict=False):
            function = name if is_of_script(source.function) else source.function
            is_at_home = self._has_environments and place_of(source) == self.pool.place_of_episodes
            given = [*columns, "environments"] if is_at_home else columns
            missing = [name for name in summary.needs if find_column(name, given) is None]
            has_truth = find_column("reward_model", given) or find_column("ground_truth", given)
            if summary.needs_ground_truth and not has_truth:
                raise InputError(
                    f"{function} gets ground_truth from the column reward_model or "
                    f"ground_truth, but {key} has neither; add one, perhaps with data.map."
                )
            if "environments" in missing and self._has_environments:
                raise InputError(
                    f"{function} needs the environments, which are in another process. Pass both "
                    "as objects, or name both as file.py:name."
                )
            if missing:
                raise InputError(
                    f"{function} needs the argument {missing[0]}, but {key} has no such "
                    f"column (it has: {', '.join(map(str, columns))[:300]}). Add one, or give it "
                    f"under the reward's kwargs. It can also ask for {', '.join(summary.given)}."
                )

    async def score(self, groups: list[Group]) -> None:
        """Fills in each group's `scored`, whichever call ends first. The script's rewards get all
        these groups in one call, and the others one group at a time."""
        members = [(group, member) for group in groups for member in group.cases]
        everyone = tuple(range(len(members)))
        by_group = itertools.groupby(everyone, lambda index: members[index][0].scored.group)
        rewards = range(len(self._sources))
        in_script = [each for each in rewards if place_of(self._sources[each]) == "script"]
        others = [each for each in rewards if each not in in_script]

        async def score_chains(chains: list[list[Call]]) -> Outcome:
            scoring = (score_chain(each, lambda c: self._run(c, members)) for each in chains)
            return [*itertools.chain(*await asyncio.gather(*scoring))]

        async def score_in_script() -> Outcome:
            blocking, *rest = self._chains(in_script if members else [], everyone)
            return await score_chains([blocking]) + await score_chains(rest)  # in TRL's order

        chains = [chain for _, own in by_group for chain in self._chains(others, tuple(own))]
        outcomes = await asyncio.gather(score_in_script(), score_chains(chains))
        for group in groups:
            group.scored.rewards = [[None] * len(self.names) for _ in group.scored.completions]
        extras: dict[int, list[dict[str, Any]]] = {
            group.scored.group: [{} for _ in group.scored.completions] for group in groups
        }
        outcome = sorted(itertools.chain(*outcomes), key=lambda pair: astuple(pair[0]))
        results = [(c.reward, [members[index] for index in c.members], r) for c, r in outcome]
        for group in groups:
            own = group.own_rewards.items()
            results += [(len(rewards), [(group, member)], result) for member, result in own]
        for reward, called, result in results:
            self._record(reward, called, result, extras)
        for group in groups:
            of_group = extras[group.scored.group]
            group.scored.extras = [json.dumps(each, ensure_ascii=False) for each in of_group]

    def _chains(self, rewards: list[int], members: tuple[int, ...]) -> list[list[Call]]:
        """Blocking rewards that take many completions form the first chain: they run in order in
        one process, as in TRL. Each async reward, and each call for one completion, runs alone."""
        chains: list[list[Call]] = [[]]
        for reward in rewards:
            if self.summaries[reward].takes_one:
                chains += [[Call(reward, (member,))] for member in members]
            elif self.summaries[reward].is_async:
                chains.append([Call(reward, members)])
            else:
                chains[0].append(Call(reward, members))
        return chains

    async def _run(self, chain: list[Call], members: list[Member]) -> list[CallResult]:
        results = []
        with self.pool.seat() as seat:
            for call in chain:
                called = [members[index] for index in call.members]
                result = await self._call(call.reward, called, seat)
                # A reward may assume num_generations completions, but evaluation and retries can
                # give it fewer. If it fails then, repeat them up to whole groups and try once more.
                size = math.ceil(len(called) / self._group_size) * self._group_size
                can_pad = size > len(called) and not self.summaries[call.reward].takes_one
                if result.failure == "error" and can_pad:
                    again = await self._call(call.reward, (called * size)[:size], seat)
                    result = result if again.failure else again
                results.append(result)
                if result.failure and not call.is_replay:
                    break
        return results

    async def _call(self, reward: int, members: list[Member], seat: Seat) -> CallResult:
        source, summary = self._sources[reward], self.summaries[reward]
        cases = [group.cases[member] for group, member in members]
        if place_of(source) != "script":
            cases = [replace(c, row=_select_columns(c.row, summary.columns)) for c in cases]
        group, member = members[0]
        seed = self._seed, group.scored.group, reward, member
        job = RewardJob(
            reward, self.names[reward], cases, group.state, seed, source.timeout_s, summary.is_async
        )
        result = await self.pool.call(job, group.home, seat)
        group.scored.seconds += result.seconds
        return result

    def _record(
        self,
        reward: int,
        members: list[Member],
        result: CallResult,
        extras: dict[int, list[dict[str, Any]]],
    ) -> None:
        """Adds a call's scores, metrics, extras and faults to its groups. A result is longer than
        its call if that was padded."""
        name = self.names[reward]
        for (group, member), score, extra in zip(
            members, result.scores, result.extras, strict=False
        ):
            group.scored.rewards[member][reward] = score
            extras[group.scored.group][member] |= extra
        returned = [(f"rewards/{name}/{key}/mean", value) for key, value in result.returned]
        members[0][0].scored.metrics += [LoggedMetric(*each) for each in result.metrics + returned]
        for begin, end, what, traceback in result.faults:
            for group, member in members[begin:end]:
                summary = f"On {group.place}, the reward {name} {what}."
                is_chat = group.is_chat
                if "string indices" in what and not is_chat:
                    summary += " Completions are text here; for messages, set data.chat: true."
                if "'list'" in what and is_chat:
                    summary += ' A completion is a list here; its text is [0]["content"].'
                if all(fault.summary != summary for fault in group.scored.faults):
                    log.warning("%s", f"{summary}\n{traceback}".strip())
                group.scored.faults.append(
                    RewardFault(reward, member, member + 1, summary, traceback)
                )


def _select_columns(row: Row, names: list[str] | None) -> Row:
    """Keeps the columns in `names`, or all if it is None. The others may be large, and would be
    copied for every completion."""
    if names is None:
        return row
    found = set(map(column_finder(row), names))
    return {name: value for name, value in row.items() if name in found}
