"""The rows of warmup.data, as sequences whose masks cover the assistant's tokens.

Each of the assistant's turns follows the very ids that the model would be given to sample it, and
ends with its first EOS. Where those ids go on from the turn before, both are one sequence.
"""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cohort import waiting
from cohort.data.chats import (
    Chat,
    as_plain_text,
    ends_with_prefill,
    is_chat,
    parse_chat,
    pictures_of,
    with_system_prompt,
)
from cohort.data.encoder import SEAM, Encoder, Tools
from cohort.data.prompts import (
    MAX_DROPPED_IN_A_ROW,
    ROWS_TRIED_AT_THE_START,
    ROWS_WITH_IMAGES_TRIED,
    Prompts,
    Rendered,
)
from cohort.data.rows import Row, Rows, with_prompt
from cohort.digests import digest_of_parts
from cohort.errors import InputError
from cohort.images.parts import read_column, with_pictures
from cohort.images.picture import Picture
from cohort.images.tower import TowerError
from cohort.messages import (
    Demonstration,
    DemonstrationsFetched,
    FetchDemonstrations,
    MaskedText,
    Prepare,
)
from cohort.user_code import find_column, seed_user_code

Turn = tuple[list[int], list[int]]  # the ids that the model is given, and those that it is to write

log = logging.getLogger(__name__)


class _TooLong(Exception):
    pass


