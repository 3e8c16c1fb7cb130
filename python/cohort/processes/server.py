"""Runs jobs in a process that has users' code: a reward process, or the script.

Jobs are coroutines on an event loop. They hand their blocking calls to the main thread, where
`signal.alarm` works, and where no loop is running, so that a reward may run one of its own.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
import pickle
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from cohort.errors import InputError, describe
from cohort.processes import states
from cohort.processes.episodes import Episodes
from cohort.processes.jobs import (
    EpisodeJob,
    Job,
    Loaded,
    LossJob,
    RewardJob,
    Row,
    Setup,
    StateJob,
    TowerJob,
    answer_frame,
    count_of,
    read_frame,
)
from cohort.processes.results import MAX_TRACEBACK, CallResult
from cohort.processes.reward import Reward
from cohort.processes.threads import Late, MainThread, in_time
from cohort.user_code import file_of, load_function, seed_user_code

OWN_PACKAGES = "cohort.processes", "concurrent.futures"


class Server:
    """As it is, it serves a reward process. The script replaces some of its methods."""

    def __init__(self, main_thread: MainThread) -> None:
        self.main_thread = main_thread
        self._episodes = Episodes(Setup({}), self.function, self.call_in_episode)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Loads the user's code, and runs jobs until the text worker ends."""

        async def answer(number: int, job: Job) -> None:
            result = await self.run(job)
            if not writer.is_closing():
                writer.write(answer_frame((number, result)))

        setup = await _receive(reader)
        await self.close()  # those of a text worker that was lost
        loaded = setup and await self.main_thread.call(lambda: self.load(setup))
        writer.write(answer_frame(loaded))
        jobs: set[asyncio.Task[None]] = set()
        while request := await _receive(reader):
            task = asyncio.ensure_future(answer(*request))
            jobs.add(task)
            task.add_done_callback(jobs.discard)
        writer.close()
        for task in jobs:
            task.cancel()

    async def close(self) -> None:
        """Closes the environments."""
        await self._episodes.close()

    async def call_in_episode(self, function: Callable[[], Any], timeout_s: float) -> Any:
        return await self.main_thread.call(function, timeout_s)

    def load(self, setup: Setup) -> Loaded:
        try:
            self._episodes = Episodes(setup, self.function, self.call_in_episode)
            self._rewards = {
                index: Reward(reference, kwargs, self.function)
                for index, (reference, kwargs) in setup.rewards.items()
            }
            loaded = Loaded([vars(reward.summary()) for reward in self._rewards.values()])
            if setup.loss:
                from cohort.processes.loss import Loss  # which imports PyTorch

                self._loss = Loss(setup.loss, self.function)
                loaded.loss_name, loaded.loss_signature = (
                    self._loss.name,
                    vars(self._loss.signature),
                )
        except InputError as error:
            return Loaded(refusal=str(error))
        return loaded

    def function(self, reference: str) -> Callable[..., Any]:
        return load_function(reference)

    def row_for_user(self, row: Row) -> Row:
        """Each completion gets a row of its own, as a reward may change it."""
        return copy.deepcopy(row)

    def begin_call(self, job: RewardJob | LossJob) -> None:
        seed_user_code(*job.seed)

    async def run(self, job: Job) -> CallResult:
        result, began = CallResult.for_count(count_of(job)), time.monotonic()
        file = file_of(self._reference_of(job))
        try:
            await self.work_on(job, result)
        except Late:
            result.fail(job.late, failure="process")
        except asyncio.CancelledError as error:  # the user's own, or the server's at its end
            result.fail(f"raised {describe(error)}")
        except BaseException as error:
            await self.on_error(error, file, result)
        result.seconds = time.monotonic() - began
        return result

    def _reference_of(self, job: Job) -> str:
        if isinstance(job, RewardJob):
            return self._rewards[job.reward].reference
        return self._loss.reference if isinstance(job, LossJob) else self._episodes.reference

    async def work_on(self, job: Job, result: CallResult) -> None:
        if isinstance(job, EpisodeJob):
            if "row" in job.arguments:
                job.arguments["row"] = self.row_for_user(job.arguments["row"])
            result.value = await self._episodes.call(job, result)
        elif isinstance(job, LossJob):
            await self.main_thread.call(lambda: self._compute_loss(job, result))
        elif isinstance(job, StateJob):
            texts = await self.main_thread.call(lambda: self._exchange_reward_states(job))
            has_environments = job.environments is not None
            result.value = (
                texts,
                await self._episodes.exchange_states(job) if has_environments else None,
            )
        elif isinstance(job, TowerJob):
            result.value = await self.main_thread.call(lambda: _call_tower(job))
        elif isinstance(job, RewardJob):
            await self._score(job, result)

    def _compute_loss(self, job: LossJob, result: CallResult) -> None:
        self.begin_call(job)
        self._loss.call(job, result)

    def _exchange_reward_states(self, job: StateJob) -> list[str]:
        owners = [self._rewards[index].owner for index in job.rewards]
        if not job.loads:
            return [states.to_text(owner.state_dict()) for owner in owners]
        for owner, text in zip(owners, job.rewards.values()):
            owner.load_state_dict(states.from_text(text or "null"))
        return []

    async def _score(self, job: RewardJob, result: CallResult) -> None:
        reward = self._rewards[job.reward]

        def record(value: Any) -> None:
            result.set_scores([value] if reward.takes_one else value)

        def call() -> Awaitable[Any] | None:
            self.begin_call(job)
            cases = [
                replace(case, row=self.row_for_user(case.row), prompt=copy.deepcopy(case.prompt))
                for case in job.cases
            ]
            value = reward.call(cases, job.state, self._episodes.environments_of(cases), result)
            if inspect.isawaitable(value):
                return value
            record(value)
            return None

        if awaitable := await self.main_thread.call(call):
            record(await self.await_reward(awaitable, job))

    async def await_reward(self, awaitable: Awaitable[Any], job: RewardJob) -> Any:
        return await in_time(awaitable, job.timeout_s)

    async def on_error(self, error: BaseException, file: str, result: CallResult) -> None:
        """Fails the call, with cohort's own frames cut from the top of the traceback."""
        frames = error.__traceback__
        while (
            frames
            and frames.tb_next
            and frames.tb_frame.f_globals.get("__package__") in OWN_PACKAGES
        ):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        result.fail(f"raised {describe(error, file)}", text[-MAX_TRACEBACK:].rstrip())


def _call_tower(job: TowerJob) -> Any:
    from cohort.processes import tower  # which imports PyTorch

    return getattr(tower, job.function)(job.setup, **job.arguments)


async def _receive(reader: asyncio.StreamReader) -> Any:
    frame = await read_frame(reader)
    return frame and pickle.loads(frame)
