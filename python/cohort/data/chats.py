"""Lists of messages, in the forms in which data sets store them."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from cohort.images.picture import Picture

TEXT_TYPES = ("text", "input_text", "output_text")

Chat = list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages, each with a role and with content or tool calls."""
    return isinstance(value, list) and all(
        isinstance(message, dict)
        and "role" in message
        and message.keys() & {"content", "tool_calls"}
        for message in value
    )


def with_system_prompt(chat: Chat, text: str | None) -> Chat:
    """A chat's own system message comes before the run's."""
    if text is None or chat[0]["role"] == "system":
        return chat
    return [{"role": "system", "content": text}, *chat]


def ends_with_prefill(chat: Chat) -> bool:
    """Whether a row's prompt ends with the start of the answer."""
    return bool(chat[-1]["role"] == "assistant")


def parse_chat(text: str) -> Chat | None:
    """Parses messages stored as text: JSON, or a list or array as pandas writes it to CSV.

    Returns None for ordinary text. Raises ValueError for text that looks like messages but is
    malformed, which the model would otherwise read with its brackets.
    """
    if not re.match(r"\s*\[\s*{", text):
        return None
    for parse in (json.loads, _parse_python):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if is_chat(chat := parse(text.strip())):
                return list(chat)
    keys = set(re.findall(r"""["'](role|content|from|value)["']\s*:""", text))
    if text.rstrip().endswith("]") and (keys >= {"role", "content"} or keys >= {"from", "value"}):
        raise ValueError(
            "the prompt looks like messages, but is no valid list with role and content in each. "
            "Fix it, or, if this text is meant, make it the content of a message"
        )
    return None


def _parse_python(text: str) -> Any:
    """Parses the repr of a list, or of a NumPy array, which has no commas between its items."""
    strings_or_gap = r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|}\s+{"""
    return ast.literal_eval(re.sub(strings_or_gap, lambda found: found[1] or "},{", text))


def as_plain_text(chat: Chat) -> Chat:
    """Normalizes messages for any chat template: joins content parts into text, unless one has a
    Picture, and drops the fields that a table has padded with None. Raises ValueError for any other
    content."""
    return [
        {name: value for name, value in message.items() if value is not None}
        | ({"content": _content_of(message)} if "content" in message else {})
        for message in chat
    ]


def pictures_of(chat: Chat) -> list[Picture]:
    lists = (each["content"] for each in chat if isinstance(each.get("content"), list))
    return [part["image"] for parts in lists for part in parts if _has_picture(part)]


def change_text(message: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Changes a plain message's text, also where that lies between pictures."""
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": change(content)}
    if not pictures_of([message]):
        return message
    parts = message["content"]
    changed = [
        p if _has_picture(p) else {"type": "text", "text": change(_text_of(p))} for p in parts
    ]
    return message | {"content": changed}


def words_of(message: dict[str, Any]) -> str:
    """A message's content, to show."""
    if not pictures_of([message]):
        return str(message.get("content") or "")
    return " ".join(str(p["image"]) if _has_picture(p) else _text_of(p) for p in message["content"])


def _has_picture(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("image"), Picture)


def _content_of(message: dict[str, Any]) -> Any:
    content = message["content"]
    if content is None:  # some templates recognize a tool call by this
        return None if message.get("tool_calls") else ""
    if not isinstance(content, (list, dict)):
        return content
    parts = content if isinstance(content, list) else [content]
    if any(map(_has_picture, parts)):
        return [p if _has_picture(p) else {"type": "text", "text": _text_of(p)} for p in parts]
    is_typed = all(isinstance(part, dict) and part.get("type") in TEXT_TYPES for part in parts)
    if message["role"] in ("tool", "ipython") and not (parts and is_typed):
        return content  # a result, which the template writes as JSON
    return "".join(map(_text_of, parts))


def _text_of(part: Any) -> str:
    is_text = isinstance(part, dict) and part.get("type") in (None, *TEXT_TYPES)
    text = part.get("text") if is_text else part
    if not isinstance(text, str):
        raise ValueError(f"a message holds {part!r:.80}, which the model cannot read")
    return text
