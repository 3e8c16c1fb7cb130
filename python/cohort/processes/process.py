"""The text worker's side of one process that runs users' code."""

import asyncio
import contextlib
import itertools
import json
import math
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

import cohort
from cohort.errors import InputError, ServiceError, describe
from cohort.lifetime import ProcessGroupGuard
from cohort.processes.jobs import (
    EpisodeJob,
    Job,
    Loaded,
    Place,
    Setup,
    count_of,
    read_frame,
    request_frame,
)
from cohort.processes.results import CallResult

MAX_ASYNC_CALLS = 256
MAX_EPISODES = 256  # being played, unless a single group has more
SETUP_TIMEOUT_S = 600
# Extra time for a process to end an overdue call by itself. It takes longer among episodes.
GRACE_S, EPISODE_GRACE_S = 1.0, 5.0

# The current folder is not on the path, where a user's random.py would hide the library's.
# The package is loaded by its file: reward_python lacks it, and must not see what lies beside it.
_BOOTSTRAP = f"""
import importlib.util, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("cohort", {cohort.__file__!a})
sys.modules["cohort"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["cohort"])
import cohort.processes.child
cohort.processes.child.main()
"""


@dataclass
class _Call:
    job: Job
    began: float
    result: asyncio.Future[CallResult | None]


class Process:
    """A socket to a process, and the work that the pool has given it."""

    def __init__(self, connection: socket.socket, setup: Setup, clock: Callable[[], float]) -> None:
        """Sends the setup at once, so that the process loads it while the text worker is busy."""
        self.setup = setup
        self.is_ready = False
        self.needs_restart = False  # a cancelled call may have left threads or programs behind
        self.loss: str | None = None  # why it has gone, once it has
        self.seats: list[bool] = []  # for each job or chain that it has taken, whether that shares
        self.waiting: list[bool] = []  # the same for those that wait for it as their home
        self.episodes = 0  # whose home it is
        self.playing = 0  # those of them that have not ended
        self.most_episodes = 0  # at once, and so the number of its environments
        self.calls: dict[int, _Call] = {}  # oldest first
        self._answered_at = 0.0
        self._numbers = itertools.count()
        self._clock = clock
        self._connection = connection
        self._writer: asyncio.StreamWriter | None = None
        connection.settimeout(SETUP_TIMEOUT_S)
        with contextlib.suppress(OSError):  # it has ended, which its watcher will find
            connection.sendall(request_frame(setup))

    async def listen(self, on_loaded: Callable[[Loaded], None]) -> None:
        """Hands the answers to their calls, until the process closes its socket."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        while frame := await read_frame(reader):
            if self.is_ready:
                number, fields = json.loads(frame)
                self._take_answer(self.calls.pop(number), CallResult(**fields))
            else:
                self.is_ready = True
                on_loaded(Loaded(**json.loads(frame)))

    def _take_answer(self, call: _Call, result: CallResult) -> None:
        self._answered_at = self._clock()
        if not call.result.cancelled():
            call.result.set_result(result)

    async def call(self, job: Job) -> CallResult | None:
        """Returns None if the process is lost among several calls, any of which may be at fault."""
        assert self._writer
        number = next(self._numbers)
        try:
            self._writer.write(request_frame((number, job)))
        except Exception as error:
            return failure_of(job, f"could not be sent the row ({describe(error)})")
        self.calls[number] = _Call(job, self._clock(), asyncio.get_running_loop().create_future())
        return await self.calls[number].result

    def disconnect(self) -> None:
        (self._writer or self._connection).close()

    def has_room_for(self, can_share: bool) -> bool:
        raise NotImplementedError

    def has_room_for_episodes(self, count: int) -> bool:
        raise NotImplementedError


def failure_of(job: Job, what: str, seconds: float = 0) -> CallResult:
    """The result of a job that has failed with its process."""
    result = CallResult.for_count(count_of(job))
    result.fail(what, failure="process")
    result.seconds = seconds
    return result


class Child(Process):
    """A reward process. It runs either one blocking call or many async calls at a time. A blocking
    call waits until no episode is being played there, so that it holds none up, and takes none with
    it if it hangs."""

    def __init__(
        self,
        python: str,
        place: Place,
        setup: Setup,
        clock: Callable[[], float],
        output: int,
        max_async_calls: int = MAX_ASYNC_CALLS,
    ) -> None:
        self.max_async_calls = max_async_calls
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    # The place is for `ps`, and for the memory that `cohort check` measures.
                    [python, "-c", _BOOTSTRAP, str(theirs.fileno()), place],
                    pass_fds=[theirs.fileno()],
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            except OSError as error:
                raise InputError(
                    f"reward_python is {python}, which does not start ({error.strerror})."
                ) from error
        self._guard = ProcessGroupGuard(self._process.pid)
        super().__init__(ours, setup, clock)

    def _take_answer(self, call: _Call, result: CallResult) -> None:
        self.needs_restart |= result.failure == "process"
        super()._take_answer(call, result)

    def has_room_for(self, can_share: bool) -> bool:
        if can_share:
            return self.is_ready and all(self.seats[:1])
        return self.is_ready and not self.seats and not self.playing

    def has_room_for_episodes(self, count: int) -> bool:
        fits = self.playing == 0 or self.playing + count <= MAX_EPISODES
        return fits and not self.needs_restart and all(self.seats + self.waiting)

    @property
    def exit_reason(self) -> str | None:
        status = self._process.poll()
        if status is None or status >= 0:
            return None if status is None else f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    @property
    def is_stuck(self) -> bool:
        """Calls take turns, so their time runs from the last call or answer."""
        limited = [call for call in self.calls.values() if call.job.timeout_s < math.inf]
        if not limited:
            return False
        grace_s = (EPISODE_GRACE_S if self.episodes else GRACE_S) * all(self.seats[:1])
        silent_s = self._clock() - max(limited[-1].began, self._answered_at)
        return silent_s > max(call.job.timeout_s for call in limited) + grace_s

    @property
    def is_spent(self) -> bool:
        """Whether it needs a restart, and is idle."""
        is_busy = self.seats or self.waiting or self.episodes
        return self.is_ready and self.needs_restart and not is_busy

    def ask_to_exit(self) -> None:
        if self._writer:
            self._writer.write(request_frame(None))

    def kill(self) -> None:
        """Kills the process and all that it started, and fails its calls. The guard's shell is in
        the same process group, which keeps the group's id from being reused before this."""
        exit_reason = self.exit_reason
        self.loss = f"lost its process, which {exit_reason or 'was stuck in a call'}"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self.disconnect()
        self._guard.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        calls, self.calls = self.calls.values(), {}
        for call in calls:
            what = self.loss if isinstance(call.job, EpisodeJob) else exit_reason or call.job.late
            is_known = isinstance(call.job, EpisodeJob) or len(calls) == 1
            result = failure_of(call.job, what, self._clock() - call.began) if is_known else None
            if not call.result.cancelled():
                call.result.set_result(result)


