"""OpenAI's chat completions over one episode: what a request means, and how it is answered."""

import asyncio
import contextlib
import json
import time
from typing import Any

from cohort.data.chats import Chat, as_plain_text
from cohort.data.encoder import Tools
from cohort.data.rows import check_depth
from cohort.episodes.episode import Episode, Part, PromptTooLongError
from cohort.episodes.turn_format import Message
from cohort.messages import Completion, TurnOptions

MAX_MESSAGES = 10_000
MAX_TOOLS = 1000
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 100, 1000
MAX_EMPTY_TURNS = 100  # at an episode's limit
ROLES = "system", "developer", "user", "assistant", "tool"

Json = dict[str, Any]


class ChatCompletions:
    """Answers the requests of one episode. A request that extends an earlier one and its answer
    extends that part's ids, and any other begins a new part. Requests take turns, since they share
    the episode's tokens. One that is at fault raises ValueError."""

    def __init__(self, episode: Episode, is_training: bool) -> None:
        self._episode = episode
        self._is_training = is_training
        self._turn = asyncio.Lock()
        self._has_ended = False
        self._empty_turns = 0
        self._calls = 0

    @property
    def is_answering(self) -> bool:
        return self._turn.locked()

    async def end(self) -> None:
        """Waits for a turn that is being sampled, and refuses the requests behind it."""
        self._has_ended = True
        async with self._turn:
            pass

    async def answer(self, body: Any) -> Json:
        async with self._turn:
            if self._has_ended:
                raise ValueError("the episode has ended")
            return await self._answer(body)

    async def _answer(self, body: Any) -> Json:
        if not isinstance(body, dict):
            raise ValueError("the body must be a JSON object")
        check_depth(body, "the body")
        messages, tools = _read_messages(body.get("messages")), _read_tools(body.get("tools"))
        options = _read_options(body, self._is_training)
        part = self._part_for(messages, tools)
        if part is None:
            return self._answer_at_limit(body)
        prompt_ids = part.tokens.prompt + part.tokens.ids
        message, turn = await self._episode.sample(part, options)
        for string in options.stop:  # the API leaves it out, though the ids keep it
            message["content"] = message["content"].partition(string)[0]
        for call in message.get("tool_calls", []):
            self._calls += 1
            part.calls += 1
            call["id"] = f"call{self._calls:05}"
        return _completion(body, message, prompt_ids, turn)

    def _part_for(self, messages: Chat, tools: Tools) -> Part | None:
        """Returns the part whose ids now end with `messages`, or None at the episode's limit."""
        episode = self._episode
        if episode.room <= 0 or not episode.has_turns_left:
            return None
        for part in reversed(episode.parts):
            known = part.prompt + part.messages
            if (
                part.tools == tools
                and len(messages) > len(known)
                and messages[-1]["role"] != "assistant"  # which would be a prefill
                and all(_essence(a) == _essence(b) for a, b in zip(known, messages, strict=False))
            ):
                fits = episode.append(part, messages[len(known) :]) and episode.room > 0
                return part if fits else None
        return episode.begin(messages, tools)

    def _answer_at_limit(self, body: Json) -> Json:
        """Empty turns let an agent use up its tries, and give its reward. But it may not go on
        for ever."""
        self._empty_turns += 1
        if self._empty_turns > MAX_EMPTY_TURNS:
            limit = "max_completion_length" if self._episode.has_turns_left else "max_turns"
            raise PromptTooLongError(
                f"the episode has reached rollout.{limit}; end it when finish_reason is length"
            )
        return _completion(body, {"role": "assistant", "content": ""}, [], Completion())


