"""A pool of reward processes. One that hangs or dies is replaced, and costs only its own call."""

import collections
import contextlib
import json
import os
import pickle
import select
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
from cohort.errors import InputError, describe
from cohort.lifetime import Lifeline, RunningClock
from cohort.messages import RewardOptions
from cohort.rewards.function import Case
from cohort.rewards.results import Report

MAX_ASYNC_CALLS = 256  # in one process
GRACE_S = 1.0  # in which a process can cancel an async call by itself

# The current folder is not on the path, where a user's random.py would hide the library's.
# The package is loaded by its file: reward_python lacks it, and must not see what lies beside it.
_START = f"""
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("cohort", {cohort.__file__!a})
sys.modules["cohort"] = importlib.util.module_from_spec(spec)
import cohort.rewards.process
cohort.rewards.process.main()
"""


@dataclass
class Job:
    """`done` gets a Report's fields and the seconds. It may return a job to follow at once in the
    same process."""

    request: dict[str, Any]
    case: Case
    shares: bool  # a process with other async calls
    done: Callable[[dict[str, Any]], "Job | None"]
    began: float = 0

    def is_late(self, now: float) -> bool:
        return bool(now - self.began > self.request["timeout_s"] + GRACE_S * self.shares)

    def fail(self, what: str, now: float) -> "Job | None":
        report = Report(len(self.case.texts))
        report.fail(what, failure="process")
        return self.done({"seconds": now - self.began, **vars(report)})


class _Process:
    def __init__(self, python: str, setup: dict[str, Any]) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [python, "-c", _START, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            except OSError as error:
                raise InputError(
                    f"reward_python is {python}, which does not start ({error.strerror})."
                ) from error
        self._lifeline = Lifeline(self._process.pid)
        self.socket.setblocking(False)
        self.is_ready = False
        self.is_spent = False  # a cancelled call may have left threads or programs behind
        self.jobs: dict[int, Job] = {}
        self.unsent = bytearray()
        self._unread = bytearray()
        self.send(setup)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, protocol=4)
        self.unsent += len(data).to_bytes(8, "little") + data
        self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(OSError):  # it is full, or has ended
            del self.unsent[: self.socket.send(self.unsent) if self.unsent else 0]

    def exchange(self) -> list[dict[str, Any]]:
        self._flush()
        with contextlib.suppress(OSError):
            while data := self.socket.recv(1 << 20):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def ending(self, timeout_s: float = 0) -> str | None:
        try:
            status = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def kill(self) -> None:
        """With all that it started. The lifeline keeps the group's id from being reused."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.socket.close()
        self._lifeline.cut()
        self.ending(5)


class Pool:
    def __init__(self, options: RewardOptions, folders: list[str]) -> None:
        """The processes load the rewards meanwhile. They can import from `folders` too."""
        self._python = options.python or sys.executable
        rewards = [(source.function, json.loads(source.kwargs)) for source in options.sources]
        self._references = [source.function for source in options.sources]
        self._copies = tempfile.TemporaryDirectory(dir=os.environ.get("COHORT_SCRATCH"))
        self._setup = {"rewards": rewards, "folders": folders, "copies": self._copies.name}
        self._clock = RunningClock()
        self._processes = [_Process(self._python, self._setup) for _ in range(options.workers)]
        self._waiting = {shares: collections.deque[Job]() for shares in (True, False)}
        self._summaries: list[dict[str, Any]] = []
        self._jobs_sent = 0

    def summaries(self) -> list[dict[str, Any]]:
        """Waits for one process to load the rewards. The supervisor bounds that wait."""
        while not self._summaries:
            self.advance()
        return self._summaries

    def submit(self, job: Job) -> None:
        """It starts when the pool next advances."""
        self._waiting[job.shares].append(job)

    @property
    def is_calling(self) -> bool:
        return any(process.jobs for process in self._processes)

    def advance(self, also_wake_on: int | None = None) -> None:
        """Waits a moment for news, and then finishes, times out and starts jobs."""
        self._hand_out()
        poll = select.poll()
        for process in self._processes:
            poll.register(process.socket, select.POLLIN | (select.POLLOUT if process.unsent else 0))
        if also_wake_on is not None:
            poll.register(also_wake_on, select.POLLIN)
        poll.poll(100)
        for index, process in enumerate(self._processes):
            ending = process.ending()  # first, so that its last answers are read
            for answer in process.exchange():
                self._take(process, answer)
            is_stuck = any(job.is_late(self._clock()) for job in process.jobs.values())
            if ending or is_stuck or (process.is_spent and not process.jobs):
                self._give_up(process, ending)
                self._processes[index] = _Process(self._python, self._setup)
        self._hand_out()

    def close(self) -> None:
        """Gives users' exit handlers a moment."""
        for process in self._processes:
            process.send(None)
        deadline = time.monotonic() + 3
        for process in self._processes:
            if process.is_ready:
                process.ending(max(0, deadline - time.monotonic()))
            process.kill()
        self._copies.cleanup()

    def _take(self, process: _Process, answer: dict[str, Any]) -> None:
        if "refusal" in answer:
            raise InputError(answer["refusal"])
        if not process.is_ready:
            process.is_ready = True
            self._summaries = self._summaries or answer["rewards"]
            self._refuse_other_code(answer["rewards"])
            return
        process.is_spent |= answer["failure"] == "process"
        job = process.jobs.pop(answer["id"])
        if following := job.done(answer):
            if process.is_spent:
                self._waiting[following.shares].appendleft(following)
            else:
                self._start(following, process)

    def _refuse_other_code(self, summaries: list[dict[str, Any]]) -> None:
        """Libraries and installed packages have no frozen copies."""
        for reference, first, now in zip(self._references, self._summaries, summaries, strict=True):
            if first["digest"] != now["digest"]:
                raise InputError(f"{reference} has changed since the run began.")

    def _give_up(self, process: _Process, ending: str | None) -> None:
        process.kill()
        if not process.is_ready:
            raise InputError(f"The process that loads the rewards, {self._python}, {ending}.")
        for job in process.jobs.values():
            if len(process.jobs) == 1:
                self._fail(job, ending or job.request["late"])
            else:  # each tries again alone, which shows the one at fault
                job.shares = False
                self._waiting[False].appendleft(job)

    def _hand_out(self) -> None:
        for shares, queue in self._waiting.items():
            while queue and (process := self._find_room(shares)):
                self._start(queue.popleft(), process)

    def _start(self, job: Job, process: _Process) -> None:
        job.began = self._clock()
        try:
            case = pickle.dumps(vars(job.case), protocol=4)
        except Exception as error:
            self._fail(job, f"could not be sent the row ({describe(error)})")
            return
        self._jobs_sent += 1
        process.jobs[self._jobs_sent] = job
        count = len(job.case.texts)
        process.send({"id": self._jobs_sent, "case": case, "count": count, **job.request})

    def _fail(self, job: Job, what: str) -> None:
        if following := job.fail(what, self._clock()):
            self._waiting[following.shares].appendleft(following)

    def _find_room(self, shares: bool) -> _Process | None:
        def has_room(process: _Process) -> bool:
            first = next(iter(process.jobs.values()), None)
            fits = first is None or (
                shares and first.shares and len(process.jobs) < MAX_ASYNC_CALLS
            )
            return process.is_ready and not process.is_spent and fits

        return min(filter(has_room, self._processes), key=lambda p: len(p.jobs), default=None)