class Demonstrations:
    def __init__(self, request: Prepare, encoder: Encoder, prompts: Prompts, tools: Tools) -> None:
        """Checks the first rows. `prompts` renders a row's prompt as GRPO's will be."""
        assert request.warmup
        self._encoder, self._prompts, self._tools = encoder, prompts, tools
        self._options, self._limit = request.data, request.warmup.max_tokens
        self._tower = prompts.tower
        self._pictures: list[Picture] = []  # of the row that was read last
        tokenizer = encoder.tokenizer
        own_eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._closing = (own_eos + request.eos_ids)[:1]
        self._eos_ids = {*request.eos_ids} & tokenizer.added_tokens_decoder.keys()

        seed = request.schedule.seed
        seed_user_code(seed, "warmup")
        options = replace(request.data, train=request.warmup.data, map=None, filter=None)
        self._rows = Rows(
            options, False, seed, lambda: tokenizer, list, request.refuses_images, False
        )
        count = min(len(self._rows), ROWS_TRIED_AT_THE_START)
        if self._tower and self._sequences_of(0) and self._pictures:
            count = min(count, ROWS_WITH_IMAGES_TRIED)
        usable, digests = [], [self._rows.whole_digest]
        for index in range(count):
            if sequences := self._sequences_of(index):
                usable.append(sequences)
            digests += [each.digest for each in self._pictures]
        self.digest = digest_of_parts(digests)
        too_long = f"longer than the model's context of {self._limit} tokens"
        if not usable:
            raise InputError(f"The {count} rows read from warmup.data are all {too_long}.")
        self.warnings = [
            f"Warning: {count - len(usable)} of the {count} rows read from warmup.data are left "
            f"out, as they are {too_long}."
        ] * (len(usable) < count)
        self.example = self._masked_texts(usable[0][0])
        self.longest = max(len(s.prompt_ids + s.completion_ids) for row in usable for s in row)

    def fetch(self, request: FetchDemonstrations) -> DemonstrationsFetched:
        """A row that is too long or unusable is skipped, but still advances the cursor."""
        fetched = DemonstrationsFetched([], request.cursor)
        for _ in range(request.count):
            fetched.cursor, sequences = self._next_that_fits(fetched.cursor)
            for each in sequences:
                if self._tower and each.images:
                    each.images = waiting.wait(self._tower.encode(each.images, self._pictures))
            fetched.demonstrations += sequences
        return fetched

    def _next_that_fits(self, first: int) -> tuple[int, list[Demonstration]]:
        for cursor in range(first, first + MAX_DROPPED_IN_A_ROW):
            index = self._rows.draw(cursor, 0, self._options.shuffle)
            try:
                if sequences := self._sequences_of(index):
                    return cursor + 1, sequences
                log.info("dropped %s, which is too long", self._rows.place(index))
            except TowerError:
                raise
            except InputError as error:
                log.warning("dropped %s", error)
        raise InputError(f"{MAX_DROPPED_IN_A_ROW:,} consecutive rows of warmup.data are unusable.")

    def _sequences_of(self, index: int) -> list[Demonstration]:
        """Returns none for a row that is too long."""
        try:
            turns = [*self._turns_of(self._rows[index], self._rows.folder_of(index))]
            if not turns:
                raise ValueError("the assistant has no message to learn from")
            return self._joined(turns, index)
        except _TooLong:
            return []
        except ValueError as error:
            raise InputError(f"{self._rows.place(index)}: {error}.") from error

    def _joined(self, turns: list[Turn], index: int) -> list[Demonstration]:
        sequences: list[Demonstration] = []
        so_far: list[int] = []
        for context, turn in turns:
            if not so_far or context[: len(so_far)] != so_far:
                sequences.append(Demonstration(index, context, [], []))
                so_far = context
            given = context[len(so_far) :]
            sequences[-1].completion_ids += given + turn
            sequences[-1].mask += [False] * len(given) + [True] * len(turn)
            so_far = context + turn
        for each in sequences:
            each.prompt, each.completion = map(self._decode, (each.prompt_ids, each.completion_ids))
            if self._tower:
                ids = each.prompt_ids + each.completion_ids
                each.images = self._tower.locate(ids, self._pictures)
        return sequences

    def _turns_of(self, row: Row, folder: Path) -> Iterator[Turn]:
        def column(name: str) -> Any:
            return row.get(find_column(name, row))

        tools = column("tools") or self._tools
        tools = json.loads(tools) if isinstance(tools, str) else tools
        prompt, completion = (
            column(self._options.prompt_column) or column("prompt"),
            column("completion"),
        )
        if prompt and completion is not None and (completion or not column("messages")):
            name = self._options.prompt_column
            row = with_prompt(row | {name: prompt}, name, is_needed=True)
            rendered = self._prompts.render_row(row, tools, folder)
            self._take_pictures(rendered.pictures)
            return self._turns_of_completion(rendered, completion, tools)
        if chat := _as_chat(column("messages")):
            chat = with_system_prompt(chat, self._options.system_prompt)
            if self._tower:
                _, given = read_column(row, self._options.image_column, folder)
                chat = with_pictures(chat, given, folder)
            self._take_pictures(pictures_of(chat))
            return self._turns_of_chat(as_plain_text(chat), 1, tools)
        raise ValueError(
            "a row of warmup.data needs a prompt and a completion, or else messages: a list, each "
            f"with a role and a content (its columns are: {', '.join(map(str, row))[:200]})"
        )

    def _take_pictures(self, pictures: list[Picture]) -> None:
        self._pictures = pictures
        if self._tower and pictures:
            waiting.wait(self._tower.measure(pictures))

    def _turns_of_completion(
        self, rendered: Rendered, completion: Any, tools: Tools
    ) -> Iterator[Turn]:
        answer = _as_chat(completion)
        if not answer and not isinstance(completion, str):
            raise ValueError(f"completion is {completion!r:.80}, but it must be text or messages")
        if not completion:
            raise ValueError("the completion is empty")
        if isinstance(rendered.source, str):
            if answer:
                raise ValueError(
                    "the completion is a list of messages, but the prompt is plain text; make both "
                    "the same, or set data.chat: true"
                )
            yield self._turn(
                rendered.text, rendered.text + completion, rendered.pictures, is_plain=True
            )
            return

        chat = as_plain_text(rendered.source)
        answer = as_plain_text(answer or [{"role": "assistant", "content": completion}])
        if ends_with_prefill(chat):
            rest, *answer = answer
            chat[-1] |= rest | {"content": chat[-1]["content"] + (rest.get("content") or "")}
            yield self._turn(
                rendered.text, self._encoder.apply_template(chat, tools, False), rendered.pictures
            )
        yield from self._turns_of_chat(chat + answer, len(chat), tools)

    def _turns_of_chat(self, chat: Chat, first: int, tools: Tools) -> Iterator[Turn]:
        render = self._encoder.apply_template
        for index in range(first, len(chat)):
            if chat[index]["role"] != "assistant":
                continue
            prompt, whole = render(chat[:index], tools), render(chat[: index + 1], tools, False)
            pictures = pictures_of(chat[:index])
            if not whole.startswith(prompt):
                # The template opens a turn in another way than it shows a finished one. The turn
                # then begins where one with another text would differ.
                stand_in = [*chat[:index], {"role": "assistant", "content": "\N{SNOWMAN}"}]
                ids, other = (
                    self._encode(text, pictures) for text in (whole, render(stand_in, tools, False))
                )
                shared = len(os.path.commonprefix([ids, other]))
                yield self._closed(ids[:shared], ids[shared:])
            else:
                yield self._turn(prompt, whole, pictures)

    def _turn(
        self, prompt: str, whole: str, pictures: list[Picture], is_plain: bool = False
    ) -> Turn:
        context, ids = (self._encode(text, pictures, is_plain) for text in (prompt, whole))
        if ids[: len(context)] == context:
            return self._closed(context, ids[len(context) :])
        # A token spans the prompt's end, as none can in sampling.
        apart = self._encode(prompt + SEAM + whole[len(prompt) :], pictures)
        return self._closed(context, apart[len(self._encode(prompt, pictures)) :])

    def _closed(self, context: list[int], turn: list[int]) -> Turn:
        end = next((at for at, id in enumerate(turn) if id in self._eos_ids), None)
        turn = turn + self._closing if end is None else turn[: end + 1]
        if not context or not turn:
            raise ValueError("the prompt or the completion has no tokens")
        if len(context + turn) > self._limit:
            raise _TooLong
        return context, turn

    def _encode(self, text: str, pictures: list[Picture], is_plain: bool = False) -> list[int]:
        if (ids := self._encoder.encode(text, self._limit, is_plain, pictures)) is None:
            raise _TooLong
        return ids

    def _decode(self, ids: list[int]) -> str:
        return str(self._encoder.tokenizer.decode(ids))

    def _masked_texts(self, sequence: Demonstration) -> list[MaskedText]:
        tokens = [(False, id) for id in sequence.prompt_ids]
        tokens += zip(sequence.mask, sequence.completion_ids, strict=True)
        stretches = itertools.groupby(tokens, lambda token: token[0])
        pieces = [(mask, [id for _, id in stretch]) for mask, stretch in stretches]
        return [MaskedText(self._decode(ids), len(ids), mask) for mask, ids in pieces]


def _as_chat(value: Any) -> Chat | None:
    """A CSV file holds messages as text."""
    if isinstance(value, str):
        return parse_chat(value)
    return value if is_chat(value) else None
