"""Cuts a group into calls of each reward, and joins their answers."""

import functools
import json
import logging
import pickle
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from cohort.errors import InputError, describe
from cohort.messages import LoggedMetric, RewardFault, RewardOptions, Scored
from cohort.rewards.function import Case
from cohort.rewards.pool import Job, Pool
from cohort.user_code import find_column

log = logging.getLogger(__name__)


class Scorer:
    def __init__(self, options: RewardOptions, folders: list[str]) -> None:
        self._sources = options.sources
        self.names = [source.name or source.function.rpartition(":")[2] for source in self._sources]
        for index, name in enumerate(self.names):
            if name in self.names[:index]:
                raise InputError(f"Two rewards are named {name}; set rewards.{index}.name.")
        self.pool = Pool(options, folders)

    def check(self, key: str, columns: Iterable[str]) -> None:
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

    def score(
        self, case: Case, scored: Scored, place: str, seed: int, done: Callable[[Scored], None]
    ) -> None:
        """Fills in `scored`, in an order that does not depend on which call ends first."""
        count = len(case.texts)
        summaries = self.pool.summaries()
        calls = [
            (reward, first, first + 1 if summary["takes_one"] else count)
            for reward, summary in enumerate(summaries)
            for first in range(count if summary["takes_one"] else 1)
        ]
        answers: dict[tuple[int, int], dict[str, Any]] = {}

        def take(reward: int, first: int, answer: dict[str, Any]) -> None:
            answers[reward, first] = answer
            if len(answers) == len(calls):
                done(self._join(scored, answers, place, not isinstance(case.prompt, str)))

        for reward, first, end in calls:
            timeout_s = self._sources[reward].timeout_s
            request = {
                "reward": reward,
                "count": end - first,
                "seed": (seed, scored.group, reward, first),
                "timeout_s": timeout_s,
                "late": f"ran past its timeout_s of {timeout_s:g}",
            }
            job = Job(
                request, summaries[reward]["is_async"], functools.partial(take, reward, first)
            )
            part = replace(case, texts=case.texts[first:end], ids=case.ids[first:end])
            try:
                request["case"] = pickle.dumps(vars(part), protocol=4)
            except Exception as error:
                job.fail(f"could not be sent the row ({describe(error)})")
            else:
                self.pool.submit(job)

    def _join(
        self,
        scored: Scored,
        answers: dict[tuple[int, int], dict[str, Any]],
        place: str,
        is_chat: bool,
    ) -> Scored:
        scored.rewards = [[None] * len(self.names) for _ in scored.completions]
        extras: list[dict[str, Any]] = [{} for _ in scored.completions]
        for (reward, first), answer in sorted(answers.items()):
            name = self.names[reward]
            scored.seconds += answer["seconds"]
            for member, score in enumerate(answer["scores"], first):
                scored.rewards[member][reward] = score
                extras[member] |= answer["extras"][member - first]
            returned = [(f"rewards/{name}/{key}/mean", value) for key, value in answer["returned"]]
            scored.metrics += [LoggedMetric(*metric) for metric in answer["metrics"] + returned]
            for begin, end, what, traceback in answer["faults"]:
                summary = f"On {place}, the reward {name} {what}."
                if "string indices" in what and not is_chat:
                    summary += " Completions are text here; for messages, set data.chat: true."
                if "'list'" in what and is_chat:
                    summary += ' A completion is a list here; its text is [0]["content"].'
                log.warning("%s", f"{summary}\n{traceback}".strip())
                scored.faults.append(
                    RewardFault(reward, first + begin, first + end, summary, traceback)
                )
        scored.extras = [json.dumps(extra, ensure_ascii=False) for extra in extras]
        return scored
