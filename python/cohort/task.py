"""A run's task: its data, tokenizer and rewards."""

import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cohort import waiting
from cohort.advantage import AdvantageFunction
from cohort.data.encoder import Encoder
from cohort.data.prompts import Prompts
from cohort.data.rows import Row, Rows
from cohort.digests import digest_of_files, digest_of_imports, digest_of_parts
from cohort.episodes.episode import Policy, Send
from cohort.episodes.player import Player
from cohort.errors import InputError
from cohort.hub import digest_of_loaded_model
from cohort.messages import (
    ExampleFetched,
    FetchExample,
    Play,
    Prepare,
    Prepared,
    Prompt,
    Score,
    Scored,
    TextDigests,
)
from cohort.rewards.function import RewardInput
from cohort.rewards.scorer import Scorer
from cohort.token_bytes import token_bytes
from cohort.tokenizer import (
    load_tokenizer,
    require_same_vocabulary,
    save_tokenizer,
    tokenizer_digests,
    tokenizer_files,
)
from cohort.user_code import file_of, seed_user_code

MAX_STEPS = 1_000_000_000
MAX_SHOWN_COLUMNS, MAX_SHOWN_CHARACTERS = 6, 300
ANSWER_COLUMN = re.compile("answer|solution|truth|reward_model|target|label", re.IGNORECASE)


@contextlib.contextmanager
def _without_pytorch() -> Iterator[None]:
    """Hides torch from imports. transformers then loads seconds faster, but offers no models in
    this process."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]  # datasets would take the entry for the module


def _start_of(value: Any) -> Any:
    """A number stays one, since a reward that takes it for text is a common fault."""
    is_number = isinstance(value, (int, float)) and abs(value) < 2**63
    return value if is_number else str(value)[:MAX_SHOWN_CHARACTERS]


def _columns_to_show(row: Row, prompt_column: str) -> str:
    """The start of a row's other columns as JSON, with the likely answer first."""
    names = [name for name in row if name != prompt_column and row[name] is not None]
    names.sort(key=lambda name: not ANSWER_COLUMN.search(str(name)))
    shown = {str(name): _start_of(row[name]) for name in names[:MAX_SHOWN_COLUMNS]}
    return json.dumps(shown, ensure_ascii=False).encode(errors="replace").decode()


