"""Turns rows into tokenized prompts, in a seeded order.

Training reads the rows as an endless sequence of epochs, and a cursor is a position in that
sequence: divmod(cursor, number of rows) gives the epoch and the position within it. With
data.shuffle, each epoch is a permutation that depends only on the seed and the epoch's number, so
the cursor is all that a resume needs. A row that is invalid or too long is skipped, but still
advances the cursor. A mix of sources and a curriculum choose the row at a cursor in their own ways.
"""

import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cohort import waiting
from cohort.data.chats import (
    Chat,
    as_plain_text,
    ends_with_prefill,
    parse_chat,
    pictures_of,
    with_system_prompt,
    words_of,
)
from cohort.data.curriculum_rows import CurriculumRows
from cohort.data.encoder import Encoder, Tools
from cohort.data.rows import Row, Rows
from cohort.data.script_rows import ScriptRows
from cohort.digests import digest_of_parts
from cohort.errors import InputError
from cohort.images.parts import likely_image_column, read_column, with_pictures
from cohort.images.picture import Picture
from cohort.images.tower import Tower, TowerError
from cohort.messages import FetchPrompts, Image, Prepare, Prompt, PromptsFetched

MAX_DROPPED_IN_A_ROW = 10_000
ROWS_TRIED_AT_THE_START = 1000
ROWS_WITH_IMAGES_TRIED = 32  # of those
MAX_EVAL_ROWS = 100_000

AnyRows = Rows | ScriptRows | CurriculumRows

log = logging.getLogger(__name__)


@dataclass
class Rendered:
    """A row and its prompt, before and after the chat template."""

    row: Row
    source: str | Chat  # as rewards get it
    text: str  # as the tokenizer gets it
    question: str  # its last message alone
    pictures: list[Picture]


