"""A pool of processes that call rewards, so that one that hangs or crashes cannot stop the run.

The pool has no threads: its owner calls `advance` in a loop. A process runs either one blocking
call or many async calls at a time. A process that dies, or overruns a call's timeout, is killed
with its children and replaced. If it was running one job, that job fails. If it was running
several, each is retried in a process of its own, which shows the one at fault.

A process that cancels an overdue async call by itself finishes its other jobs, takes no new ones,
and is then replaced too.

A group of episodes has a home: the process that holds its environments, and so runs all its jobs.
If that is lost, the episodes' jobs fail and are never retried, and the rewards' go elsewhere. A
blocking call waits until no episode is being played in its process, so that it holds none up, and
takes none with it if it hangs.
"""

import collections
import contextlib
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cohort
from cohort import waiting
from cohort.errors import InputError, describe
from cohort.lifetime import ProcessGroupGuard, RunningClock
from cohort.messages import EpisodeOptions, RewardOptions, RewardSource
from cohort.rewards.output import Output
from cohort.rewards.results import CallResult
from cohort.secrets import Secrets

MAX_ASYNC_CALLS = 256  # in one process
MAX_MODEL_CALLS = 32
MODEL_REWARD = "cohort.rewards.model:RewardModel"
MAX_EPISODES = 256  # in one process, unless a single group has more
# Extra time for a process to cancel an overdue async call by itself. It takes longer among the
# threads of episodes.
GRACE_S, EPISODE_GRACE_S = 1.0, 5.0

# The current folder is not on the path, where a user's random.py would hide the library's.
# The package is loaded by its file: reward_python lacks it, and must not see what lies beside it.
_BOOTSTRAP = f"""
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("cohort", {cohort.__file__!a})
sys.modules["cohort"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["cohort"])
import cohort.rewards.process
cohort.rewards.process.main()
"""


@dataclass
class Job:
    """One call for the pool to run: of a reward, or for an episode.

    `done` receives the answer: the fields of a CallResult, and the `seconds` taken. It may return
    another job, which runs next in the same process unless that process has to be replaced.
    """

    request: dict[str, Any]
    case: dict[str, Any]  # the call's arguments
    count: int  # of completions
    can_share: bool  # whether it may run in one process with other async calls
    done: Callable[[dict[str, Any]], "Job | None"]
    home: "Process | None" = None
    is_for_model: bool = False  # only the process that holds the reward models can run it
    began: float = math.inf

    @property
    def queue(self) -> tuple[bool, bool]:
        return self.is_for_model, self.can_share

    @property
    def is_for_episode(self) -> bool:
        return "episode" in self.request

    def has_timed_out(self, now: float) -> bool:
        grace_s = EPISODE_GRACE_S if self.home and self.can_share else GRACE_S * self.can_share
        return bool(now - self.began > self.request["timeout_s"] + grace_s)

    def fail(self, what: str, now: float) -> "Job | None":
        """Completes the job with a failure of its process. Returns the next job, if any."""
        result = CallResult(self.count)
        result.fail(what, failure="process")
        return self.done({"seconds": max(0, now - self.began), **vars(result)})