class ScriptProcess(Process):
    """The script that started the run. It makes blocking calls one after the other on its main
    thread, beside any number of async ones. It cannot be replaced."""

    def __init__(self, address: str | None, setup: Setup, clock: Callable[[], float]) -> None:
        if not address:
            raise InputError(
                "The config names objects of the script that made it, as <script>:NAME. Run that "
                "script, or name files in their place."
            )
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        super().__init__(connection, setup, clock)

    def has_room_for(self, can_share: bool) -> bool:
        return self.is_ready and (can_share or all(self.seats))

    def has_room_for_episodes(self, count: int) -> bool:
        return True  # its rewards may wait for all episodes of a batch

    def check_deadline(self) -> None:
        """A call's time runs from the last answer, as until then it may have waited its turn."""
        now = self._clock()
        oldest = next((c for c in self.calls.values() if c.job.timeout_s < math.inf), None)
        if not oldest:
            return
        grace_s = EPISODE_GRACE_S if isinstance(oldest.job, EpisodeJob) else 0
        if now - max(oldest.began, self._answered_at) > oldest.job.timeout_s + grace_s:
            raise ServiceError(
                f"{oldest.job.subject} {oldest.job.late}. It runs in the script, so the run "
                "stops. One that is named as file.py:name runs in a process that can be replaced."
            )
