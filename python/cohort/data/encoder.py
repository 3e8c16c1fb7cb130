"""Turns chats into text, and text into the ids that the model reads."""

import json
from typing import Any

from cohort.data.chats import Chat
from cohort.errors import InputError, describe
from cohort.messages import Prepare

MAX_TOKEN_CHARACTERS = 256  # no token is longer

Tools = list[dict[str, Any]]  # JSON schemas, as OpenAI's API has them


class Encoder:
    """A tokenizer, with the run's settings for its chat template. For a chat or a text that is at
    fault, its methods raise ValueError."""

    def __init__(self, tokenizer: Any, request: Prepare) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = json.loads(request.data.chat_template_kwargs)
        self._embedding_rows = request.embedding_rows
        bos = tokenizer.bos_token_id
        self._bos: list[int] = tokenizer.encode("")[:1] if bos is None else [bos]

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                "The model has no chat template; set data.chat_template, or use plain text prompts."
            )

    def apply_template(self, chat: Chat, tools: Tools, is_prefill: bool = False) -> str:
        """Renders a chat up to where the model goes on: a new turn, or with `is_prefill` the last
        message itself."""
        self.require_template()
        arguments = {"add_generation_prompt": not is_prefill, "continue_final_message": is_prefill}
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

    def render_prompt(self, chat: Chat, tools: Tools) -> str:
        """Renders a prompt, and refuses one whose last message the model would not see."""
        *earlier, last = chat
        is_prefill = last["role"] == "assistant"
        text = self.apply_template(chat, tools, is_prefill)
        # A template may reword the last message. It has dropped the message only if different
        # content renders to the same text.
        if str(last.get("content")).strip() not in text and text == self.apply_template(
            [*earlier, last | {"content": "another text"}], tools, is_prefill
        ):
            raise ValueError(
                f"the chat template leaves out the last message, whose role is {last['role']!r:.40}"
            )
        return text

    def encode(self, text: str, limit: int, is_plain: bool = False) -> list[int] | None:
        """Returns a text's ids, or None if they are over `limit`. Only plain text gets a BOS, since
        a template writes its own."""
        if len(text) > MAX_TOKEN_CHARACTERS * limit:
            return None
        try:
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=is_plain)
        except Exception as error:
            raise ValueError(f"the prompt is not valid text ({describe(error)})") from error
        if not ids:
            raise ValueError("the prompt has no tokens")
        if self._bos and ids[:2] == self._bos * 2:  # the text has been through a template already
            del ids[0]
        if max(ids) >= self._embedding_rows:
            raise ValueError(f"the model has no embedding for the token {max(ids)}")
        return ids if len(ids) <= limit else None