class Process:
    """One reward process, and the non-blocking socket to it."""

    def __init__(self, python: str, setup: dict[str, Any], holds_models: bool, output: int) -> None:
        self.holds_models = holds_models
        self.socket, child_socket = socket.socketpair()
        with child_socket:
            try:
                self._process = subprocess.Popen(
                    [python, "-c", _BOOTSTRAP, str(child_socket.fileno())],
                    pass_fds=[child_socket.fileno()],
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            except OSError as error:
                raise InputError(
                    f"reward_python is {python}, which does not start ({error.strerror})."
                ) from error
        self._guard = ProcessGroupGuard(self._process.pid)
        self.socket.setblocking(False)
        self.is_ready = False
        self.needs_restart = False  # a cancelled call may have left threads or programs behind
        self.loss: str | None = None  # why it has gone, once it has
        self.jobs: dict[int, Job] = {}
        self.waiting: list[Job] = []  # whose home it is
        self.episodes = 0  # whose home it is
        self.playing = 0  # those of them that have not ended
        self.unsent = bytearray()
        self._unread = bytearray()
        self.send(setup)

    def has_room_for(self, can_share: bool) -> bool:
        first = next(iter(self.jobs.values()), None)
        if can_share:
            return self.is_ready and (first is None or first.can_share)
        return self.is_ready and first is None and not self.playing

    @property
    def takes_episodes(self) -> bool:
        jobs = [*self.jobs.values(), *self.waiting]
        return not (self.needs_restart or self.holds_models) and all(job.can_share for job in jobs)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, protocol=4)
        self.unsent += len(data).to_bytes(8, "little") + data
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # the socket is full, or the process has ended
            del self.unsent[: self.socket.send(self.unsent) if self.unsent else 0]

    def exchange(self) -> list[dict[str, Any]]:
        """Sends what is buffered, and returns the answers that have arrived."""
        self._flush()
        with contextlib.suppress(OSError):
            while data := self.socket.recv(1 << 20):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def exit_reason(self, timeout_s: float = 0) -> str | None:
        """Says how the process ended, or returns None if it still runs after `timeout_s`."""
        try:
            status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def kill(self) -> None:
        """Kills the process and all that it started. The guard's shell is in the same process
        group, which keeps the group's id from being reused before this."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.socket.close()
        self._guard.kill()
        self.exit_reason(5)


def _loadable(source: RewardSource) -> tuple[str, dict[str, Any]]:
    """The reference and the kwargs of which a process makes a Reward."""
    kwargs = json.loads(source.kwargs)
    if source.model:
        return MODEL_REWARD, kwargs | {"model": source.model, "device": source.device}
    return source.function, kwargs


class Pool:
    def __init__(
        self, options: RewardOptions, episodes: EpisodeOptions, folders: list[str]
    ) -> None:
        """Starts the processes, without waiting for them to load the rewards. `folders` are added
        to their sys.path."""
        self._python = options.python or sys.executable
        self._sources = options.sources
        # A call's time runs while it waits for the device, and a CPU takes one group at a time.
        on_gpu = any(source.device != "cpu" for source in options.sources)
        self._max_model_calls = MAX_MODEL_CALLS if on_gpu else 1
        self._copies = tempfile.TemporaryDirectory(dir=os.environ.get("COHORT_SCRATCH"))
        self._secrets = Secrets([json.loads(source.kwargs) for source in options.sources])
        self._episodes, self._folders = episodes, folders
        self.clock = RunningClock()
        self.output = Output(self._secrets)
        self._processes = [self._start_process(holds_models=False) for _ in range(options.workers)]
        if any(source.model for source in options.sources):
            self._processes.append(self._start_process(holds_models=True))
        # By whether the jobs are for a reward model, and whether they can share a process.
        self._waiting = collections.defaultdict[tuple[bool, bool], collections.deque[Job]](
            collections.deque
        )
        self._summaries: dict[int, dict[str, Any]] = {}
        self._code_digest: str | None = None
        self._jobs_sent = 0

    def _start_process(self, holds_models: bool) -> Process:
        episodes = EpisodeOptions() if holds_models else self._episodes
        setup = {
            "rewards": [
                _loadable(source) if bool(source.model) == holds_models else None
                for source in self._sources
            ],
            "episodes": {
                name: getattr(episodes, name) for name in ("tools", "environment", "agent")
            },
            "folders": self._folders,
            # The run's scratch folder outlasts this process, so its successor reads the same code.
            "copies": os.environ.get("COHORT_SCRATCH", self._copies.name),
        }
        return Process(self._python, setup, holds_models, self.output.writer)

    def summaries(self) -> list[dict[str, Any]]:
        """Returns each reward's `Reward.summary()`, waiting until a process has loaded it. The
        run's supervisor process limits that wait."""
        while len(self._summaries) < len(self._sources):
            self.advance()
        return [self._summaries[index] for index in range(len(self._sources))]

    def code_digest(self) -> str:
        """The digest of the user's files that loading has imported. Waits as `summaries` does."""
        while self._code_digest is None:
            self.advance()
        return self._code_digest

    def submit(self, job: Job) -> None:
        """Queues a job, which starts in a later `advance`."""
        if job.home and not job.home.loss:
            job.home.waiting.append(job)
        elif job.home and job.is_for_episode:
            self._fail(job, job.home.loss or "")
        else:
            self._waiting[job.queue].append(job)
        waiting.wake()

    def find_home(self, episodes: int) -> Process | None:
        """Returns the process with the fewest episodes, if it has room for so many more. The caller
        counts them in its `episodes` and `playing`."""
        usable = (process for process in self._processes if process.takes_episodes)
        home = min(usable, key=lambda process: process.episodes, default=None)
        fits = home and (home.episodes == 0 or home.episodes + episodes <= MAX_EPISODES)
        return home if fits else None

    @property
    def is_calling(self) -> bool:
        return any(process.jobs for process in self._processes)

    def advance(self, also_wake_on: int | None = None) -> None:
        """Waits up to 0.1 s for an answer, or for input on the descriptor `also_wake_on`. Then
        completes jobs, replaces dead or stuck processes, and starts queued jobs."""
        self._dispatch()
        readers = [self.output.reader, *(process.socket.fileno() for process in self._processes)]
        writers = [process.socket.fileno() for process in self._processes if process.unsent]
        waiting.wait(readers if also_wake_on is None else [*readers, also_wake_on], writers)
        now = self.clock()
        for index, process in enumerate(self._processes):
            exit_reason = process.exit_reason()  # first, so that its last answers are read
            answers = process.exchange()
            self.output.pass_on()  # before an answer or an exit can end the run
            for answer in answers:
                self._handle_answer(process, answer)
            is_stuck = any(job.has_timed_out(now) for job in process.jobs.values())
            is_unused = not (process.jobs or process.waiting or process.episodes)
            if exit_reason or is_stuck or (process.needs_restart and is_unused):
                self._kill_and_requeue(process, exit_reason)
                self._processes[index] = self._start_process(process.holds_models)
        self._dispatch()

    def close(self) -> None:
        """Stops the processes, allowing 3 seconds for users' exit handlers."""
        for process in self._processes:
            process.send(None)
        deadline = time.monotonic() + 3
        for process in self._processes:
            while (
                process.is_ready and time.monotonic() < deadline and not process.exit_reason(0.01)
            ):
                self.output.pass_on()
            process.kill()
        self.output.pass_on()
        self._copies.cleanup()

    def _handle_answer(self, process: Process, answer: dict[str, Any]) -> None:
        for name in answer.keys() & {"refusal", "faults", "extras"}:
            answer[name] = self._secrets.hide_in(answer[name])
        if "refusal" in answer:
            raise InputError(answer["refusal"])
        if not process.is_ready:
            process.is_ready = True
            self._take_summaries(answer["rewards"])
            if not process.holds_models:
                self._code_digest = self._code_digest or answer["code"]
            return
        process.needs_restart |= answer["failure"] == "process"
        job = process.jobs.pop(answer["id"])
        if next_job := job.done(answer):
            if process.needs_restart and next_job.home is not process:
                self._waiting[next_job.queue].appendleft(next_job)
            else:
                self._start(next_job, process)

    def _take_summaries(self, summaries: list[dict[str, Any] | None]) -> None:
        """Refuses a new process whose rewards differ from the first one's. Users' source files are
        snapshotted, but shared libraries and installed packages can change during a run."""
        for index, now in enumerate(summaries):
            if now and self._summaries.setdefault(index, now)["digest"] != now["digest"]:
                raise InputError(
                    f"{self._sources[index].function} has changed since the run began."
                )

    def _kill_and_requeue(self, process: Process, exit_reason: str | None) -> None:
        """Kills a process. A lone job fails, and several jobs are queued to run one at a time."""
        process.kill()
        if not process.is_ready:
            raise InputError(f"The process that loads the rewards, {self._python}, {exit_reason}.")
        process.loss = f"lost its process, which {exit_reason or 'was stuck in a call'}"
        for job in process.waiting:
            self.submit(job)
        for job in process.jobs.values():
            if job.is_for_episode:
                self._fail(job, process.loss)
            elif len(process.jobs) == 1:
                self._fail(job, exit_reason or job.request["late"])
            else:  # each tries again alone, which shows the one at fault
                job.can_share = False
                self._waiting[job.queue].appendleft(job)

    def _dispatch(self) -> None:
        for home in self._processes:
            jobs, home.waiting = home.waiting, []
            for job in jobs:
                if home.has_room_for(job.can_share):
                    self._start(job, home)
                else:
                    home.waiting.append(job)
        for _, queue in sorted(self._waiting.items(), reverse=True):
            while queue and (process := self._find_free_process(queue[0])):
                self._start(queue.popleft(), process)

    def _start(self, job: Job, process: Process) -> None:
        job.began = self.clock()
        try:
            case = pickle.dumps(job.case, protocol=4)
        except Exception as error:
            self._fail(job, f"could not be sent the row ({describe(error)})")
            return
        self._jobs_sent += 1
        process.jobs[self._jobs_sent] = job
        process.send({"id": self._jobs_sent, "case": case, "count": job.count, **job.request})

    def _fail(self, job: Job, what: str) -> None:
        if next_job := job.fail(what, self.clock()):
            self.submit(next_job)

    def _find_free_process(self, job: Job) -> Process | None:
        """Returns the least busy process that can take a job, if any."""
        most = self._max_model_calls if job.is_for_model else MAX_ASYNC_CALLS

        def has_room(process: Process) -> bool:
            is_full = process.needs_restart or len(process.jobs) >= most
            is_of_its_kind = process.holds_models == job.is_for_model
            return is_of_its_kind and process.has_room_for(job.can_share) and not is_full

        return min(filter(has_room, self._processes), key=lambda p: len(p.jobs), default=None)
