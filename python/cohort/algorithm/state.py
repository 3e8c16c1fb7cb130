"""Gathers the state of a run's curriculum, rewards and environments, and gives it back to them.

A checkpoint's user_state.json holds each object's state as text, which only its owner reads.
"""

import json
from typing import Any

from cohort import waiting
from cohort.data.curriculum_rows import CurriculumRows
from cohort.errors import InputError
from cohort.messages import GatherState, Prepare, StateGathered
from cohort.processes.jobs import Place, StateJob
from cohort.processes.pool import place_of
from cohort.rewards.scorer import Scorer

MAX_STATE_BYTES = 256 << 20


class UserState:
    def __init__(
        self,
        request: Prepare,
        scorer: Scorer,
        curriculum: CurriculumRows | None,
        has_environment_state: bool,
    ) -> None:
        self._pool, self._curriculum = scorer.pool, curriculum
        self._jobs: dict[Place, StateJob] = {}  # by place, for those that have objects with a state
        self._names = scorer.names

        def job_for(place: Place) -> StateJob:
            return self._jobs.setdefault(place, StateJob(place, request.schedule.seed))

        for index, source in enumerate(request.rewards.sources):
            if scorer.summaries[index].has_state:
                job_for(place_of(source)).rewards[index] = None
        if has_environment_state:
            job_for(self._pool.place_of_episodes).environments = []

        self.scores_in_order = bool(self._jobs)
        if "workers" in self._jobs:
            self._pool.keep_one_worker(first_job=self._jobs["workers"])
        self._exchange(loads=False)

    def gather(self, request: GatherState) -> StateGathered:
        self._exchange(loads=False)
        state: dict[str, Any] = {"rewards": {}}
        for job in self._jobs.values():
            state["rewards"] |= {self._names[index]: text for index, text in job.rewards.items()}
            if job.environments is not None:
                state["environments"] = job.environments
        if self._curriculum:
            state["curriculum"] = self._curriculum.finish_step(request)
        text = json.dumps(state)
        if len(text) > MAX_STATE_BYTES:
            raise InputError(
                f"What state_dict returns is over the limit of {MAX_STATE_BYTES >> 20} MiB, for "
                "the curriculum, the rewards and the environments together."
            )
        return StateGathered(text)

    def restore(self, text: str | None) -> None:
        """An object that the checkpoint does not know, as in a branch, stays as it is."""
        state = json.loads(text or '{"rewards": {}}')
        for job in self._jobs.values():
            for index, own in job.rewards.items():
                job.rewards[index] = state["rewards"].get(self._names[index], own)
            if job.environments is not None:
                job.environments = state.get("environments", job.environments)
        self._exchange(loads=True)
        if self._curriculum and "curriculum" in state:
            self._curriculum.restore(state["curriculum"])

    def _exchange(self, loads: bool) -> None:
        """Leaves each job with its objects' last state, and ready to load that."""
        for job in self._jobs.values():
            result = waiting.wait(self._pool.call(job if loads else job.for_gathering()))
            if result.failure:
                raise InputError(f"{job.subject} {result.faults[0][2]}.")
            if not loads:
                texts, job.environments = result.value
                job.rewards = dict(zip(job.rewards, texts, strict=True))
