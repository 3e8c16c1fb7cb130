"""What a chat template tells of the model's turns: how they are read, and what comes between them.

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

from cohort.data.chats import Chat, change_text
from cohort.data.encoder import Encoder, Tools, keep_as_text
from cohort.data.rows import check_depth
from cohort.episodes.call_forms import CALL_FORMS, CallForm, call_of
from cohort.episodes.turn_reader import Message, TurnReader, thought_form_of
from cohort.errors import InputError, describe
from cohort.messages import Completion, MaskedText, Prepare

MAX_PARSER_BYTES = 1 << 20
MAX_VARIANTS = 16  # formats under requests' own arguments that are kept
# The texts of the stand-in messages, by which their places in a rendering are found.
QUESTION, ANSWER, RESULT = "A made-up question.", "A made-up answer.", "A made-up result."
CALL_ID = "call00000"  # Mistral's templates want nine letters or digits
TRIAL_ARGUMENTS = {"text": f"It's \\n.\n{ANSWER}"}  # which tell the forms' escapes apart
# A model with several chat templates shows calls only in the one for tools.
TRIAL_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Looks up.",
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    }
]

ResponseTemplate = dict[str, Any]  # of transformers


class TurnFormat:
    def __init__(self, encoder: Encoder, request: Prepare) -> None:
        encoder.require_template()
        self.encoder = encoder
        self._request = request
        self._tokenizer = tokenizer = encoder.tokenizer
        self.eos_ids = {*request.eos_ids, tokenizer.eos_token_id}
        self._added = added = tokenizer.added_tokens_decoder
        spellings = sorted(re.escape(added[id].content) for id in self.eos_ids & added.keys())
        self._end_of_turn = "|".join(spellings) or "(?!)"
        self._source = str(tokenizer.chat_template)
        thoughts = thought_form_of(self._source)
        has_own_key = "reasoning_content" not in self._source and re.search(
            r"""\.thinking\b|["']thinking["']""", self._source
        )
        self.reader = TurnReader(thoughts, "thinking" if has_own_key else "reasoning_content")
        # From the end of a question to the start of the answer, less any thinking that it opens.
        self._header = self._after_question([], [])
        if thoughts:
            self._header = self._header.partition(thoughts.opening)[0]
        self._has_checked_tools = False
        self._variant = functools.lru_cache(MAX_VARIANTS)(
            lambda text: TurnFormat(encoder.with_arguments(json.loads(text)), request)
        )
        if request.episodes.tool_parser:
            _ = self._parser  # which refuses a wrong one now

    def with_arguments(self, arguments: dict[str, Any]) -> "TurnFormat":
        """The format under further arguments of the chat template."""
        return self._variant(json.dumps(arguments)) if arguments else self

    def as_text(self, message: Message) -> Message:
        """Keeps a result or a user's turn from opening or closing a turn, whatever it spells."""
        controls = self._controls.get(message["role"])
        if not controls:
            return message
        return change_text(message, lambda text: keep_as_text(text, controls))

    @functools.cached_property
    def _controls(self) -> dict[str, list[str]]:
        """The tokens that each role must not spell. A user may well speak of <think>, so of those
        that are not special, only the ones around its turn count."""
        around = ""
        with contextlib.suppress(ValueError):
            around = self.render_between_turns([{"role": "user", "content": ""}])
        around = around.removesuffix(self._after_question([], []).removeprefix(self._header))
        tokens = [token for token in self._added.values() if len(token.content.strip()) > 1]
        return {
            role: [token.content for token in tokens if token.special or token.content in text]
            for role, text in {"user": around, "tool": self._source}.items()
        }

    def render_between_turns(self, messages: Chat) -> str:
        """The text from the token that ends the model's turn to the start of its next one, with
        `messages` in between. Raises ValueError if the template cannot show that."""
        turns: Chat = [{"role": "assistant", "content": ANSWER}]
        if messages[0]["role"] == "tool":
            messages = [{"tool_call_id": f"call{n:05}"} | each for n, each in enumerate(messages)]
            call = call_of(
                messages[0].get("name", "tool"), {"text": ANSWER}, messages[0]["tool_call_id"]
            )
            # Gemma 4's template would write text after the results. Others write nothing but text.
            turns.insert(0, {"role": "assistant", "content": "", "tool_calls": [call]})
        tools = TRIAL_TOOLS if len(turns) > 1 else []
        renderings = (self._after_question([turn, *messages], tools) for turn in turns)
        rest = next((text.partition(ANSWER)[2] for text in renderings if ANSWER in text), "")
        if not rest:
            raise ValueError("the chat template leaves out the text of a message")
        if end := re.search(self._end_of_turn, rest):
            return rest[end.start() :]
        # gpt-oss ends only the last turn of a chat with an EOS.
        last = self.encoder.apply_template(_chat(turns[-1:]), [], opens_turn=False)
        if re.search(self._end_of_turn, last.partition(ANSWER)[2]):
            return rest
        raise ValueError("the chat template does not end the model's turn with an EOS token")

    def opening_of(self, text: str, is_prefill: bool = False) -> str:
        """The end of a rendered text that belongs to the model's turn: an open thought, or all of a
        message that the model continues."""
        if is_prefill:
            return text.rpartition(self._header or "\n")[2]
        thoughts = self.reader.thoughts
        return thoughts.opening if thoughts and text.rstrip().endswith(thoughts.opening) else ""

    def start_of_call(self, opening: str, name: str | None) -> str:
        """The text that makes a turn a call: of the tool that is named, or else of any."""
        form = self._parser
        if not isinstance(form, CallForm):
            raise ValueError("tool_choice must be auto or none under a response template")
        thoughts = self.reader.thoughts
        is_thinking = thoughts and opening == thoughts.opening
        closing = f"\n{thoughts.closing}\n\n" if thoughts and is_thinking else ""
        return closing + form.marker + (form.naming % name if name else "")

    def parse(self, turn: Completion, opening: str, tools: Tools) -> tuple[Message, bool]:
        """Returns a turn as a message, and whether a call was malformed. Such a turn has no calls,
        and nor has one that was cut off: what the model wrote of them stays text."""
        has_eos = bool(turn.ids) and turn.ids[-1] in self.eos_ids & self._added.keys()
        text = opening + self.decode(turn.ids[:-1] if has_eos else turn.ids)
        own = None if self.reader.thoughts else self._own_template
        parser = self._parser if tools and turn.stopped else own
        try:
            if not isinstance(parser, dict):
                return self.reader.read(text, parser, tools), False
            message = self._read_with(parser, turn.ids, opening, tools)
            if "tool_calls" not in message or (tools and turn.stopped):
                return message, False
        except (ValueError, TypeError, KeyError, RecursionError):
            return self.reader.read(text, None, []), bool(tools) and turn.stopped
        return self.reader.read(text, None, []), False

    def _read_with(
        self, template: ResponseTemplate, ids: list[int], opening: str, tools: Tools
    ) -> Message:
        prefix = self._header + opening
        read = self._tokenizer.parse_response(ids, template, prefix=prefix, tools=tools)
        check_depth(read, "a call")
        functions = [call["function"] for call in read.pop("tool_calls", [])]
        calls = [call_of(each["name"], dict(each).get("arguments")) for each in functions]
        message = {"role": "assistant", "content": "", **read}
        return message | {"tool_calls": calls} if calls else message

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
            message |= {"role": "tool", "name": name}
            first = self._render_call(name, {}) or ANSWER
            if self.encoder.apply_template(_chat([]), tools) == self.encoder.apply_template(
                _chat([]), []
            ):
                raise InputError(
                    "The chat template does not show tools to the model. Set data.chat_template to "
                    "one that does."
                )
        try:
            between = self.render_between_turns([message])
            if RESULT not in between:
                raise ValueError(f"the chat template leaves out a {message['role']}'s message")
        except ValueError as error:
            raise InputError(
                f"An episode cannot go on after the model's first turn, as {error}. Set "
                "data.chat_template to one that can."
            ) from error
        if tools:
            _ = self._parser  # which raises now, rather than at the first turn
            self._has_checked_tools = True
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
        eos = self.decode(encode(between)[:1])
        pieces = [(first + eos, True), (between.removeprefix(eos), False), (ANSWER + eos, True)]
        return [MaskedText(text, len(encode(text)), mask) for text, mask in pieces]

    def _after_question(self, messages: Chat, tools: Tools) -> str:
        return self.encoder.apply_template(_chat(messages), tools).partition(QUESTION)[2]

    def _render_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A turn with one call, as the template writes it, without its EOS. It is empty if the
        template leaves calls to a message's text."""
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [call_of(name, arguments, CALL_ID)],
        }
        result = {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": RESULT}
        try:
            text = self._after_question([turn, result], TRIAL_TOOLS).removeprefix(self._header)
        except ValueError:
            return ""
        text = re.split(self._end_of_turn, text)[0]
        return text if name in text else ""

    @property
    def _own_template(self) -> ResponseTemplate | None:
        return getattr(self._tokenizer, "response_template", None) or None

    @functools.cached_property
    def _parser(self) -> CallForm | ResponseTemplate:
        """The one that rollout.tool_parser names, or else the form that reads back a call which the
        chat template has written, or else the tokenizer's own. If the template writes no calls,
        the form is the one that it asks the model for, or whose marker is one of its tokens."""
        choices = f"{', '.join(CALL_FORMS)}, or a .json file that holds a response template"
        if name := self._request.episodes.tool_parser:
            if name.endswith(".json"):
                return self._read_parser(name)
            if name not in CALL_FORMS:
                raise InputError(f"rollout.tool_parser is {name:.200}, but it must be {choices}.")
            return CALL_FORMS[name]
        text = self._render_call("look_up", TRIAL_ARGUMENTS)
        for form in CALL_FORMS.values():
            with contextlib.suppress(ValueError, KeyError):
                read = self.reader.read(text, form, [])
                [call] = read["tool_calls"]
                if (read["content"], *call["function"].values()) == (
                    "",
                    "look_up",
                    TRIAL_ARGUMENTS,
                ):
                    return form
        if self._own_template:
            return self._own_template
        if not text:
            tokens = [token.content for token in self._added.values()]
            for spelled in self._source, tokens:
                for form in CALL_FORMS.values():
                    if form.marker[0] in "<[" and form.marker in spelled:
                        return form
        problem = f"No known parser reads the chat template's tool calls, such as {text!r:.200}."
        raise InputError(
            f"{problem if text else 'The chat template does not show how a call is written.'} "
            f"Set rollout.tool_parser to {choices}."
        )

    def _read_parser(self, file: str) -> ResponseTemplate:
        try:
            if Path(file).stat().st_size > MAX_PARSER_BYTES:
                raise ValueError("it is over the limit of 1 MiB")
            template: ResponseTemplate = json.loads(Path(file).read_bytes())
            self._tokenizer.get_response_parser(template, prefix="")
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"rollout.tool_parser is {file:.200}, which is no response template of "
                f"transformers ({describe(error)})."
            ) from error
        return template


def _chat(after_question: Chat) -> Chat:
    return [{"role": "user", "content": QUESTION}, *after_question]
