"""Users' tools, environments and agents, in a reward process. The player calls them by `call`."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cohort.episodes import own_random
from cohort.errors import InputError, describe
from cohort.lifetime import allow_more_open_files
from cohort.rewards.results import MAX_TRACEBACK, CallResult, to_json_value
from cohort.user_code import digest_of, load_function

MAX_TEXT = 1 << 20  # characters of a tool's result, an observation or a user's turn
MAX_THREADS = 1024  # for users' own asyncio.to_thread
HOOKS = "reset", "get_reward", "is_done", "respond"  # the public methods that are not tools
VERL_TOOLS = "verl.tools.function_tool"

Key = tuple[int, int]  # an episode's group and member


def references_of(tools: list[str], environment: str | None, agent: str | None) -> list[str]:
    return [reference for reference in (environment, agent, *tools) if reference]


class Tool:
    """A function that the model may call, as TRL has it, or as verl does if it is verl's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        registry = getattr(sys.modules.get(VERL_TOOLS), "FUNCTION_TOOL_REGISTRY", {})
        self._in_verl = next((tool for tool in registry.values() if tool.fn is function), None)
        self.name: str = self._in_verl.name if self._in_verl else function.__name__

    def schema(self) -> Any:
        from transformers.utils import get_json_schema

        if self._in_verl:
            return self._in_verl.tool_schema.model_dump(exclude_unset=True, exclude_none=True)
        try:
            return get_json_schema(self.function)
        except Exception as error:
            raise InputError(
                f"The tool {self.name} needs type hints, and a docstring that has each argument "
                f"under Args: ({describe(error)}). An environment's other methods begin with _."
            ) from error

    def text_of(self, result: Any) -> str:
        if self._in_verl:
            return sys.modules[VERL_TOOLS].normalize_function_tool_return(result)[0].text or ""
        is_parts = isinstance(result, list) and result and all(map(_is_text_part, result))
        return "".join(part["text"] for part in result) if is_parts else str(result)


class ListResult(str):
    """The text of a result that was a list. As in TRL, rewards get the list itself."""

    items: list[Any]


class UserSide:
    """The run's tools, environment or agent, and the state of the episodes in this process."""

    def __init__(self, tools: list[str], environment: str | None, agent: str | None) -> None:
        self.references = references_of(tools, environment, agent)
        if self.references:
            own_random.install()
            _ignore_alarms_in_threads()
            allow_more_open_files()
            asyncio.get_event_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        self.reference = next(iter(self.references), "")
        self.tools = [_load_tool(reference) for reference in tools]
        self.factory = load_function(environment) if environment else None
        self.agent = load_function(agent) if agent else None
        if agent:
            load_function("openai:AsyncOpenAI")
        self._episodes: dict[Key, _Episode] = {}

    async def call(
        self, method: str, key: Key, arguments: dict[str, Any], result: CallResult
    ) -> Any:
        """Calls a method of _Episode. With "forget", drops all episodes of the key's group."""
        if method == "forget":
            self._episodes = {k: each for k, each in self._episodes.items() if k[0] != key[0]}
            return None
        if key not in self._episodes:
            self._episodes[key] = _Episode(self, own_random.seeded(*arguments.pop("seed")))
        episode = self._episodes[key]
        own_random.current.set(episode.generators)  # for this call's task alone
        return await getattr(episode, method)(result, **arguments)

    def environments_of(self, episodes: list[dict[str, Any]] | None) -> Sequence[Any] | None:
        """The environments of a RewardInput's episodes."""
        if not self.factory or episodes is None:
            return None
        if episodes[0]["key"] not in self._episodes:
            return _LostEnvironments()
        return [self._episodes[episode["key"]].environment for episode in episodes]


class _LostEnvironments(Sequence[Any]):
    """For a reward that is tried again in another process. It fails only if it uses them."""

    def __getitem__(self, index: Any) -> Any:
        raise RuntimeError("the group's environments were lost with their process")

    def __len__(self) -> int:
        return len(self[:])


