"""A reward process, which the pool starts. Its event loop runs on the main thread too, and pauses
for each blocking call."""

from __future__ import annotations

import asyncio
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cohort.digests import digest_of_imports
from cohort.lifetime import ignore_output_errors, leave_signals_to_the_supervisor
from cohort.processes import own_random
from cohort.processes.frozen_sources import freeze_sources, mark_call_start
from cohort.processes.jobs import Job, Loaded, Setup
from cohort.processes.results import CallResult
from cohort.processes.server import Server
from cohort.processes.threads import MainThread
from cohort.user_code import file_of

MAX_THREADS = 1024  # for users' own asyncio.to_thread


class ChildServer(Server):
    def load(self, setup: Setup) -> Loaded:
        sys.path += setup.folders
        rewards = [reference for reference, _ in setup.rewards.values()]
        loss = [setup.loss.function] if setup.loss else []
        files = map(file_of, rewards + loss + setup.episode_references)
        freeze_sources(setup.copies, [os.path.dirname(f) for f in files if f.endswith(".py")])
        own_modules = set(sys.modules)
        if setup.episode_references:
            own_random.install()
            _ignore_alarms_in_threads()
            asyncio.get_event_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        if setup.loss:
            os.environ["OMP_NUM_THREADS"] = (
                "1"  # its tensors are small, and the ranks need the cores
            )
        loaded = super().load(setup)
        loaded.code_digest = digest_of_imports(own_modules)
        return loaded

    async def work_on(self, job: Job, result: CallResult) -> None:
        mark_call_start()
        await super().work_on(job, result)


def _ignore_alarms_in_threads() -> None:
    """Tools that were written for a main thread often limit their time with SIGALRM. On another,
    setting its handler raises, and the signal ends the process. There they now do nothing, and
    rollout.tool_timeout_s is the limit."""

    def on_main_thread(function: Callable[..., Any], otherwise: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            is_main = threading.current_thread() is threading.main_thread()
            return function(*arguments) if is_main else otherwise

        return call

    signal.signal = on_main_thread(signal.signal, signal.SIG_DFL)
    signal.alarm = on_main_thread(signal.alarm, 0)
    signal.setitimer = on_main_thread(signal.setitimer, (0.0, 0.0))


def main() -> None:
    descriptor = int(sys.argv[1])
    del sys.argv[1:]  # users' files may parse the arguments when they are imported
    os.set_inheritable(descriptor, False)
    leave_signals_to_the_supervisor()
    ignore_output_errors()
    faulthandler.enable()
    # One loop for the whole run, since async clients stay bound to their first loop.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    main_thread = MainThread(BaseException, wake=loop.stop)

    async def serve() -> None:
        streams = await asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor))
        server = ChildServer(main_thread)
        await server.serve(*streams)
        await server.close()

    serving = loop.create_task(serve())
    serving.add_done_callback(lambda _: loop.stop())
    while not serving.done():
        loop.run_forever()
        while not main_thread.calls.empty():
            main_thread.run_next()
    serving.result()
