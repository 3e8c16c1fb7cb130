"""A reward process, started by the pool. It calls rewards on its main thread, where `signal.alarm`
works.

The parent sends length-prefixed pickles: first the rewards to load, then jobs, and None to stop.
The process answers in lines of JSON. It is given either one blocking call or many async calls at a
time. The calls that an episode makes, such as of a tool, are async ones.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import inspect
import json
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Iterator
from typing import Any

from cohort.digests import digest_of_imports
from cohort.episodes.user_side import UserSide, references_of
from cohort.errors import InputError, describe
from cohort.frozen_sources import freeze_sources, mark_call_start
from cohort.lifetime import RunningClock, ignore_output_errors, leave_signals_to_the_supervisor
from cohort.rewards.function import Reward, RewardInput
from cohort.rewards.results import MAX_TRACEBACK, CallResult
from cohort.user_code import file_of, seed_user_code

OWN_PACKAGES = "cohort.rewards", "cohort.episodes", "concurrent.futures"


class RewardProcess:
    def __init__(self, parent: socket.socket) -> None:
        self._parent = parent
        self._pid = os.getpid()
        # One loop for the whole run, since async clients stay bound to their first loop.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self) -> None:
        """Loads the rewards, and runs jobs until told to stop. The event loop runs only while async
        calls are pending, and pauses whenever the parent sends a job."""
        setup = self._receive()
        sys.path += setup["folders"]
        references = [reward[0] for reward in setup["rewards"] if reward]
        files = map(file_of, references + references_of(**setup["episodes"]))
        freeze_sources(setup["copies"], [os.path.dirname(f) for f in files if f.endswith(".py")])
        own_modules = set(sys.modules)
        try:
            self._episodes = UserSide(**setup["episodes"])  # first, as it changes `random`
            self._rewards = [reward and Reward(*reward) for reward in setup["rewards"]]
        except InputError as error:
            self._send({"refusal": str(error)})
            return
        summaries = [reward and reward.summary() for reward in self._rewards]
        self._send({"rewards": summaries, "code": digest_of_imports(own_modules)})
        while True:
            if self._tasks:
                self._loop.add_reader(self._parent, self._loop.stop)
                self._loop.run_forever()
                self._loop.remove_reader(self._parent)
            job = self._receive()
            if job is None:
                return
            self._start(job)

    def _start(self, job: dict[str, Any]) -> None:
        """Makes a call. Answers when a blocking call returns, or schedules the answer of an async
        one."""
        reward = self._rewards[job["reward"]] if "reward" in job else None
        file = file_of(reward.reference if reward else self._episodes.reference)
        call_result = CallResult(job["count"])
        began = time.monotonic()

        def record(result: Any) -> None:
            if reward:
                call_result.set_scores([result] if reward.takes_one else result)
            else:
                call_result.value = result

        def answer() -> None:
            seconds = time.monotonic() - began
            self._send({"id": job["id"], "seconds": seconds, **vars(call_result)})

        async def finish(result: Awaitable[Any]) -> None:
            task = asyncio.ensure_future(_contain_exit(result))
            clock = RunningClock()
            while not task.done() and (left := job["timeout_s"] - clock()) > 0:
                await asyncio.wait([task], timeout=min(left, 0.25))
            if task.done():
                with _recording_errors(call_result, file):
                    record(task.result())
            else:
                task.cancel()
                call_result.fail(job["late"], failure="process")
            answer()

        with _recording_errors(call_result, file):
            mark_call_start()
            case = pickle.loads(job["case"])
            if reward:
                seed_user_code(*job["seed"])
                case["environments"] = self._episodes.environments_of(case["episodes"])
                result = reward.call(RewardInput(**case), call_result)
            else:
                result = self._episodes.call(job["method"], job["episode"], case, call_result)
            if inspect.isawaitable(result):
                task = self._loop.create_task(finish(result))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                return
            record(result)
        answer()

    def _receive(self) -> Any:
        """Returns the parent's next message, or None at the end. It needs no timeout, as this
        process dies with its parent."""
        size = int.from_bytes(self._read(8), "little")
        return pickle.loads(self._read(size)) if size else None

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (more := self._parent.recv(min(size - len(data), 1 << 20))):
            data += more
        return bytes(data)

    def _send(self, answer: dict[str, Any]) -> None:
        if os.getpid() != self._pid:  # a reward has forked, and its child has come back here
            os._exit(0)
        self._parent.sendall(json.dumps(answer).encode() + b"\n")


async def _contain_exit(result: Awaitable[Any]) -> Any:
    """Awaits `result`, turning SystemExit and KeyboardInterrupt, which would end the event loop,
    into ordinary errors."""
    try:
        return await result
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(describe(error)) from error


@contextlib.contextmanager
def _recording_errors(call_result: CallResult, file: str) -> Iterator[None]:
    """Records any exception as the call's failure, with cohort's own frames cut from the top of the
    traceback."""
    try:
        yield
    except BaseException as error:
        frames = error.__traceback__
        while (
            frames
            and frames.tb_next
            and frames.tb_frame.f_globals.get("__package__") in OWN_PACKAGES
        ):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        call_result.fail(f"raised {describe(error, file)}", text[-MAX_TRACEBACK:].rstrip())


def main() -> None:
    descriptor = int(sys.argv.pop())  # users' files may parse the arguments when they are imported
    os.set_inheritable(descriptor, False)
    leave_signals_to_the_supervisor()
    ignore_output_errors()
    faulthandler.enable()
    with contextlib.suppress(ConnectionError):  # the parent has gone, and has told why
        RewardProcess(socket.socket(fileno=descriptor)).serve()