def as_chunks(completion: Json, body: Json) -> list[Json]:
    """A finished answer as the events of a stream."""
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    head = {name: value for name, value in completion.items() if name not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    first = {name: value for name, value in choice.items() if name != "message"}
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    chunks = [
        head | {"choices": [first | {"delta": delta, "finish_reason": None}]},
        head | {"choices": [last]},
    ]
    match body:
        case {"stream_options": {"include_usage": True}}:
            chunks.append(head | {"choices": [], "usage": completion["usage"]})
    return chunks


def _completion(body: Json, message: Message, prompt_ids: list[int], turn: Completion) -> Json:
    reply: Json = {"role": "assistant", "content": message["content"]}
    if thinking := message.get("reasoning_content") or message.get("thinking"):
        reply["reasoning"] = reply["reasoning_content"] = thinking
    finish_reason = "stop" if turn.stopped else "length"
    if calls := message.get("tool_calls"):
        finish_reason = "tool_calls"
        reply["content"] = reply["content"] or None
        reply["tool_calls"] = [_with_text_arguments(call) for call in calls]
    choice = {"index": 0, "message": reply, "finish_reason": finish_reason, "logprobs": None}
    completion = {
        "id": f"chatcmpl-{time.time_ns()}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(body.get("model", "")),
        "choices": [choice],
        "usage": {
            "prompt_tokens": len(prompt_ids),
            "completion_tokens": len(turn.ids),
            "total_tokens": len(prompt_ids) + len(turn.ids),
        },
    }
    if body.get("return_token_ids"):  # vLLM's extension
        completion["prompt_token_ids"], choice["token_ids"] = prompt_ids, turn.ids
    return completion


def _with_text_arguments(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call["id"], "type": "function", "function": function}


def _essence(message: Message) -> Any:
    """What must be unchanged in a message that comes back. Clients drop thinking, and trim text."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), [(c["name"], c["arguments"]) for c in calls]


def _read_messages(messages: Any) -> Chat:
    """Returns a request's messages as chat templates take them."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise ValueError(f"messages must be a list of 1 to {MAX_MESSAGES:,}")
    chat: Chat = []
    names: dict[str, str] = {}  # of the tools, by their calls' ids
    for given in messages:
        if not isinstance(given, dict) or given.get("role") not in ROLES:
            raise ValueError(f"each message needs a role, which is one of {', '.join(ROLES)}")
        role = "system" if given["role"] == "developer" else given["role"]
        [message] = as_plain_text([{"role": role, "content": given.get("content")}])
        if not isinstance(message["content"], str):
            raise ValueError("a message's content must be text, or a list of text parts")
        if thinking := given.get("reasoning_content") or given.get("reasoning"):
            message["reasoning_content"] = str(thinking)
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                _read_call(c) for c in (calls if isinstance(calls, list) else [0])
            ]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if role == "tool":
            message["tool_call_id"] = call_id = str(given.get("tool_call_id"))
            message["name"] = names.get(call_id, str(given.get("name", "tool")))
        chat.append(message)
    return chat


def _read_call(call: Any) -> Json:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            with contextlib.suppress(
                ValueError, TypeError, RecursionError
            ):  # then it stays as it is
                parsed = {"arguments": json.loads(arguments)}
                check_depth(parsed, "a call")
                arguments = parsed["arguments"]
            function = {"name": name, "arguments": arguments}
            return {"id": str(call.get("id")), "type": "function", "function": function}
    raise ValueError("tool_calls must be a list, each with a function's name and arguments")


def _read_tools(tools: Any) -> Tools:
    def is_function(tool: Any) -> bool:
        match tool:
            case {"function": {"name": str()}}:
                return True
        return False

    tools = tools or []
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS or not all(map(is_function, tools)):
        shape = '{"type": "function", "function": {"name": ...}}'
        raise ValueError(f"tools must be a list of up to {MAX_TOOLS}, each like {shape}")
    return tools


def _read_options(body: Json, is_training: bool) -> TurnOptions:
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1")
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError("max_tokens must be a whole number above 0")
    stop = body.get("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if len(stop) > MAX_STOP_STRINGS or not all(
        isinstance(string, str) and 0 < len(string) <= MAX_STOP_LENGTH for string in stop
    ):
        raise ValueError(
            f"stop must be up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
        )
    # The loss needs tokens from the distribution that the run has set.
    temperature = None if is_training else body.get("temperature")
    if temperature is None:
        return TurnOptions(max_tokens, stop)
    if not isinstance(temperature, (int, float)) or not 0 <= temperature <= 1000:
        raise ValueError("temperature must be a number from 0 to 1000")
    return TurnOptions(max_tokens, stop, float(temperature) if temperature >= 0.001 else 0.0)
