"""The forms in which models write tool calls, as response templates of transformers. The names are
vLLM's."""

from typing import Any

Template = dict[str, Any]


def call_formats(end_of_turn: str) -> dict[str, Template]:
    """Each form's `tool_calls` field. `end_of_turn` is a pattern for the model's EOS tokens."""
    name_and_arguments = {"name": "{name}", "arguments": "{content}"}

    def field(start: str, end: str, function: Any = name_and_arguments, **more: Any) -> Template:
        return {
            "open_pattern": start,
            "close_pattern": rf"(?:{end})\s*",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": function},
        } | more

    parameter = r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"
    return {
        # <tool_call>{"name": "stock", "arguments": {"item": "pens"}}</tool_call>
        "hermes": field("<tool_call>", "</tool_call>", function="{content}"),
        # <tool_call><function=stock><parameter=item>pens</parameter></function></tool_call>
        "qwen3_xml": field(
            r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "</tool_call>",
            content="xml-inline",
            content_args={"tag_pattern": parameter},
        ),
        # {"name": "stock", "parameters": {"item": "pens"}}
        "llama3_json": field(
            r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":', rf"\}}(?:{end_of_turn})"
        ),
        # <|tool_call>call:stock{item:<|"|>pens<|"|>}<tool_call|>
        "gemma4": field(
            r"<\|tool_call>call:(?P<name>[^{\s]+)",
            r"<tool_call\|>",
            content_args={"string_delims": [['<|"|>'] * 2], "unquoted_keys": True},
        ),
        # [TOOL_CALLS]stock[ARGS]{"item": "pens"}
        "mistral": field(
            r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", rf"(?=\[TOOL_CALLS\])|{end_of_turn}"
        ),
    }


def response_template(header: str, end_of_turn: str, calls: Template | None) -> Template:
    """Reads a turn's thinking, its text, and its calls if they have a form. `header` is the text
    that opens the model's turn."""
    fields = {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
        **({"tool_calls": calls} if calls else {}),
        "content": {"close_pattern": rf"(?:{end_of_turn})\s*"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": header or "\n", "fields": fields}
