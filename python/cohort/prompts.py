"""Turns rows into prompt ids, in a seeded order."""

import functools
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cohort.errors import InputError, describe
from cohort.messages import Draw, Drawn, ModelFound, Prepare, Prompt
from cohort.rows import Rows

MAX_DROPPED_IN_A_ROW = 10_000
ROWS_TRIED_AT_THE_START = 1000

Chat = list[dict[str, Any]]

log = logging.getLogger(__name__)


def load_tokenizer(model: ModelFound) -> Any:
    from transformers import AutoTokenizer  # here, so that bad data is refused seconds sooner

    adapter = model.adapter
    folder = (
        adapter if adapter and Path(adapter, "tokenizer_config.json").exists() else model.folder
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} does not load ({describe(error)}).") from error
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
        raise InputError(f"The tokenizer in {folder} has no vocabulary; add its tokenizer.json.")
    return tokenizer


@dataclass
class Rendered:
    source: str | Chat  # as rewards get it
    text: str  # as the model reads it

    @property
    def question(self) -> str:
        return self.source if isinstance(self.source, str) else str(self.source[-1].get("content"))


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> Any:
    # RandomState's stream is frozen, so a seed means the same order under every NumPy.
    return np.random.RandomState([*divmod(seed, 1 << 32), epoch % (1 << 32)]).permutation(size)


class Prompts:
    """It keeps no cursor: the same request always gets the same answer."""

    def __init__(self, rows: Rows, tokenizer: Any, request: Prepare) -> None:
        self._rows = rows
        self._tokenizer = tokenizer
        self._request = request
        self._options = request.data

    def render(self, index: int) -> Rendered:
        options = self._options
        prompt = self._rows[index][options.prompt_column]
        if isinstance(prompt, str):
            if not options.chat and options.system_prompt is None:
                return Rendered(prompt, prompt)
            prompt = [{"role": "user", "content": prompt}]
        elif options.chat is False:
            raise InputError(
                f"{self._rows.place(index)}: the prompt is a list of messages, "
                "but data.chat is false; set it to auto."
            )
        if options.system_prompt is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": options.system_prompt}, *prompt]
        if not self._tokenizer.chat_template:
            raise InputError("The model has no chat template; use plain text prompts.")
        goes_on = prompt[-1]["role"] == "assistant"
        arguments = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
        arguments |= json.loads(options.chat_template_kwargs) | {"tokenize": False}
        try:
            return Rendered(prompt, self._tokenizer.apply_chat_template(prompt, **arguments))
        except Exception as error:
            raise InputError(
                f"{self._rows.place(index)}: the chat template refuses this prompt "
                f"({describe(error)})."
            ) from error

    def check(self) -> None:
        """Refuses a fault that many rows share. A rarer one costs its row when that is drawn."""
        for index in range(min(len(self._rows), ROWS_TRIED_AT_THE_START)):
            self._encode(index)
        self._next_that_fits(0)

    def draw(self, request: Draw) -> Drawn:
        prompts: list[Prompt] = []
        cursor = request.cursor
        for group in range(request.first_group, request.first_group + request.count):
            cursor, index, ids = self._next_that_fits(cursor)
            prompts.append(Prompt(group, index, ids))
        return Drawn(prompts, cursor)

    def _next_that_fits(self, first: int) -> tuple[int, int, list[int]]:
        size = len(self._rows)
        limit = self._options.max_prompt_tokens
        # Twice the size, as a row may open one epoch and close the next.
        tries = min(2 * size, MAX_DROPPED_IN_A_ROW)
        for cursor in range(first, first + tries):
            epoch, index = divmod(cursor, size)
            if self._options.shuffle:
                index = int(_permutation(self._request.seed, epoch, size)[index])
            try:
                ids = self._encode(index)
            except InputError as error:
                log.warning("dropped %s", error)
                continue
            if len(ids) <= limit:
                return cursor + 1, index, ids
            log.info("dropped %s, a prompt of %d tokens", self._rows.place(index), len(ids))
        raise InputError(
            f"None of {min(size, tries)} prompts fits in {limit} tokens, "
            f"which is {self._request.prompt_limit}."
        )

    def _encode(self, index: int) -> list[int]:
        rendered = self.render(index)
        place = self._rows.place(index)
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
        if max(ids) >= self._request.embedding_rows:
            raise InputError(f"{place}: the model has no embedding for the token {max(ids)}.")
        return ids