class Task:
    """Loads and checks the data, the tokenizer and the rewards, and then serves prompts, plays
    episodes and scores completions. Episodes `send` their messages to the coordinator."""

    def __init__(self, request: Prepare, send: Send) -> None:
        self._request = request
        own_modules = set(sys.modules)
        data, schedule = request.data, request.schedule
        # A row may hold objects of classes that these files define.
        code = [reference for reference in (data.map, *(s.path for s in data.train)) if reference]
        folders = [
            str(Path(file_of(reference)).parent) for reference in code if ".py:" in reference
        ]
        self.scorer = Scorer(request, folders)
        runs_user_code = (
            folders
            or data.map
            or data.filter
            or request.advantage
            or any(".py:" in source.path for source in data.eval)
        )

        @functools.cache
        def tokenizer() -> Any:
            with contextlib.nullcontext() if runs_user_code else _without_pytorch():
                return load_tokenizer(request.model, data.chat_template)

        def open_rows(is_eval: bool) -> Rows:
            seed_user_code(schedule.seed, *["eval"] * is_eval)
            takes_rows = request.episodes.takes_rows
            columns = list if takes_rows else self.scorer.used_columns
            needs_prompt = not takes_rows and not request.serves
            rows = Rows(
                data,
                is_eval,
                schedule.seed,
                tokenizer,
                columns,
                request.refuses_images,
                needs_prompt,
            )
            self.scorer.check("data.eval" if is_eval else "data.train", rows.columns)
            return rows

        eval_rows = open_rows(is_eval=True) if data.eval else None
        rows = eval_rows if eval_rows and not data.train else open_rows(is_eval=False)
        self.tokenizer = tokenizer()
        tokenizers = [self.tokenizer]
        if request.teacher:
            tokenizers.append(load_tokenizer(request.teacher, None))
            require_same_vocabulary(*tokenizers)
        self._eos_ids = [each.eos_token_id for each in tokenizers if each.eos_token_id is not None]
        request.eos_ids += self._eos_ids
        encoder = Encoder(self.tokenizer, request)
        self.policy: Policy | None = None
        if request.episodes.is_on or request.serves:
            self.policy = Policy(encoder, request, send)
        self._player = None
        if self.policy and request.episodes.is_on:
            self._player = Player(request, self.scorer, self.policy)
        tools = self._player.tools if self._player else []
        self.prompts = Prompts(rows, encoder, request, tools)
        self._prompt_lengths = [] if request.serves else self.prompts.check()
        self._eval = Prompts(eval_rows, encoder, request, tools) if eval_rows else None
        self.advantage: AdvantageFunction | None = None
        if request.advantage:
            self.advantage = AdvantageFunction(request.advantage, self.scorer.names, schedule.seed)
        self._code_digest = digest_of_imports(own_modules)
        self._steps = schedule.steps
        if schedule.epochs is not None:
            if not data.train:
                raise InputError("epochs counts the rows of data.train. Without any, set steps.")
            batches = schedule.epochs * len(rows) / schedule.prompts_per_step
            self._steps = max(1, math.ceil(round(batches, 6)))
            if self._steps > MAX_STEPS:
                raise InputError(f"epochs makes over {MAX_STEPS:,} steps, which is the limit.")

    def summary(self) -> Prepared:
        """Describes the task to the coordinator, with the digests that a resume checks."""
        vocabulary = self.tokenizer.get_vocab()
        request = self._request
        digests = tokenizer_digests(
            self.tokenizer, request.model, request.data.chat_template, request.resumes
        )
        eval_prompts = self._eval.eval_prompts() if self._eval else []
        warnings = self.prompts.warnings if request.data.train else []
        code_digests = [summary["digest"] for summary in self.scorer.pool.summaries()]
        may_stop = request.stop or request.episodes.agent or request.serves  # as a request asks
        return Prepared(
            vocab_size=min(max(vocabulary.values()) + 1, request.embedding_rows),
            eos_ids=self._eos_ids,
            rows=len(self.prompts.rows),
            steps=self._steps,
            eval_prompts=eval_prompts,
            warnings=warnings + (self._eval.warnings if self._eval else []),
            reward_names=self.scorer.names,
            data_digest=self.prompts.rows.digest,
            tokenizer_digests=digests,
            reward_digests=code_digests + ([self._player.digest] if self._player else []),
            prompt_lengths=self._prompt_lengths,
            token_bytes=token_bytes(self.tokenizer, request.stop) if may_stop else [],
            example_turns=self._player.example_turns if self._player else [],
            digests=self._digests(eval_prompts),
        )

    def _digests(self, eval_prompts: list[Prompt]) -> TextDigests:
        request = self._request
        reward_models = [
            digest_of_loaded_model(source.model, json.loads(source.kwargs).get("revision"))
            for source in request.rewards.sources
            if source.model
        ]
        eval_rows = self._eval and self._eval.rows.whole_digest
        parser = digest_of_files([Path(request.episodes.tool_parser or "")])
        return TextDigests(
            tokenizer=digest_of_files(tokenizer_files(request.model)),
            train=self.prompts.rows.whole_digest,
            eval=digest_of_parts([eval_rows, *(prompt.row for prompt in eval_prompts)]),
            reward_models=digest_of_parts(reward_models),
            reward_code=self.scorer.pool.code_digest(),
            other_code=digest_of_parts([self._code_digest, parser]),
        )

    @property
    def is_working(self) -> bool:
        """Whether the coordinator should keep waiting: users' calls have their own timeouts, and a
        server's clients need none. While a turn is awaited, its sampler must show the progress."""
        if self.policy and self.policy.awaits_turn:
            return False
        return self.scorer.pool.is_calling or self._request.serves

    def example(self, request: FetchExample) -> ExampleFetched:
        eos = self.tokenizer.eos_token_id
        end = self._request.eos_ids[:1] if eos is None else [eos]
        ids = [self.tokenizer.encode(t, add_special_tokens=False) for t in request.completions]
        return ExampleFetched(self.prompts.first(), [each + end for each in ids])

    def save_tokenizer(self, folder: str) -> None:
        save_tokenizer(self.tokenizer, self._request.model, Path(folder))

    def _prompts_of(self, group: int) -> Prompts:
        return self._eval if group < 0 and self._eval else self.prompts

    def play(self, request: Play) -> None:
        """Starts a group's episodes, which go on while `scorer.pool.advance()` waits."""
        assert self._player
        rendered = self._prompts_of(request.group).render(request.row)
        waiting.spawn(self._player.play(request, rendered))

    def score(self, request: Score, done: Callable[[Scored], None]) -> None:
        """Queues one group of completions for scoring, and returns at once. A later
        `scorer.pool.advance()` calls `done` with the result."""
        prompts = self._prompts_of(request.group)
        rendered = prompts.render(request.row)
        texts = self.tokenizer.batch_decode(request.completions, skip_special_tokens=True)
        schedule = self._request.schedule
        state = {
            "global_step": (request.step - 1)
            * (schedule.updates_per_step if schedule.updates else 1),
            "max_steps": schedule.updates or self._steps,
            "epoch": (request.step - 1) * schedule.prompts_per_step / len(self.prompts.rows),
            "max_completion_length": schedule.max_completion_length,
            "num_train_epochs": math.ceil(
                self._steps * schedule.prompts_per_step / len(self.prompts.rows)
            ),
            "is_world_process_zero": True,
            "is_local_process_zero": True,
            "log_history": [],
        }
        source = rendered.row.get("data_source")
        (self._player or self.scorer).score(
            RewardInput(
                rendered.source, rendered.text, rendered.row, texts, request.completions, state
            ),
            Scored(
                request.group,
                self.tokenizer.batch_decode([request.prompt])[0],
                rendered.question,
                None if source is None else str(source)[:200],
                texts,
                columns=_columns_to_show(rendered.row, self._request.data.prompt_column),
            ),
            prompts.rows.place(request.row),
            done,
        )
