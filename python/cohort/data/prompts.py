"""Turns rows into tokenized prompts, in a seeded order.

Training reads the rows as an endless sequence of epochs, and a cursor is a position in that
sequence: divmod(cursor, number of rows) gives the epoch and the position within it. With
data.shuffle, each epoch is a permutation that depends only on the seed and the epoch's number, so
the cursor is all that a resume needs. A row that is invalid or too long is skipped, but still
advances the cursor.
"""

import functools
import json
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from cohort.data.chats import Chat, as_plain_text, parse_chat
from cohort.data.rows import Row, Rows
from cohort.errors import InputError, describe
from cohort.messages import FetchPrompts, Prepare, Prompt, PromptsFetched

MAX_DROPPED_IN_A_ROW = 10_000
ROWS_TRIED_AT_THE_START = 1000
MAX_EVAL_ROWS = 100_000
MAX_TOKEN_CHARACTERS = 256  # no token is longer

log = logging.getLogger(__name__)


@dataclass
class Rendered:
    """A row and its prompt, before and after the chat template."""

    row: Row
    source: str | Chat  # as rewards get it
    text: str  # as the tokenizer gets it
    question: str  # its last message alone


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Any:
    # RandomState's stream is frozen, so a seed means the same order under every NumPy.
    return np.random.RandomState([*divmod(seed, 1 << 32), epoch % (1 << 32)]).permutation(size)


