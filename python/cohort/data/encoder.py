"""Turns chats into text, and text into the ids that the model reads."""

import contextlib
import copy
import json
from collections.abc import Sequence
from typing import Any

from cohort.data.chats import Chat, change_text, pictures_of
from cohort.errors import InputError, describe
from cohort.images.picture import Picture
from cohort.messages import Prepare

MAX_TOKEN_CHARACTERS = 256  # no token is longer
SEAM = "\udbff\udbfe"  # which no token spans; lone surrogates are in no valid text

Tools = list[dict[str, Any]]  # JSON schemas, as OpenAI's API has them


def keep_as_text(text: str, tokens: list[str]) -> str:
    """Marks each place where the text spells one of these tokens, so that Encoder.encode gives the
    ids of its characters."""
    for token in tokens:
        text = text.replace(token, token[0] + SEAM + token[1:])
    return text


def without_seams(chat: Chat) -> Chat:
    """The messages as they were before `keep_as_text`."""
    return [change_text(each, lambda text: text.replace(SEAM, "")) for each in chat]


def _spell(text: str, pictures: Sequence[Picture]) -> str:
    """Puts each measured picture's placeholders where the template has marked it."""
    first, *rest = text.split(pictures[0].layout.marker)
    if len(rest) != len(pictures):
        raise ValueError(
            f"the prompt has {len(pictures)} images, but its text marks {len(rest)} with "
            f"{pictures[0].layout.marker}; the chat template must write one for each"
        )
    return first + "".join(p.layout.text + after for p, after in zip(pictures, rest, strict=True))


class Encoder:
    """A tokenizer, with the run's settings for its chat template. For a chat or a text that is at
    fault, its methods raise ValueError."""

    def __init__(self, tokenizer: Any, request: Prepare) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = json.loads(request.data.chat_template_kwargs)
        self._embedding_rows = request.embedding_rows
        bos = tokenizer.bos_token_id
        self._bos: list[int] = tokenizer.encode("")[:1] if bos is None else [bos]
        self._needs_parts = False  # some vision models' templates leave out content that is text
        if request.tower and tokenizer.chat_template:
            with contextlib.suppress(ValueError):
                text = self.apply_template([{"role": "user", "content": "A trial."}], [])
                self._needs_parts = "A trial." not in text

    def with_arguments(self, arguments: dict[str, Any]) -> "Encoder":
        """With further arguments for the chat template."""
        encoder = copy.copy(self)
        encoder._template_kwargs = self._template_kwargs | arguments
        return encoder

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                "The model has no chat template; set data.chat_template, or use plain text prompts."
            )

    def apply_template(
        self, chat: Chat, tools: Tools, opens_turn: bool = True, is_prefill: bool = False
    ) -> str:
        """With `is_prefill`, leaves the last message open for the model to go on."""
        self.require_template()
        if self._needs_parts:
            chat = [
                each | {"content": [{"type": "text", "text": text}]}
                if isinstance(text := each.get("content"), str)
                else each
                for each in chat
            ]
        arguments = {"add_generation_prompt": opens_turn, "continue_final_message": is_prefill}
        arguments |= self._template_kwargs | {"tokenize": False}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    chat, **arguments | ({"tools": tools} if tools else {})
                )
            )
        except Exception as error:
            raise ValueError(
                f"the chat template refuses this prompt ({describe(error)})"
            ) from error

    def render_prompt(self, chat: Chat, tools: Tools, is_prefill: bool) -> str:
        """Renders a chat up to where the model goes on: a new turn, or with `is_prefill` the last
        message itself. Refuses one whose last message the model would not see."""
        *earlier, last = chat
        text = self.apply_template(chat, tools, not is_prefill, is_prefill)
        if pictures_of([last]):  # `encode` checks that it has those
            return text
        # A template may reword the last message. It has dropped the message only if different
        # content renders to the same text.
        if str(last.get("content")).strip() not in text and text == self.apply_template(
            [*earlier, last | {"content": "another text"}], tools, not is_prefill, is_prefill
        ):
            raise ValueError(
                f"the chat template leaves out the last message, whose role is {last['role']!r:.40}"
            )
        return text

    def encode(
        self, text: str, limit: int, is_plain: bool = False, pictures: Sequence[Picture] = ()
    ) -> list[int] | None:
        """Returns a text's ids, or None if they are over `limit`. Only plain text gets a BOS, since
        a template writes its own."""
        text = _spell(text, pictures) if pictures else text
        if len(text) > MAX_TOKEN_CHARACTERS * limit:
            return None
        try:
            ids = self.tokenizer.encode(text) if is_plain else self._encode_pieces(text)
        except Exception as error:
            raise ValueError(f"the prompt is not valid text ({describe(error)})") from error
        if not ids:
            raise ValueError("the prompt has no tokens")
        if self._bos and ids[:2] == self._bos * 2:  # the text has been through a template already
            del ids[0]
        if max(ids) >= self._embedding_rows:
            raise ValueError(f"the model has no embedding for the token {max(ids)}")
        return list(ids) if len(ids) <= limit else None

    def _encode_pieces(self, text: str) -> list[int]:
        # A further piece follows a token, as SentencePiece puts a space at the start of a text.
        first, *further = text.split(SEAM)
        eos = self.tokenizer.eos_token or ""
        pieces = [first, *(eos + piece for piece in further)]
        ids, *more = (self.tokenizer.encode(each, add_special_tokens=False) for each in pieces)
        return [*ids, *(id for piece in more for id in piece[bool(eos) :])]
