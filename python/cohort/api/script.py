"""Makes the script one of a run's reward processes, so that its objects run where they live.

Blocking calls run on the thread that waits for the run. Coroutines run on a thread of their own, as
in TRL, since a notebook's main thread has an event loop already.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from cohort.api.rows import ServedRows, copy_of_containers
from cohort.digests import digest_of_parts
from cohort.processes import own_random
from cohort.processes.jobs import (
    SCRIPT,
    SCRIPT_ADDRESS,
    EpisodeJob,
    Job,
    Loaded,
    LossJob,
    RewardJob,
    Row,
    RowsJob,
    ScriptRow,
    Setup,
    is_of_script,
)
from cohort.processes.results import CallResult
from cohort.processes.server import Server
from cohort.processes.threads import MainThread
from cohort.user_code import name_of, owner_of

MAX_DIGESTED_ITEMS = 1000  # of one list or dict

# By a function's digest after a run, the one that it had before. What a run changes, such as a
# count of calls, does not make it another function.
_digests_before: dict[str, str] = {}


class Script(Server):
    """The script's objects, and the references by which a config names them. With `is_trls`, an
    error in one of them is raised by the call that waits for the run, and nothing reseeds the
    script's random numbers."""

    def __init__(self, is_trls: bool = False) -> None:
        super().__init__(MainThread(Exception))
        self.rows: dict[bool, ServedRows] = {}  # by whether they are held out
        self._is_trls = is_trls
        self._functions: dict[str, Callable[..., Any]] = {}
        self._digests: list[tuple[Any, str]] = []

    def add_function(self, key: str, function: Any, wrapper: Any = None) -> str:
        """Returns its reference. The run calls `wrapper` in its place, if there is one."""
        digest = _digest_of(function)
        digest = _digests_before.get(digest, digest)
        self._digests.append((function, digest))
        reference = f"{SCRIPT}:{key}@{digest}"
        self._functions[reference] = wrapper or function
        return reference

    def add_rows(self, key: str, rows: ServedRows) -> str:
        self.rows[rows.is_held_out] = rows
        return f"{SCRIPT}:{key}@{rows.digest()}"

    @contextlib.contextmanager
    def listening(self) -> Iterator[dict[str, str]]:
        """Takes the connections of a run's text workers. Gives the variable that leads here."""
        if not self._functions and not self.rows:
            yield {}
            return
        with tempfile.TemporaryDirectory() as folder:  # which only this user can enter
            handle = os.open(folder, os.O_PATH)
            address = f"/proc/{os.getpid()}/fd/{handle}/jobs"  # a socket's path must be short
            starting = asyncio.start_unix_server(self.serve, address)
            server = asyncio.run_coroutine_threadsafe(starting, _loop()).result(60)
            try:
                yield {SCRIPT_ADDRESS: address}
            finally:
                _loop().call_soon_threadsafe(server.close)
                os.close(handle)
                _digests_before.update((_digest_of(each), was) for each, was in self._digests)
                self._close_environments()
                own_random.uninstall()

    def _close_environments(self) -> None:
        """Each has a deadline. The calls that an interrupted run has left are not made."""
        self.main_thread = main_thread = MainThread(Exception)
        closing = asyncio.run_coroutine_threadsafe(self.close(), _loop())
        closing.add_done_callback(lambda _: main_thread.calls.put(lambda: None))
        while not closing.done():
            main_thread.run_next()

    def load(self, setup: Setup) -> Loaded:
        if setup.episode_references:
            own_random.install()
        return super().load(setup)

    async def call_in_episode(self, function: Callable[[], Any], timeout_s: float) -> Any:
        generators = own_random.current.get()
        lent = functools.partial(own_random.call_with, generators, function)
        return await super().call_in_episode(lent, timeout_s)

    def function(self, reference: str) -> Callable[..., Any]:
        return (
            self._functions[reference] if is_of_script(reference) else super().function(reference)
        )

    def row_for_user(self, row: Row) -> Row:
        if not isinstance(row, ScriptRow):
            return super().row_for_user(row)
        is_held_out, key = row.key
        own: Row = copy_of_containers(self.rows[is_held_out].own(key))
        return own

    def begin_call(self, job: RewardJob | LossJob) -> None:
        if not self._is_trls:
            super().begin_call(job)

    async def work_on(self, job: Job, result: CallResult) -> None:
        if isinstance(job, RowsJob):
            method = getattr(self.rows[job.is_held_out], job.method)
            result.value = await self.main_thread.call(functools.partial(method, **job.arguments))
            return
        await super().work_on(job, result)
        if self._is_trls and result.faults and not isinstance(job, EpisodeJob):
            raise ValueError(f"{job.subject} {result.faults[0][2]}.")

    async def await_reward(self, awaitable: Awaitable[Any], job: RewardJob) -> Any:
        return await awaitable  # the text worker keeps the time

    async def on_error(self, error: BaseException, file: str, result: CallResult) -> None:
        if isinstance(error, Exception) and not self._is_trls:
            await super().on_error(error, file, result)
            return

        def raise_it() -> None:
            raise error

        self.main_thread.calls.put(raise_it)
        await asyncio.get_running_loop().create_future()  # no answer, as the run is about to stop


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all runs, since async clients stay bound to their first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cohort", daemon=True).start()
    return loop


def distinct(names: list[str]) -> list[str]:
    """Numbers the names that repeat, such as those of lambdas."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name}_{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]


def _digest_of(function: Any) -> str:
    """Tells functions apart for a run's default folder, for `compare`, and for the warning that one
    has changed. It covers their instructions, since a notebook or a prompt may keep no source, and
    the plain values and the neighbouring functions that they use."""
    seen: dict[int, Any] = {}  # which keeps them alive, and so their ids apart

    def facts_of(value: Any) -> object:
        if isinstance(value, (str, int, float)):
            return value
        if isinstance(value, (tuple, list, dict, set, frozenset)) and id(value) not in seen:
            seen[id(value)] = value
            items = value.items() if isinstance(value, dict) else value
            facts = [*map(facts_of, items)] if len(value) <= MAX_DIGESTED_ITEMS else []
            return facts if isinstance(value, (tuple, list)) else sorted(map(repr, facts))
        if inspect.iscode(value):
            return value.co_code, value.co_names, facts_of(value.co_consts)
        if isinstance(value, functools.partial):
            return facts_of((value.func, *value.args, *value.keywords.values()))
        if not inspect.isfunction(value) or id(value) in seen or value.__module__ != module:
            return None
        seen[id(value)] = value
        used = inspect.getclosurevars(value)
        variables = tuple(v for _, v in sorted({**used.globals, **used.nonlocals}.items()))
        return facts_of((value.__code__, value.__defaults__, variables))

    module = getattr(getattr(function, "func", function), "__module__", None)
    owner = owner_of(function)
    kind = owner if inspect.isclass(owner) else type(owner)
    members = (*getattr(owner, "__dict__", {}).values(), *vars(kind).values())
    return digest_of_parts([name_of(function), facts_of((function, *members))])
