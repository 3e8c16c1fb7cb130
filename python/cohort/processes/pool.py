"""The processes that run users' code, so that a call that hangs or crashes cannot stop the run.

A reward process that dies, or overruns a call's timeout, is killed with its children and replaced.
If it was running one job, that job fails. If it was running several, each is tried again in a
process of its own, which shows the one at fault. One that has cancelled an overdue async call by
itself finishes its other jobs, takes no new ones, and is then replaced too.

A group of episodes has a home: the process that holds its environments, and so runs all its jobs.
If that is lost, the episodes' jobs fail and are never retried, and the rewards' go elsewhere.
"""

import asyncio
import collections
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cohort import waiting
from cohort.errors import InputError, ServiceError
from cohort.lifetime import RunningClock
from cohort.messages import EpisodeOptions, LossSource, RewardOptions, RewardSource
from cohort.processes.jobs import (
    SCRIPT_ADDRESS,
    EpisodeJob,
    Job,
    Loaded,
    LossJob,
    LossSetup,
    Place,
    RewardJob,
    RewardSummary,
    Setup,
    StateJob,
    TowerJob,
    is_of_script,
)
from cohort.processes.output import Output
from cohort.processes.process import Child, Process, ScriptProcess, failure_of
from cohort.processes.results import CallResult
from cohort.secrets import Secrets

MAX_MODEL_CALLS = 32
MODEL_REWARD = "cohort.rewards.model:RewardModel"
EXIT_TIMEOUT_S = 3  # for users' exit handlers
CLOSE_ALL_TIMEOUT_S = 20  # for all environments of one process

Found = TypeVar("Found")


def place_of(source: RewardSource) -> Place:
    return "models" if source.model else "script" if is_of_script(source.function) else "workers"


def _loadable(source: RewardSource) -> tuple[str, dict[str, Any]]:
    """The reference and the kwargs of which a process makes a Reward."""
    kwargs = json.loads(source.kwargs)
    if source.model:
        return MODEL_REWARD, kwargs | {"model": source.model, "device": source.device}
    return source.function, kwargs


@dataclass
class Seat:
    """A claim on a process, by which several calls follow each other there."""

    process: Process | None = None
    is_shared: bool = False


