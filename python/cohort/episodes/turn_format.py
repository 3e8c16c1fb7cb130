"""How a chat template writes what comes between the model's turns, and how a turn is read back.

Rendering a whole history again would change tokens that were sampled: templates drop earlier
thinking, and tokenizers split text in their own way. So only the new messages are rendered, after a
stand-in for the model's turn, and their ids are appended.
"""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

from cohort.data.chats import Chat
from cohort.data.encoder import Encoder, Tools
from cohort.data.rows import check_depth
from cohort.episodes.parsers import Template, call_formats, response_template
from cohort.errors import InputError, describe
from cohort.messages import MaskedText, Prepare

MAX_PARSER_BYTES = 1 << 20
# The texts of the stand-in messages, by which their places in a rendering are found.
QUESTION, ANSWER, RESULT = "A made-up question.", "A made-up answer.", "A made-up result."
CALL_ID = "call00000"  # Mistral's templates want nine letters or digits

Message = dict[str, Any]


class TurnFormat:
    def __init__(self, encoder: Encoder, request: Prepare) -> None:
        encoder.require_template()
        self.encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        self._parser_name = request.episodes.tool_parser
        self.eos_ids = {*request.eos_ids, tokenizer.eos_token_id}
        added = tokenizer.added_tokens_decoder
        spellings = sorted(re.escape(added[id].content) for id in self.eos_ids & added.keys())
        self._end_of_turn = "|".join(spellings) or "(?!)"
        # From the end of a question to the start of the answer, less any thinking that it opens.
        self._header = self._after_question([], []).partition("<think>")[0]
        self._has_checked_tools = False
        if self._parser_name:
            _ = self._with_calls  # which refuses a wrong one now

    def render_between_turns(self, messages: Chat) -> str:
        """The text from the EOS that ends the model's turn to the start of its next one, with
        `messages` in between. Raises ValueError if the template cannot show that."""
        turn: Message = {"role": "assistant", "content": ANSWER}
        if messages[0]["role"] == "tool":
            turn["content"] = ""  # which Gemma 4's template would write after the results
            turn["tool_calls"] = [_call(messages[0].get("name", "tool"), {"text": ANSWER})]
        rest = self._after_question([turn, *messages], []).partition(ANSWER)[2]
        if end := re.search(self._end_of_turn, rest):
            return rest[end.start() :]
        raise ValueError("the chat template does not end the model's turn with an EOS token")

    def opening_of(self, text: str) -> str:
        """The end of a rendered text that belongs to the model's turn, such as an open <think>."""
        _, header, opening = text.rpartition(self._header or "\n")
        return header + opening if header else ""

    def parse(self, ids: list[int], opening: str, tools: Tools) -> tuple[Message, bool]:
        """Returns a turn as a message, and whether it was malformed. Then it is all text."""
        template = self._with_calls if tools else self._without_calls
        try:
            message = self._tokenizer.parse_response(ids, template, prefix=opening, tools=tools)
            check_depth(message, "a call")
            message = {"role": "assistant", "content": ""} | message
            for call in message.get("tool_calls", []):
                function = call["function"]
                if not isinstance(function["name"], str):
                    raise TypeError
                if function.get("arguments") is None:
                    function["arguments"] = {}
            return message, False
        except (ValueError, TypeError, KeyError, RecursionError):
            return {"role": "assistant", "content": self.decode(ids, skips_special=True)}, True

    def decode(self, ids: list[int], skips_special: bool = False) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skips_special))

    def check_tools(self, tools: Tools) -> None:
        """As `check`, for the first tools that come. An agent's are not known at the start."""
        if tools and not self._has_checked_tools:
            self.check(tools)

    def check(self, tools: Tools) -> list[MaskedText]:
        """Raises InputError unless an episode can go on after a call of the first tool, or without
        tools after a user's turn. Returns the text of such a made-up episode."""
        message = {"role": "user", "content": RESULT}
        first = ANSWER
        if tools:
            name = tools[0]["function"]["name"]
            message |= {"role": "tool", "name": name, "tool_call_id": CALL_ID}
            first = self._render_call(name, {}, tools) or ANSWER
        try:
            between = self.render_between_turns([message])
            if RESULT not in between:
                raise ValueError(f"the chat template leaves out a {message['role']}'s message")
        except ValueError as error:
            raise InputError(
                f"An episode cannot go on after the model's first turn, as {error}. Set "
                "data.chat_template to one that can."
            ) from error
        render = functools.partial(self.encoder.apply_template, _chat([]))
        if tools and render(tools) == render([]):
            raise InputError(
                "The chat template does not show tools to the model. Set data.chat_template to one "
                "that does."
            )
        if tools:
            _ = self._with_calls  # which raises now, rather than at the first turn
            self._has_checked_tools = True
        eos = next(re.finditer(self._end_of_turn, between))[0]
        pieces = [(first + eos, True), (between.removeprefix(eos), False), (ANSWER + eos, True)]
        return [
            MaskedText(text, len(self._tokenizer.encode(text, add_special_tokens=False)), mask)
            for text, mask in pieces
        ]

    def _after_question(self, messages: Chat, tools: Tools) -> str:
        return self.encoder.apply_template(_chat(messages), tools).partition(QUESTION)[2]

    def _render_call(self, name: str, arguments: dict[str, Any], tools: Tools) -> str:
        """A turn with one call, as the template writes it, without its EOS. It may be empty."""
        turn = {"role": "assistant", "content": "", "tool_calls": [_call(name, arguments)]}
        result = {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": RESULT}
        try:
            text = self._after_question([turn, result], tools).removeprefix(self._header)
        except ValueError:
            return ""
        return re.split(self._end_of_turn, text)[0]

    @functools.cached_property
    def _without_calls(self) -> Template:
        own: Template | None = getattr(self._tokenizer, "response_template", None)
        return own or response_template(self._header, self._end_of_turn, None)

    @functools.cached_property
    def _with_calls(self) -> Template:
        """The parser that rollout.tool_parser names, or else the tokenizer's own, or else the one
        that reads back a call which the chat template has written."""
        known = {
            name: response_template(self._header, self._end_of_turn, calls)
            for name, calls in call_formats(self._end_of_turn).items()
        }
        choices = f"{', '.join(known)}, or a .json file that holds a response template"
        if name := self._parser_name:
            if name.endswith(".json"):
                return self._read_parser(name)
            if name not in known:
                raise InputError(f"rollout.tool_parser is {name:.200}, but it must be {choices}.")
            return known[name]
        if getattr(self._tokenizer, "response_template", None):
            return self._without_calls
        function = {"name": "look_up", "arguments": {"text": ANSWER}}
        eos = self.decode([self._tokenizer.eos_token_id or 0])
        text = self._render_call("look_up", {"text": ANSWER}, []) + eos
        for template in known.values():
            with contextlib.suppress(ValueError, KeyError):
                calls = self._tokenizer.parse_response(text, template, prefix="")["tool_calls"]
                if [call["function"] for call in calls] == [function]:
                    return template
        raise InputError(
            f"No known parser reads the chat template's tool calls, such as {text!r:.200}. Set "
            f"rollout.tool_parser to {choices}."
        )

    def _read_parser(self, file: str) -> Template:
        try:
            if Path(file).stat().st_size > MAX_PARSER_BYTES:
                raise ValueError("it is over the limit of 1 MiB")
            template: Template = json.loads(Path(file).read_bytes())
            self._tokenizer.get_response_parser(template, prefix="")
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"rollout.tool_parser is {file:.200}, which is no response template of "
                f"transformers ({describe(error)})."
            ) from error
        return template


def _chat(after_question: Chat) -> Chat:
    return [{"role": "user", "content": QUESTION}, *after_question]


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