class Prompts:
    """The prompts of one data set. The caller keeps the cursor, so the same request always gets the
    same answer."""

    def __init__(self, rows: Rows, tokenizer: Any, request: Prepare) -> None:
        self.rows = rows
        self.warnings: list[str] = []  # from check() and eval_prompts()
        self._tokenizer = tokenizer
        self._request = request
        self._options = request.data
        bos = tokenizer.bos_token_id
        self._bos: list[int] = tokenizer.encode("")[:1] if bos is None else [bos]

    def render(self, index: int) -> Rendered:
        """Applies the system prompt and the chat template, where they apply, to row `index`."""
        row = self.rows[index]
        try:
            return self._render(row)
        except ValueError as error:
            raise InputError(f"{self.rows.place(index)}: {error}.") from error

    def _render(self, row: Row) -> Rendered:
        options = self._options
        prompt = row[options.prompt_column]
        if isinstance(prompt, str) and options.chat is not False:
            prompt = parse_chat(prompt) or prompt
        if isinstance(prompt, str):
            if not options.chat and options.system_prompt is None:
                return Rendered(row, prompt, prompt, prompt)
            prompt = [{"role": "user", "content": prompt}]
        elif options.chat is False:
            raise ValueError(
                "the prompt is a list of messages, but data.chat is false; set it to auto"
            )
        if options.system_prompt is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": options.system_prompt}, *prompt]
        if not self._tokenizer.chat_template:
            raise InputError(
                "The model has no chat template; set data.chat_template, or use plain text prompts."
            )
        chat = as_plain_text(prompt)
        return Rendered(row, prompt, self._apply_template(chat), str(chat[-1].get("content") or ""))

    def _apply_template(self, chat: Chat) -> str:
        *earlier, last = chat
        is_prefill = last["role"] == "assistant"
        arguments = {"add_generation_prompt": not is_prefill, "continue_final_message": is_prefill}
        arguments |= json.loads(self._options.chat_template_kwargs) | {"tokenize": False}
        try:
            text: str = self._tokenizer.apply_chat_template(chat, **arguments)
            # A template may reword the last message. It has dropped the message only if different
            # content renders to the same text.
            content, reworded = str(last["content"]).strip(), last | {"content": "another text"}
            includes_last = content in text or text != self._tokenizer.apply_chat_template(
                [*earlier, reworded], **arguments
            )
        except Exception as error:
            raise ValueError(
                f"the chat template refuses this prompt ({describe(error)})"
            ) from error
        if not includes_last:
            raise ValueError(
                f"the chat template leaves out the last message, whose role is {last['role']!r:.40}"
            )
        return text

    def check(self) -> list[int]:
        """Encodes the first rows, so that an error common to many stops the run at its start. A bad
        row further on is skipped when it is fetched. Returns the lengths of the usable prompts
        that it has read."""
        count = min(len(self.rows), ROWS_TRIED_AT_THE_START)
        encoded = map(self._encode, range(count))
        lengths = {index: len(ids) for index, ids in enumerate(encoded) if ids}
        self._warn_of_long_rows("data.train", count, len(lengths))
        _, index, ids = self._next_that_fits(0)
        return list((lengths | {index: len(ids)}).values())

    def eval_prompts(self) -> list[Prompt]:
        """Returns the prompts of the first eval.max_rows rows, but for those that are too long."""
        count = min(len(self.rows), self._options.max_eval_rows or len(self.rows))
        if count > MAX_EVAL_ROWS:
            raise InputError(f"data.eval has over {MAX_EVAL_ROWS:,} rows; set eval.max_rows.")
        encoded = ((index, self._encode(index)) for index in range(count))
        prompts = [Prompt(0, index, ids) for index, ids in encoded if ids]
        if not prompts:
            raise self._no_prompt_fits_error("data.eval", count)
        self._warn_of_long_rows("data.eval", count, len(prompts))
        return prompts

    def fetch(self, request: FetchPrompts) -> PromptsFetched:
        """Returns the next `request.count` usable prompts, and the cursor after them."""
        prompts: list[Prompt] = []
        cursor = request.cursor
        for group in range(request.first_group, request.first_group + request.count):
            cursor, index, ids = self._next_that_fits(cursor)
            prompts.append(Prompt(group, index, ids))
        return PromptsFetched(prompts, cursor)

    def _next_that_fits(self, first: int) -> tuple[int, int, list[int]]:
        """Finds the first usable prompt from the cursor `first` on. Returns the cursor after it,
        its row's index, and its token ids."""
        size = len(self.rows)
        # Twice the size, as a row may open one epoch and close the next.
        tries = min(2 * size, MAX_DROPPED_IN_A_ROW)
        for cursor in range(first, first + tries):
            epoch, index = divmod(cursor, size)
            if self._options.shuffle:
                index = int(_permutation(self._request.schedule.seed, epoch, size)[index])
            try:
                ids = self._encode(index)
            except InputError as error:
                log.warning("dropped %s", error)
                continue
            if ids:
                return cursor + 1, index, ids
            log.info("dropped %s, whose prompt is too long", self.rows.place(index))
        raise self._no_prompt_fits_error("data.train", min(size, tries))

    def _no_prompt_fits_error(self, key: str, count: int) -> InputError:
        return InputError(f"None of {count} prompts of {key} fits in {self._limit()}.")

    def _warn_of_long_rows(self, key: str, read: int, usable: int) -> None:
        if usable < read:
            self.warnings.append(
                f"Warning: {read - usable} of the {read} rows read from {key} are left out, as "
                f"their prompts are over {self._limit()}."
            )

    def _limit(self) -> str:
        return f"{self._options.max_prompt_tokens} tokens, which is {self._request.prompt_limit}"

    def _encode(self, index: int) -> list[int] | None:
        """Returns the token ids of row `index`, or None if its prompt is too long."""
        rendered = self.render(index)
        place = self.rows.place(index)
        limit = self._options.max_prompt_tokens
        if len(rendered.text) > MAX_TOKEN_CHARACTERS * limit:
            return None
        try:
            # A template writes its own BOS.
            is_plain = isinstance(rendered.source, str)
            ids: list[int] = self._tokenizer.encode(rendered.text, add_special_tokens=is_plain)
        except Exception as error:
            raise InputError(
                f"{place}: the prompt is not valid text ({describe(error)})."
            ) from error
        if not ids:
            raise InputError(f"{place}: the prompt has no tokens.")
        if self._bos and ids[:2] == self._bos * 2:  # the text has been through a template already
            del ids[0]
        if max(ids) >= self._request.embedding_rows:
            raise InputError(f"{place}: the model has no embedding for the token {max(ids)}.")
        return ids if len(ids) <= limit else None
