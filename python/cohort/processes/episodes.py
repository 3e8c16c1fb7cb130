"""Users' tools, environments and agents, in the process that is their episodes' home."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import itertools
import math
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cohort.errors import InputError, describe
from cohort.lifetime import allow_more_open_files
from cohort.processes import own_random, states
from cohort.processes.jobs import Case, EpisodeJob, EpisodeKey, Setup, StateJob, verifiers_id
from cohort.processes.results import MAX_TRACEBACK, CallResult, to_json_value
from cohort.processes.reward import is_async
from cohort.processes.threads import Late, OwnThread, in_time
from cohort.processes.tools import Tool, as_tool, hooks_of, tools_of
from cohort.processes.verifiers import VerifiersEnvironment
from cohort.user_code import digest_of

MAX_TEXT = 1 << 20  # characters of a tool's result, an observation or a user's turn
CLOSE_TIMEOUT_S = 10

Load = Callable[[str], Callable[..., Any]]
CallOnThread = Callable[[Callable[[], Any], float], Awaitable[Any]]


@dataclass
class Station:
    """An environment, if the run has one, and the thread on which all its blocking code runs, so
    that an object which is bound to its thread, such as an SQLite connection, works. It serves one
    episode after another."""

    call_on_thread: CallOnThread
    environment: Any = None
    is_sound: bool = True  # none of its hooks has failed, and no call was late

    @functools.cached_property
    def tools(self) -> list[Tool]:
        """The environment's. Ask only once that is made."""
        return tools_of(self.environment)

    async def run(
        self, function: Any, timeout_s: float, /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Calls a blocking or an async function."""
        call = functools.partial(contextvars.copy_context().run, function, *arguments, **keywords)
        result = call() if is_async(function) else await self.call_on_thread(call, timeout_s)
        return await in_time(result, timeout_s) if inspect.isawaitable(result) else result

    async def make(self, factory: Any, seed: int, timeout_s: float) -> None:
        """All environments begin alike, and without using up an episode's random numbers."""
        own_random.current.set(own_random.seeded(seed, "environment"))
        self.environment = await self.run(factory, timeout_s)

    async def close(self) -> None:
        try:
            if "close" in hooks_of(self.environment):
                await self.run(self.environment.close, CLOSE_TIMEOUT_S)
        except (Exception, Late) as error:  # the others must still be closed
            cause = (
                f"it took over {CLOSE_TIMEOUT_S} seconds"
                if isinstance(error, Late)
                else describe(error)
            )
            print(f"Warning: an environment did not close ({cause}).", file=sys.stderr)


class Episodes:
    """The run's tools, environment or agent, and the state of the episodes in this process."""

    def __init__(self, setup: Setup, load: Load, on_main_thread: CallOnThread) -> None:
        self.references = setup.episode_references
        self.reference = next(iter(self.references), "")
        self.tools = [as_tool(load(reference), reference) for reference in setup.tools]
        if setup.agent:
            _turn_off_tracing()
        self.agent = load(setup.agent) if setup.agent else None
        self.verifiers = self.factory = None
        if name := verifiers_id(setup.environment):
            self.verifiers = VerifiersEnvironment(name, setup.environment_kwargs)
        elif setup.environment:
            self.factory = functools.partial(load(setup.environment), **setup.environment_kwargs)
        if self.references:
            allow_more_open_files()
        if self.agent:
            load("openai:AsyncOpenAI")
        self._own_threads = [OwnThread() for _ in range(setup.threads) if setup.threads > 1]
        threads: list[CallOnThread] = [thread.call for thread in self._own_threads]
        self._threads = itertools.cycle(threads or [on_main_thread])
        self._idle: list[Station] = []
        self._episodes: dict[EpisodeKey, Episode] = {}

    async def call(self, job: EpisodeJob, result: CallResult) -> Any:
        """Calls a method of Episode. With "forget", ends all episodes of the job's group."""
        key = job.episode
        if job.method == "forget":
            return await self._forget([each for each in self._episodes if each[0] == key[0]])
        if key not in self._episodes:
            station = self._idle.pop() if self._idle else Station(next(self._threads))
            self._episodes[key] = Episode(self, station, own_random.seeded(*job.seed))
        episode = self._episodes[key]
        episode.timeout_s = job.timeout_s
        own_random.current.set(episode.generators)  # for this call's task alone
        try:
            return await getattr(episode, job.method)(result, **job.arguments)
        except BaseException:
            episode.station.is_sound = False
            raise

    async def _forget(self, keys: list[EpisodeKey]) -> None:
        stations = self._idle + [self._episodes.pop(key).station for key in keys]
        # An environment cannot outlive its thread, which a late call has taken with it.
        lost = [thread.call for thread in self._own_threads if thread.has_been_replaced]
        is_kept = [each.is_sound and each.call_on_thread not in lost for each in stations]
        self._idle = [*itertools.compress(stations, is_kept)]
        await asyncio.gather(*(each.close() for each, kept in zip(stations, is_kept) if not kept))

    async def close(self) -> None:
        await self._forget([*self._episodes])
        idle, self._idle = self._idle, []
        await asyncio.gather(*(station.close() for station in idle))
        for thread in self._own_threads:
            thread.end()
        if self.verifiers:
            await self.verifiers.close()

    async def exchange_states(self, job: StateJob) -> list[str]:
        """Returns the state of each environment, or makes one environment for each of the job's."""
        texts = job.environments or []
        while len(self._idle) < len(texts) or not (self._idle or self._episodes):
            station = Station(next(self._threads))
            await station.make(self.factory, job.seed, job.timeout_s)
            self._idle.append(station)
        if not job.loads:
            stations = self._idle + [episode.station for episode in self._episodes.values()]
            made = [each for each in stations if each.environment is not None]
            return [
                states.to_text(await s.run(s.environment.state_dict, job.timeout_s)) for s in made
            ]

        self._idle, others = self._idle[: len(texts)], self._idle[len(texts) :]
        await asyncio.gather(*(station.close() for station in others))
        for station, text in zip([*self._idle], texts):
            load = station.environment.load_state_dict
            await station.run(load, job.timeout_s, states.from_text(text))
        return []

    def environments_of(self, cases: list[Case]) -> Sequence[Any] | None:
        keys = [case.episode for case in cases if case.episode]
        if not self.factory or not keys:
            return None
        if keys[0] not in self._episodes:
            return _LostEnvironments()
        return [self._episodes[key].station.environment for key in keys]


class _LostEnvironments(Sequence[Any]):
    """For a reward that is tried again in another process. It fails only if it uses them."""

    def __getitem__(self, index: Any) -> Any:
        raise RuntimeError("the group's environments were lost with their process")

    def __len__(self) -> int:
        return len(self[:])


class Episode:
    """The public methods are those that the player calls. Each gets the call's result first."""

    def __init__(self, code: Episodes, station: Station, generators: own_random.Generators) -> None:
        self.station = station
        self.generators = generators
        self.timeout_s = math.inf  # of the call in progress
        self._code = code
        self._is_overdue = asyncio.Event()

    async def make(self, _: CallResult, seed: int) -> None:
        """Makes the environment, unless an earlier episode has left one."""
        if self._code.verifiers:
            await self._run(self._code.verifiers.start)
        elif self._code.factory and self.station.environment is None:
            await self.station.make(self._code.factory, seed, self.timeout_s)

    async def describe(self, _: CallResult) -> dict[str, Any]:
        """Returns what the player must know before any episode, or {"refusal": why}."""
        environment, code = self.station.environment, self._code
        try:
            schemas = [tool.schema() for tool in code.tools + self.station.tools]
        except InputError as error:
            return {"refusal": str(error)}
        digests = [code.verifiers.digest] if code.verifiers else map(digest_of, code.references)
        return {
            "tools": schemas,
            "hooks": hooks_of(environment),
            "class": type(environment).__name__,
            "digest": "".join(digests),
        }

    async def list_tasks(self, _: CallResult, is_held_out: bool) -> list[str]:
        assert self._code.verifiers
        return self._code.verifiers.digests_of_tasks(is_held_out)

    async def reset(self, _: CallResult, row: dict[str, Any]) -> str | None:
        return _checked_text(await self._run(self.station.environment.reset, **row))

    async def use_tool(self, _: CallResult, name: str, arguments: Any) -> dict[str, Any]:
        """Returns the `text` for the model, any `items` of a list and any `parts` with images, or a
        `traceback`."""
        try:
            tools = self._code.tools + self.station.tools
            tool = next((tool for tool in tools if tool.name == name), None)
            if tool is None:
                raise ValueError(f"Tool {name} not found.")
            result = await self._run(tool.function, **arguments)
            text = _cut(tool.text_of(result))
            is_list = isinstance(result, list) and len(text) <= MAX_TEXT
            items = to_json_value(result) if is_list else None
            return {"text": text, "items": items, "parts": tool.parts_of(result)}
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            cause = traceback.format_exc(limit=-3)[:MAX_TRACEBACK]
            return {"text": _cut(str({"error": str(error)})), "traceback": cause}

    async def respond(self, _: CallResult, messages: list[Any]) -> str | None:
        return _checked_text(await self._run(self.station.environment.respond, messages))

    async def is_done(self, _: CallResult) -> bool:
        return bool(await self._run(self.station.environment.is_done))

    async def get_reward(self, result: CallResult) -> None:
        result.set_scores([await self._run(self.station.environment.get_reward)])

    async def run_agent(self, result: CallResult, row: Any, base_url: str, key: str) -> None:
        play = self._code.verifiers.play if self._code.verifiers else self._play_agent
        agent = asyncio.ensure_future(in_time(play(row, base_url, key), math.inf))
        overdue = asyncio.ensure_future(self._is_overdue.wait())
        try:
            await asyncio.wait([agent, overdue], return_when=asyncio.FIRST_COMPLETED)
            if not agent.done():
                return result.fail("made no request for rollout.tool_timeout_s", failure="process")
        finally:
            overdue.cancel()
            agent.cancel()
        reward = agent.result()
        if isinstance(reward, Mapping) and "score" not in reward:
            scores = [score for score in reward.values() if score is not None]
            total = reward["reward"] if "reward" in reward else sum(scores) if scores else None
            reward = {"score": total, **reward}
        return result.set_scores([reward])

    async def stop_agent(self, _: CallResult) -> None:
        self._is_overdue.set()

    async def _play_agent(self, row: Any, base_url: str, key: str) -> Any:
        import openai

        # The endpoint is plain HTTP on loopback, which needs no proxy and no certificates. The run
        # itself limits the wait for a turn.
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        options = {"http_client": http, "timeout": None, "max_retries": 0}
        thread = OwnThread()  # a blocking agent waits for the model, and so for all others
        try:
            async with openai.AsyncOpenAI(base_url=base_url, api_key=key, **options) as client:
                return await Station(thread.call).run(self._code.agent, math.inf, client, row)
        finally:
            thread.end()

    async def _run(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return await self.station.run(function, self.timeout_s, *arguments, **keywords)


def _turn_off_tracing() -> None:
    """OpenAI's Agents SDK would send every episode to OpenAI. A script has imported it already."""
    is_off = os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1") == "1"
    if is_off and (disable := getattr(sys.modules.get("agents"), "set_tracing_disabled", None)):
        disable(True)


def _checked_text(value: Any) -> str | None:
    if not isinstance(value, (str, type(None))):
        raise TypeError(f"it must return text or None, but it returned {value!r:.80}")
    return value and _cut(value)


def _cut(text: str) -> str:
    """Leaves just enough of a long text to show that it is over the limit, and makes it UTF-8."""
    return text[: MAX_TEXT + 1].encode(errors="replace").decode()
