"""Lists of messages, in the forms in which data sets store them."""

import ast
import contextlib
import json
import re
from typing import Any

TEXT_TYPES = (None, "text", "input_text", "output_text")

Chat = list[dict[str, Any]]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict)
        and "role" in message
        and message.keys() & {"content", "tool_calls"}
        for message in value
    )


def parse_chat(text: str) -> Chat | None:
    """The messages that a cell holds as JSON, or as pandas writes a list into a CSV file."""
    for parse in (json.loads, ast.literal_eval) if re.match(r"\s*\[\s*{", text) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if is_chat(chat := parse(text.strip())):
                return list(chat)
    return None


def as_plain_text(chat: Chat) -> Chat:
    """As every template reads it: with content as text, and without the fields that a table has
    filled with None. Raises ValueError if some content is no text."""
    return [
        {name: value for name, value in message.items() if value is not None}
        | {"content": _content_of(message)}
        for message in chat
    ]


def _content_of(message: dict[str, Any]) -> Any:
    content = message.get("content")
    if not isinstance(content, (list, dict)):
        return "" if content is None else content
    text = ""
    for part in content if isinstance(content, list) else [content]:
        words = part.get("text") if isinstance(part, dict) else part
        if isinstance(words, str) and (words is part or part.get("type") in TEXT_TYPES):
            text += words
        elif message["role"] == "tool":  # whose result a template writes as JSON
            return content
        else:
            raise ValueError(f"a message holds {part!r:.80}, but the model reads only text")
    return text
