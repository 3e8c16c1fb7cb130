"""Answers OpenAI's chat completions from one episode."""

import asyncio
import hashlib
import json
import time
from typing import Any

from cohort.data.chats import change_text, with_system_prompt
from cohort.episodes.chat_request import ChatRequest, Json, read_request
from cohort.episodes.episode import Episode, Part, PromptTooLongError
from cohort.episodes.turn_reader import Message
from cohort.messages import Completion

MAX_EMPTY_TURNS = 100  # at an episode's limit


class ChatCompletions:
    """Answers the requests of one episode. A request that extends an earlier one and its answer
    extends that part's ids, and any other begins a new part. Requests take turns, since they share
    the episode's tokens. One that is at fault raises ValueError."""

    def __init__(self, episode: Episode, served_filters: dict[str, float] | None = None) -> None:
        self._episode = episode
        self._served_filters = served_filters
        self._turn = asyncio.Lock()
        self._has_ended = False
        self._empty_turns = 0
        self._calls = 0
        self._template_arguments: dict[int, Json] = {}  # by part

    @property
    def is_answering(self) -> bool:
        return self._turn.locked()

    async def end(self) -> None:
        """Waits for a turn that is being sampled, and refuses the requests behind it."""
        self._has_ended = True
        async with self._turn:
            pass

    async def answer(self, body: Json) -> Json:
        async with self._turn:
            if self._has_ended:
                raise ValueError("the episode has ended")
            return await self._answer(body)

    async def _answer(self, body: Json) -> Json:
        episode = self._episode
        thoughts_key = episode.policy.format.reader.thoughts_key
        request = read_request(
            body, thoughts_key, self._served_filters, episode.policy.with_pictures
        )
        request.messages = with_system_prompt(request.messages, episode.policy.system_prompt)
        await episode.policy.measure(request.messages)
        part = self._part_for(request)
        if part is None:
            return self._answer_at_limit(body)
        prompt_ids = part.tokens.prompt + part.tokens.ids
        tools = [] if request.max_calls == 0 else request.tools
        message, turn = await episode.sample(part, request.options, tools)
        prefill = request.messages[-1]["content"] if request.is_prefill else ""
        prefill = prefill if message["content"].startswith(prefill) else ""
        sampled = message["content"].removeprefix(prefill)
        for string in request.options.stop:  # the API leaves it out, though the ids keep it
            sampled = sampled.partition(string)[0]
        message["content"] = prefill + sampled
        if calls := message.get("tool_calls"):
            calls[:] = calls[: request.max_calls]
            part.calls += len(calls)
            for call in calls:
                call.setdefault("id", self._next_call_id())
        completion = _completion(body, message | {"content": sampled}, prompt_ids, turn)
        if body.get("logprobs"):
            texts = [part.format.decode([id]) for id in turn.ids]
            completion["choices"][0]["logprobs"] = {
                "content": [
                    {"token": text, "logprob": value, "bytes": None, "top_logprobs": []}
                    for text, value in zip(texts, turn.logprobs, strict=True)
                ]
            }
        return completion

    def _next_call_id(self) -> str:
        """Nine letters or digits, as Mistral's templates demand. They may get into a prompt, so a
        seed must repeat them."""
        self._calls += 1
        place = self._episode.group.group, self._episode.member, self._calls
        return hashlib.sha256(str(place).encode()).hexdigest()[:9]

    def _part_for(self, request: ChatRequest) -> Part | None:
        """Returns the part whose ids now end with the request, or None at the episode's limit."""
        episode = self._episode
        if episode.room <= 0:
            episode.cut_off()
        if episode.room <= 0 or not episode.has_turns_left:
            return None
        if request.must_call:
            episode.policy.format.start_of_call("", None)  # which raises before a part has begun
        part = next(
            (each for each in reversed(episode.parts) if self._extends(request, each)), None
        )
        if part is None:
            form = episode.policy.format.with_arguments(request.template_arguments)
            prompt = [*map(form.as_text, request.messages)]
            part = episode.begin(prompt, request.tools, form, request.is_prefill)
            self._template_arguments[part.tokens.part] = request.template_arguments
        elif not episode.append(part, request.messages[len(part.prompt + part.messages) :]):
            return None
        if request.must_call and not episode.start_call(part, request.tool_to_call):
            return None
        return part

    def _extends(self, request: ChatRequest, part: Part) -> bool:
        known, messages = part.prompt + part.messages, request.messages
        return (
            part.tools == request.tools
            and self._template_arguments[part.tokens.part] == request.template_arguments
            and known[-1]["role"] == "assistant"
            and len(messages) > len(known)
            and "assistant" not in (messages[len(known)]["role"], messages[-1]["role"])
            and all(_essence(a) == _essence(b) for a, b in zip(known, messages, strict=False))
        )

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
    return (
        message["role"],
        change_text(message, str.strip)["content"],
        [(c["name"], c["arguments"]) for c in calls],
    )
