"""What a request for a chat completion asks for. Each field is honoured, or is refused if it would
change the answer. Whatever is at fault raises ValueError."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cohort.data.chats import Chat, as_plain_text, pictures_of
from cohort.data.encoder import Tools
from cohort.data.rows import check_depth
from cohort.episodes.call_forms import Call, call_of
from cohort.images.parts import check_count
from cohort.messages import TurnOptions

MAX_MESSAGES = 10_000
MAX_TOOLS = 1000
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 100, 1000
ROLES = "system", "developer", "user", "assistant", "tool"

HONOURED = """messages tools tool_choice parallel_tool_calls max_tokens max_completion_tokens stop
logprobs stream stream_options return_token_ids chat_template_kwargs reasoning_effort
continue_final_message add_generation_prompt temperature seed""".split()
WITHOUT_EFFECT = """model user metadata store service_tier safety_identifier prompt_cache_key
prompt_cache_retention prediction verbosity""".split()
# The one value that each of these may have. Training has the run's own sampling instead.
SAMPLING = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
FILTERS = "top_p", "top_k", "min_p"
FIXED = {"n": 1, "top_logprobs": 0, "response_format": {"type": "text"}, "modalities": ["text"]}

NOT_FOR_THE_TEMPLATE = """chat_template conversation messages tools tokenize add_generation_prompt
continue_final_message""".split()

Json = dict[str, Any]


@dataclass
class ChatRequest:
    messages: Chat
    tools: Tools
    options: TurnOptions
    template_arguments: Json
    is_prefill: bool
    max_calls: int | None  # in the answer
    must_call: bool
    tool_to_call: str | None


def read_request(
    body: Json,
    thoughts_key: str,
    served_filters: dict[str, float] | None,
    with_pictures: Callable[[Chat], Chat] = list,
) -> ChatRequest:
    """`served_filters` are those with which `cohort serve` samples, and None in training."""
    _refuse_the_rest(body, served_filters)
    messages, tools = (
        _read_messages(body.get("messages"), thoughts_key, with_pictures),
        _read_tools(body.get("tools")),
    )
    arguments = body.get("chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise ValueError("chat_template_kwargs must be an object")
    if own := arguments.keys() & NOT_FOR_THE_TEMPLATE:
        raise ValueError(f"chat_template_kwargs cannot set {min(own)}")
    if effort := body.get("reasoning_effort"):
        arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | arguments
    is_prefill = bool(body.get("continue_final_message"))
    if body.get("add_generation_prompt") is False and not is_prefill:
        raise ValueError("add_generation_prompt may be false only with continue_final_message")
    if is_prefill and messages[-1]["role"] != "assistant":
        raise ValueError("continue_final_message needs a last message of the assistant's")

    names = [tool["function"]["name"] for tool in tools]
    max_calls = 1 if body.get("parallel_tool_calls") is False else None
    name: str | None = None
    match choice := body.get("tool_choice") or "auto":
        case "none":
            max_calls = 0
        case {"function": {"name": str(name)}} if name in names:
            pass
        case _ if choice not in ("auto", "required"):
            raise ValueError("tool_choice must be auto, none, required, or one of the tools")
    must_call = choice not in ("auto", "none")
    if must_call and not tools:
        raise ValueError("tool_choice requires a call, but there are no tools")
    options = _read_options(body, is_training=served_filters is None)
    return ChatRequest(messages, tools, options, arguments, is_prefill, max_calls, must_call, name)


def _refuse_the_rest(body: Json, served_filters: dict[str, float] | None) -> None:
    for name, value in body.items():
        if value in (None, [], {}) or name in HONOURED or name in WITHOUT_EFFECT:
            continue
        if name in FILTERS:
            # vLLM's clients turn top_k off with -1.
            if served_filters is not None and served_filters[name] != (0 if value == -1 else value):
                raise ValueError(
                    f"{name} must be {served_filters[name]:g}; for another, start the server with "
                    f"rollout.{name}={value!s:.40}"
                )
        elif name not in FIXED | SAMPLING:
            raise ValueError(f"this server cannot honour {name:.100}")
        elif value != (only := (FIXED | SAMPLING)[name]) and (name in FIXED or served_filters):
            raise ValueError(f"{name} must be {json.dumps(only)}")


def _read_messages(messages: Any, thoughts_key: str, with_pictures: Callable[[Chat], Chat]) -> Chat:
    """Returns a request's messages as chat templates take them."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise ValueError(f"messages must be a list of 1 to {MAX_MESSAGES:,}")
    chat: Chat = []
    count = 0  # of images
    names: dict[str, str] = {}  # of the tools, by their calls' ids
    for given in messages:
        if not isinstance(given, dict) or given.get("role") not in ROLES:
            raise ValueError(f"each message needs a role, which is one of {', '.join(ROLES)}")
        role = "system" if given["role"] == "developer" else given["role"]
        message = {"role": role, "content": given.get("content") or ""}
        [message] = as_plain_text([message] if role == "assistant" else with_pictures([message]))
        if not isinstance(message["content"], str) and not pictures_of([message]):
            raise ValueError("a message's content must be text, or a list of text parts")
        if thinking := given.get("reasoning_content") or given.get("reasoning"):
            message[thoughts_key] = str(thinking)
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [*map(_read_call, calls if isinstance(calls, list) else [0])]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if role == "tool":
            message["tool_call_id"] = call_id = str(given.get("tool_call_id"))
            message["name"] = names.get(call_id, str(given.get("name", "tool")))
        chat.append(message)
        count += len(pictures_of([message]))
        check_count(count)
    return chat


def _read_call(call: Any) -> Call:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # then it stays text
                parsed = {"arguments": json.loads(arguments)}
                check_depth(parsed, "a call")
                arguments = parsed["arguments"]
            return call_of(name, arguments) | {"id": str(call.get("id"))}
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
    limits = [
        body[name] for name in ("max_completion_tokens", "max_tokens") if body.get(name) is not None
    ]
    if any(type(limit) is not int or limit < 1 for limit in limits):
        raise ValueError("max_tokens must be a whole number above 0")
    stop = body.get("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if len(stop) > MAX_STOP_STRINGS or not all(
        isinstance(string, str) and 0 < len(string) <= MAX_STOP_LENGTH for string in stop
    ):
        raise ValueError(
            f"stop must be up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters"
        )
    options = TurnOptions(next(iter(limits), None), stop)
    if is_training:  # the loss needs tokens from the distribution that the run has set
        return options
    if (temperature := body.get("temperature")) is not None:
        if not isinstance(temperature, (int, float)) or not 0 <= temperature <= 1000:
            raise ValueError("temperature must be a number from 0 to 1000")
        options.temperature = float(temperature) if temperature >= 0.001 else 0.0
    if (seed := body.get("seed")) is not None:
        if type(seed) is not int:
            raise ValueError("seed must be a whole number")
        options.seed = seed % 2**63
    return options