class _Episode:
    """One episode's environment and tools. Its blocking code all runs on one thread of its own, so
    that an object which is bound to its thread, such as an SQLite connection, works.

    The public methods are those that the player calls. Each gets the call's result first.
    """

    def __init__(self, code: UserSide, generators: own_random.Generators) -> None:
        self.generators = generators
        self.environment: Any = None
        self._code = code
        self._tools = list(code.tools)
        self._thread = ThreadPoolExecutor(1)
        self._is_overdue = asyncio.Event()

    async def describe(self, _: CallResult) -> dict[str, Any]:
        """Returns what the player must know before any episode, or {"refusal": why}."""
        try:
            await self._make_environment()
            schemas = [tool.schema() for tool in self._tools]
        except InputError as error:
            return {"refusal": str(error)}
        return {
            "tools": schemas,
            "hooks": [name for name in HOOKS if callable(getattr(self.environment, name, None))],
            "class": type(self.environment).__name__,
            "digest": "".join(map(digest_of, self._code.references)),
        }

    async def reset(self, _: CallResult, row: dict[str, Any]) -> str | None:
        await self._make_environment()
        return _checked_text(await self._run(self.environment.reset, **row))

    async def use_tool(self, _: CallResult, name: str, arguments: Any) -> dict[str, Any]:
        """Returns the `text` for the model, and any `items` of a list, or a `traceback`."""
        try:
            tool = next((tool for tool in self._tools if tool.name == name), None)
            if tool is None:
                raise ValueError(f"Tool {name} not found.")
            result = await self._run(tool.function, **arguments)
            text = _cut(tool.text_of(result))
            is_list = isinstance(result, list) and len(text) <= MAX_TEXT
            return {"text": text, "items": to_json_value(result) if is_list else None}
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            cause = traceback.format_exc(limit=-3)[:MAX_TRACEBACK]
            return {"text": _cut(str({"error": str(error)})), "traceback": cause}

    async def respond(self, _: CallResult, messages: list[Any]) -> str | None:
        return _checked_text(await self._run(self.environment.respond, messages))

    async def is_done(self, _: CallResult) -> bool:
        return bool(await self._run(self.environment.is_done))

    async def get_reward(self, result: CallResult) -> None:
        result.set_scores([await self._run(self.environment.get_reward)])

    async def run_agent(self, result: CallResult, row: Any, base_url: str, key: str) -> None:
        agent = asyncio.ensure_future(self._agent(row, base_url, key))
        overdue = asyncio.ensure_future(self._is_overdue.wait())
        await asyncio.wait([agent, overdue], return_when=asyncio.FIRST_COMPLETED)
        overdue.cancel()
        if agent.cancel():
            result.fail("made no request for rollout.tool_timeout_s", failure="process")
        elif isinstance(reward := agent.result(), Mapping):
            scores = [score for score in reward.values() if score is not None]
            result.set_scores([{"score": sum(scores) if scores else None, **reward}])
        else:
            result.set_scores([reward])

    async def stop_agent(self, _: CallResult) -> None:
        self._is_overdue.set()

    async def _agent(self, row: Any, base_url: str, key: str) -> Any:
        import openai

        # The endpoint is plain HTTP on loopback, which needs no proxy and no certificates. The run
        # itself limits the wait for a turn.
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        options = {"http_client": http, "timeout": None, "max_retries": 0}
        async with openai.AsyncOpenAI(base_url=base_url, api_key=key, **options) as client:
            try:
                return await self._run(self._code.agent, client, row)
            except (SystemExit, KeyboardInterrupt) as error:  # which would end the event loop
                raise RuntimeError(describe(error)) from error

    async def _make_environment(self) -> None:
        if self._code.factory:
            self.environment = await self._run(self._code.factory)
            members = inspect.getmembers(type(self.environment), inspect.isfunction)
            names = [name for name, _ in members if name not in HOOKS and not name.startswith("_")]
            self._tools += [Tool(getattr(self.environment, name)) for name in names]

    async def _run(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a blocking or an async function."""
        call = functools.partial(contextvars.copy_context().run, function, *arguments, **keywords)
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, call)
        except asyncio.CancelledError:
            self._thread = ThreadPoolExecutor(1)  # the old one is still inside the call
            raise
        return await result if inspect.isawaitable(result) else result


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


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and "text" in part


def _load_tool(reference: str) -> Tool:
    function = load_function(reference)
    if inspect.isclass(function) or not hasattr(function, "__name__"):
        raise InputError(
            f"{reference} must be a function. A class whose methods are tools goes in "
            "rollout.environment."
        )
    return Tool(function)


def _checked_text(value: Any) -> str | None:
    if not isinstance(value, (str, type(None))):
        raise TypeError(f"it must return text or None, but it returned {value!r:.80}")
    return value and _cut(value)


def _cut(text: str) -> str:
    """Leaves just enough of a long text to show that it is over the limit, and makes it UTF-8."""
    return text[: MAX_TEXT + 1].encode(errors="replace").decode()