class Pool:
    def __init__(
        self,
        options: RewardOptions,
        episodes: EpisodeOptions,
        folders: list[str],
        has_script_rows: bool,
        loss: LossSource | None = None,
    ) -> None:
        """Starts the processes, without waiting for them to load the rewards. `folders` are added
        to their sys.path."""
        self._python = options.python or sys.executable
        self._sources = options.sources
        self._copies = tempfile.TemporaryDirectory(dir=os.environ.get("COHORT_SCRATCH"))
        all_kwargs = [episodes.environment_kwargs, *(source.kwargs for source in options.sources)]
        all_kwargs += [loss.kwargs] if loss else []
        self._secrets = Secrets([json.loads(kwargs) for kwargs in all_kwargs])
        self._summaries: dict[int, RewardSummary] = {}
        self._code_digest = ""
        self._first_job: StateJob | None = None  # of the one reward process, if there is only one
        self.loss: Loaded | None = None  # from the process that has it
        self._lines = collections.defaultdict[object, asyncio.Lock](asyncio.Lock)
        self._has_changed = asyncio.Event()
        self.clock = RunningClock()
        self.output = Output(self._secrets)

        # The run's scratch folder outlasts this process, so its successor reads the same code.
        copies = os.environ.get("COHORT_SCRATCH", self._copies.name)
        playing = Setup({}, episodes.tools, episodes.environment, episodes.agent, folders, copies)
        playing.environment_kwargs = json.loads(episodes.environment_kwargs)
        playing.threads = episodes.tool_threads
        in_script = any(map(is_of_script, playing.episode_references))
        self.place_of_episodes: Place = "script" if in_script else "workers"

        self._place_of_loss: Place = "script" if loss and is_of_script(loss.function) else "loss"

        def setup_for(place: Place) -> Setup:
            sources = enumerate(options.sources)
            rewards = {index: _loadable(each) for index, each in sources if place_of(each) == place}
            setup = Setup(rewards, folders=folders, copies=copies)
            if place == self.place_of_episodes:
                setup = replace(playing, rewards=rewards)
            if loss and place == self._place_of_loss:
                setup.loss = LossSetup(
                    loss.function, json.loads(loss.kwargs), json.loads(loss.grpo)
                )
            return setup

        self._processes = collections.defaultdict[Place, list[Process]](list)
        address = os.environ.pop(SCRIPT_ADDRESS, None)  # which is not for rewards' own programs
        if (setup := setup_for("script")).rewards or setup.loss or in_script or has_script_rows:
            self._processes["script"] = [script := ScriptProcess(address, setup, self.clock)]
            waiting.spawn(self._watch_script(script))
        if (setup := setup_for("workers")).rewards or setup.episode_references:
            for _ in range(options.workers):
                self._start_child("workers", setup)
        if (setup := setup_for("models")).rewards:
            self._start_child("models", setup)
        if (setup := setup_for("loss")).loss:
            self._start_child("loss", setup)
        waiting.spawn(self.output.pass_on_forever())

    def _start_child(self, place: Place, setup: Setup) -> None:
        python = sys.executable if place in ("loss", "tower") else self._python  # which has PyTorch
        child = Child(python, place, setup, self.clock, self.output.writer)
        if place == "models":
            # A call's time runs while it waits for the device, and a CPU takes one group at a time.
            on_gpu = any(source.device != "cpu" for source in self._sources)
            child.max_async_calls = MAX_MODEL_CALLS if on_gpu else 1
        self._processes[place].append(child)
        waiting.spawn(self._watch_child(place, child))

    async def loaded(self) -> tuple[list[RewardSummary], str]:
        """Returns the rewards' summaries, and the digest of the user's files that reward processes
        have imported. The run's supervisor limits the wait."""
        kinds = self._processes.values()
        await self._until(lambda: all(any(each.is_ready for each in kind) for kind in kinds))
        return [self._summaries[index] for index in range(len(self._sources))], self._code_digest

    def keep_one_worker(self, first_job: StateJob) -> None:
        """For objects with a state, of which there must be only one. A process that replaces it
        begins with that job, as it then is."""
        self._first_job = first_job
        workers = self._processes["workers"]
        kept = max(workers, key=lambda each: (each.is_ready, each.most_episodes))
        for process in workers:
            process.needs_restart |= process is not kept

    @property
    def is_calling(self) -> bool:
        return any(process.calls for kind in self._processes.values() for process in kind)

    @contextlib.contextmanager
    def seat(self) -> Iterator[Seat]:
        seat = Seat()
        try:
            yield seat
        finally:
            self._leave(seat)

    async def call(
        self, job: Job, home: Process | None = None, seat: Seat | None = None
    ) -> CallResult:
        """Runs a job, in `home` if that has the job's code. With a `seat`, it runs right after the
        last job that had it, and in the same process unless that has to be replaced."""
        if seat is None:
            with self.seat() as seat:
                return await self.call(job, home, seat)
        place: Place = "script"
        if isinstance(job, RewardJob):
            place = place_of(self._sources[job.reward])
        elif isinstance(job, EpisodeJob):
            place = self.place_of_episodes
        elif isinstance(job, LossJob):
            place = self._place_of_loss
        elif isinstance(job, StateJob):
            place = job.place
        elif isinstance(job, TowerJob):
            place = "tower"
            if not self._processes[place]:
                self._start_child(place, Setup({}, copies=self._copies.name))
        can_share = job.can_share
        while True:
            if home and home.loss and isinstance(job, EpisodeJob):
                return failure_of(job, home.loss)
            home = home if home in self._processes[place] else None
            process = seat.process
            if not process or process.loss or (process.needs_restart and process is not home):
                self._leave(seat)
                await self._take(seat, place, home, can_share)
            elif result := await process.call(job):
                self.output.pass_on()  # before the result can end the run
                result.faults, result.extras = self._secrets.hide_in([result.faults, result.extras])
                return result
            else:
                can_share = False

    async def _take(self, seat: Seat, place: Place, home: Process | None, can_share: bool) -> None:
        """Waits in line for room. The seat stays empty if the home is lost meanwhile."""

        def is_free(process: Process) -> bool:
            is_full = isinstance(process, Child) and len(process.seats) >= process.max_async_calls
            return process.has_room_for(can_share) and not (is_full or process.needs_restart)

        def find() -> Process | None:
            if home:
                return home if home.loss or home.has_room_for(can_share) else None
            free = filter(is_free, self._processes[place])
            return min(free, key=lambda process: len(process.seats), default=None)

        waiting_for_home = home.waiting if home else []
        waiting_for_home.append(can_share)
        async with self._lines[home or place, can_share]:
            process = await self._until(find)
        waiting_for_home.remove(can_share)
        if not process.loss:
            seat.process, seat.is_shared = process, can_share
            process.seats.append(can_share)

    def _leave(self, seat: Seat) -> None:
        if seat.process:
            seat.process.seats.remove(seat.is_shared)
            seat.process = None
            self._has_changed.set()

    async def take_home(self, episodes: int) -> Process:
        """Waits for a process to have room for so many more episodes, and counts them as playing
        there. It is the one with the fewest, among those with idle environments if any has."""

        def load_of(process: Process) -> tuple[bool, int]:
            makes_more = process.episodes + episodes > process.most_episodes
            return makes_more and bool(process.setup.environment), process.episodes

        def find() -> Process | None:
            processes = self._processes[self.place_of_episodes]
            usable = (each for each in processes if each.has_room_for_episodes(episodes))
            return min(usable, key=load_of, default=None)

        async with self._lines["homes"]:
            home = await self._until(find)
        self.count_episodes(home, held=episodes, playing=episodes)
        return home

    def count_episodes(self, home: Process, held: int = 0, playing: int = 0) -> None:
        home.episodes += held
        home.playing += playing
        home.most_episodes = max(home.most_episodes, home.episodes)
        self._has_changed.set()

    async def _until(self, find: Callable[[], Found | None]) -> Found:
        while not (found := find()):
            self._has_changed.clear()
            await self._has_changed.wait()
        return found

    async def _watch_child(self, place: Place, child: Child) -> None:
        listening = asyncio.ensure_future(child.listen(lambda news: self._on_loaded(child, news)))
        try:
            while not (child.exit_reason or child.is_stuck or child.is_spent):
                if listening.done():
                    listening.result()
                    await asyncio.sleep(0.01)  # for its exit status
                else:
                    await asyncio.wait([listening], timeout=0.1)
            await asyncio.wait([listening], timeout=0.05)  # for its last answers
        finally:
            self.output.pass_on()
            has_ended = not listening.cancel()
        if has_ended:
            listening.result()
        if not child.is_ready:
            code = f"the {place}" if place in ("loss", "tower") else f"the rewards, {self._python},"
            raise InputError(f"The process that loads {code} {child.exit_reason}.")
        if child.is_spent and child.setup.environment:
            await self._let_exit([child])
        child.kill()
        self._processes[place].remove(child)
        is_spare = self._first_job and place == "workers"
        if not (is_spare and any(not each.needs_restart for each in self._processes[place])):
            self._start_child(place, child.setup)
        self._has_changed.set()

    async def _watch_script(self, script: ScriptProcess) -> None:
        listening = asyncio.ensure_future(script.listen(lambda news: self._on_loaded(script, news)))
        try:
            while not listening.done():
                script.check_deadline()
                await asyncio.wait([listening], timeout=0.1)
        finally:
            listening.cancel()
        listening.result()
        raise ServiceError("The script that started the run has ended.")

    def _on_loaded(self, process: Process, loaded: Loaded) -> None:
        """Refuses a new process whose rewards differ from the first one's. Users' source files are
        snapshotted, but shared libraries and installed packages can change during a run."""
        if loaded.refusal:
            raise InputError(self._secrets.hide_in(loaded.refusal))
        for index, fields in zip(process.setup.rewards, loaded.rewards, strict=True):
            summary = RewardSummary(**fields)
            if self._summaries.setdefault(index, summary).digest != summary.digest:
                raise InputError(
                    f"{self._sources[index].function} has changed since the run began."
                )
        if process in self._processes.get("workers", []):
            self._code_digest = self._code_digest or loaded.code_digest
            if self._first_job and not process.needs_restart:
                waiting.spawn(self._begin_with(self._first_job, process))
        if process.setup.loss:
            self.loss = loaded
        self._has_changed.set()

    async def _begin_with(self, job: StateJob, process: Process) -> None:
        if (result := await process.call(job)) and result.failure:
            raise InputError(f"{job.subject} {result.faults[0][2]}.")

    async def _let_exit(self, children: list[Child]) -> None:
        for child in children:
            child.ask_to_exit()
        has_environments = any(child.setup.environment for child in children)
        deadline = self.clock() + (CLOSE_ALL_TIMEOUT_S if has_environments else EXIT_TIMEOUT_S)
        while self.clock() < deadline and any(c.is_ready and not c.exit_reason for c in children):
            await asyncio.sleep(0.01)
            self.output.pass_on()
        if has_environments and self.clock() >= deadline:
            print(f"Warning: not all environments had closed after {CLOSE_ALL_TIMEOUT_S} seconds.")

    def close(self) -> None:
        """Ends the text worker's coroutines, and stops the reward processes."""
        waiting.cancel_all()
        processes = [process for kind in self._processes.values() for process in kind]
        children = [process for process in processes if isinstance(process, Child)]
        waiting.wait(self._let_exit(children))
        for child in children:
            child.kill()
        self.output.pass_on()
        self._copies.cleanup()