class Prompts:
    """The prompts of one data set. The caller keeps the cursor, so the same request always gets the
    same answer."""

    def __init__(
        self,
        rows: AnyRows,
        encoder: Encoder,
        request: Prepare,
        tools: Tools,
        tower: Tower | None = None,
    ) -> None:
        self.rows, self.tower = rows, tower
        self.warnings: list[str] = []  # from check() and eval_prompts()
        self._picture_digests: list[str] = []  # of the rows that those have read
        self._first_with_images: Prompt | None = None  # from check()
        self._encoder = encoder
        self._tools = tools
        self._request = request
        self._options = request.data

    @property
    def digest(self) -> str:
        """Of all rows, and of the images that were read. A row may hold only an image's path."""
        return digest_of_parts([self.rows.whole_digest, *self._picture_digests])

    def render(self, index: int, group: int | None = None) -> Rendered:
        """Applies the system prompt and the chat template, where they apply, to row `index`, as it
        was drawn for `group`."""
        row = self.rows.row(index, group)
        try:
            return self.render_row(row, self._tools, self.rows.folder_of(index))
        except ValueError as error:
            raise InputError(f"{self.rows.place(index)}: {error}.") from error

    def render_row(self, row: Row, tools: Tools, folder: Path) -> Rendered:
        """The same for any row, whose files lie in `folder`. Raises ValueError."""
        options = self._options
        row, given = read_column(row, options.image_column, folder) if self.tower else (row, [])
        prompt = row.get(options.prompt_column) or ""  # which an environment or an agent may make
        if isinstance(prompt, str) and options.chat is not False:
            prompt = parse_chat(prompt) or prompt
        if isinstance(prompt, str):
            is_chat = options.chat or options.system_prompt is not None
            is_chat = is_chat or (bool(given) and options.chat is None)
            if not is_chat and not self._request.episodes.is_on:
                return Rendered(row, prompt, prompt, prompt, given)
            prompt = [{"role": "user", "content": prompt}]
        elif options.chat is False:
            raise ValueError(
                "the prompt is a list of messages, but data.chat is false; set it to auto"
            )
        prompt = with_system_prompt(prompt, options.system_prompt)
        prompt = with_pictures(prompt, given, folder) if self.tower else prompt
        chat = as_plain_text(prompt)
        text = self._encoder.render_prompt(chat, tools, ends_with_prefill(chat))
        return Rendered(row, prompt, text, words_of(chat[-1]), pictures_of(chat))

    def check(self) -> list[int]:
        """Encodes the first rows, so that an error common to many stops the run at its start. A bad
        row further on is skipped when it is fetched. Returns the lengths of the usable prompts
        that it has read."""
        lengths, count, with_images = {}, 0, 0
        while count < min(self.rows.known, ROWS_TRIED_AT_THE_START):
            rendered = self._render_at_the_start(count)
            if prompt := self._encode(rendered, count):
                lengths[count] = len(prompt.ids)
            if prompt and rendered.pictures:
                self._first_with_images = self._first_with_images or prompt
            count, with_images = count + 1, with_images + bool(rendered.pictures)
            if with_images == ROWS_WITH_IMAGES_TRIED:
                break
        self._warn_of_long_rows("data.train", count, len(lengths))
        if self.tower and count and not with_images and (name := likely_image_column(rendered.row)):
            self.warnings.append(
                f"Warning: the model is given no image. If it is to see the column {name}, set "
                f"data.image_column: {name}."
            )
        _, first = self._next_that_fits(0, 0, self._options.shuffle)
        return list((lengths | {first.row: len(first.ids)}).values())

    def eval_prompts(self) -> list[Prompt]:
        """Returns the prompts of the first eval.max_rows rows, but for those that are too long."""
        count = min(len(self.rows), self._options.max_eval_rows or len(self.rows))
        if count > MAX_EVAL_ROWS:
            raise InputError(f"data.eval has over {MAX_EVAL_ROWS:,} rows; set eval.max_rows.")
        encoded = (self._encode(self._render_at_the_start(index), index) for index in range(count))
        prompts = [*filter(None, encoded)]
        if not prompts:
            raise self._no_prompt_fits_error("data.eval", count)
        self._warn_of_long_rows("data.eval", count, len(prompts))
        return prompts

    def fetch(self, request: FetchPrompts) -> PromptsFetched:
        """Returns the next `request.count` usable prompts, and the cursor after them."""
        prompts: list[Prompt] = []
        cursor = request.cursor
        self.rows.begin_fetch(request)
        for group in range(request.first_group, request.first_group + request.count):
            cursor, prompt = self._next_that_fits(cursor, group, self._options.shuffle)
            prompts.append(prompt)
        return PromptsFetched(prompts, cursor)

    def first(self) -> Prompt:
        """Returns the first usable prompt in the order in which the rows are stored, or the first
        that has images."""
        return self._first_with_images or self._next_that_fits(0, 0, shuffle=False)[1]

    def encode_images(self, prompt: Prompt) -> Coroutine[Any, Any, list[Image]]:
        """Reads the row now, since that may need the event loop."""
        assert self.tower
        rendered = self.render(prompt.row, prompt.group)
        again = self._encode(rendered, prompt.row)
        if not again or again.images != prompt.images:
            raise InputError(f"{self.rows.place(prompt.row)}: an image has changed during the run.")
        return self.tower.encode(prompt.images, rendered.pictures)

    def _render_at_the_start(self, index: int) -> Rendered:
        rendered = self.render(index)
        if not isinstance(self.rows, ScriptRows):  # whose transform may be random
            self._picture_digests += [each.digest for each in rendered.pictures]
        return rendered

    def _next_that_fits(self, first: int, group: int, shuffle: bool) -> tuple[int, Prompt]:
        """Finds the first usable prompt from the cursor `first` on. Returns the cursor after it
        too."""
        size = len(self.rows)
        # Twice the size, as a row may open one epoch and close the next.
        has_epochs = not self._options.curriculum and len(self._options.train) < 2
        tries = min(2 * size, MAX_DROPPED_IN_A_ROW) if has_epochs else MAX_DROPPED_IN_A_ROW
        for cursor in range(first, first + tries):
            index = self.rows.draw(cursor, group, shuffle)
            try:
                prompt = self._encode(self.render(index, group), index, group)
            except TowerError:
                raise
            except InputError as error:
                log.warning("dropped %s", error)
                continue
            if prompt:
                return cursor + 1, prompt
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

    def _encode(self, rendered: Rendered, index: int, group: int = 0) -> Prompt | None:
        """Returns the prompt of row `index`, or None if that is too long."""
        limit, is_plain = self._options.max_prompt_tokens, isinstance(rendered.source, str)
        pictures, images = rendered.pictures, []
        try:
            if self.tower and pictures:
                waiting.wait(self.tower.measure(pictures))
            ids = self._encoder.encode(rendered.text, limit, is_plain, pictures)
            if self.tower and ids and not self._request.episodes.is_on:  # which have their own
                images = self.tower.locate(ids, pictures)
        except ValueError as error:
            raise InputError(f"{self.rows.place(index)}: {error}.") from error
        return Prompt(group, index, ids, images=images) if ids else None
