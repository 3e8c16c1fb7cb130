"""A run's task: its data, tokenizer and rewards."""

import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cohort import waiting
from cohort.algorithm.advantage import AdvantageFunction
from cohort.algorithm.arguments import Arguments
from cohort.algorithm.loss import LossFunction
from cohort.algorithm.state import UserState
from cohort.data.curriculum_rows import CurriculumRows
from cohort.data.demonstrations import Demonstrations
from cohort.data.encoder import Encoder
from cohort.data.prompts import Prompts
from cohort.data.rows import IMAGE_COLUMNS, Row, Rows
from cohort.data.script_rows import ScriptRows
from cohort.digests import digest_of_files, digest_of_imports, digest_of_parts
from cohort.episodes.episode import Policy, Send
from cohort.episodes.player import Player, tasks_of_verifiers
from cohort.episodes.single_turn import SingleTurns
from cohort.errors import InputError
from cohort.hub import digest_of_loaded_model
from cohort.images.parts import image_column_of
from cohort.images.tower import Tower, save_processor_kwargs
from cohort.loggers import require_packages
from cohort.messages import (
    AdvantagesComputed,
    ComputeAdvantages,
    ComputeLoss,
    ExampleFetched,
    FetchExample,
    FetchPrompts,
    ImagesEncoded,
    Play,
    Prepare,
    Prepared,
    Prompt,
    PromptsFetched,
    Score,
    Scored,
    TextDigests,
    is_eval_group,
)
from cohort.processes.jobs import Case, is_of_script
from cohort.rewards.scorer import Group, Scorer
from cohort.token_bytes import token_bytes
from cohort.tokenizer import (
    load_tokenizer,
    require_same_vocabulary,
    save_tokenizer,
    tokenizer_digests,
    tokenizer_files,
)
from cohort.user_code import file_of, find_column, seed_user_code

MAX_STEPS = 1_000_000_000
MAX_SHOWN_COLUMNS, MAX_SHOWN_CHARACTERS, MAX_SHOWN_PICTURES = 6, 300, 8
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


def _columns_to_show(row: Row, *shown: str | None) -> str:
    """The start of a row's other columns as JSON, with the likely answer first."""
    names = [name for name in row if name not in shown and row[name] is not None]
    names.sort(key=lambda name: not ANSWER_COLUMN.search(str(name)))
    starts = {str(name): _start_of(row[name]) for name in names[:MAX_SHOWN_COLUMNS]}
    return json.dumps(starts, ensure_ascii=False).encode(errors="replace").decode()


class Task:
    """Loads and checks the data, the tokenizer and the rewards, and then serves prompts, plays
    episodes and scores completions. Its coroutines `send` their messages to the coordinator."""

    def __init__(self, request: Prepare, send: Send) -> None:
        require_packages(request.loggers)
        self._request, self._send = request, send
        self._joined: list[Group] = []  # that wait for the rest of their call
        own_modules = set(sys.modules)
        data, schedule = request.data, request.schedule
        # A row may hold objects of classes that these files define.
        code = [*filter(None, (data.map, data.curriculum, *(s.path for s in data.train)))]
        folders = [
            str(Path(file_of(reference)).parent) for reference in code if ".py:" in reference
        ]
        if not request.tower and (data.image_column or data.processor_kwargs != "{}"):
            key = "image_column" if data.image_column else "processor_kwargs"
            raise InputError(f"data.{key} is set, but cohort gives this model only text.")
        self.scorer = Scorer(request, folders)
        self._tower = Tower(request, self.scorer.pool) if request.tower else None
        runs_user_code = (
            folders
            or data.map
            or data.filter
            or request.advantage
            or (data.curriculum and not data.curriculum.startswith("cohort."))
            or any(
                ".py:" in s.path
                for s in data.eval + (request.warmup.data if request.warmup else [])
            )
        )

        @functools.cache
        def tokenizer() -> Any:
            with contextlib.nullcontext() if runs_user_code else _without_pytorch():
                return load_tokenizer(request.model, data.chat_template)

        self._load_tokenizer = tokenizer
        self._advantage = None
        if request.advantage:
            self._advantage = AdvantageFunction(request.advantage, self.scorer.names, schedule.seed)
        self._has_tasks = request.episodes.has_tasks
        eval_rows = self._open_rows(is_eval=True) if data.eval or self._has_tasks else None
        only_evaluates = data.eval and not data.train and not data.curriculum
        rows = eval_rows if eval_rows and only_evaluates else self._open_rows(is_eval=False)
        self.tokenizer = tokenizer()
        tokenizers = [self.tokenizer]
        if request.teacher:
            tokenizers.append(load_tokenizer(request.teacher, None))
            require_same_vocabulary(*tokenizers)
        self._eos_ids = [each.eos_token_id for each in tokenizers if each.eos_token_id is not None]
        request.eos_ids += self._eos_ids
        encoder = Encoder(self.tokenizer, request)
        self._single_turns = SingleTurns(encoder, request)
        self.policy: Policy | None = None
        if request.episodes.is_on or request.serves:
            self.policy = Policy(encoder, request, send, self._tower)
        self._player = None
        if self.policy and request.episodes.is_on:
            self._player = Player(request, self.scorer, self.policy)
        tools = self._player.tools if self._player else []
        self.prompts = Prompts(rows, encoder, request, tools, self._tower)
        has_rows = not request.serves and (data.train or not data.curriculum)
        self._prompt_lengths = self.prompts.check() if has_rows else []
        curriculum = self._begin_curriculum(rows) if data.curriculum else None
        self.demonstrations: Demonstrations | None = None
        if request.warmup:
            self.demonstrations = Demonstrations(request, encoder, self.prompts, tools)
        self._prompts_of_rows = functools.partial(
            Prompts, encoder=encoder, request=request, tools=tools, tower=self._tower
        )
        self._eval = self._prompts_of_rows(eval_rows) if eval_rows else None
        if not curriculum:
            self._check_algorithm()
        has_environment_state = bool(self._player and self._player.has_state)
        self.user_state = UserState(request, self.scorer, curriculum, has_environment_state)
        self._code_digest = digest_of_imports(own_modules)
        self._steps = schedule.steps
        if schedule.epochs is not None:
            if not data.train and not self._has_tasks:
                raise InputError("epochs counts the rows of data.train. Without any, set steps.")
            batches = schedule.epochs * len(rows) / schedule.prompts_per_step
            self._steps = max(1, math.ceil(round(batches, 6)))
            if self._steps > MAX_STEPS:
                raise InputError(f"epochs makes over {MAX_STEPS:,} steps, which is the limit.")

    @functools.cached_property
    def _loss(self) -> LossFunction | None:
        """Its first use waits for the loss's process."""
        return LossFunction(self._request, self.scorer.pool) if self._request.loss else None

    @property
    def _algorithm(self) -> list[Arguments]:
        return [each.arguments for each in (self._advantage, self._loss) if each]

    def _check_algorithm(self) -> None:
        for arguments in self._algorithm:
            arguments.take_columns(self.prompts.rows.columns)

    def _used_columns(self, columns: list[str]) -> set[str]:
        used = self.scorer.used_columns(columns)
        for arguments in self._algorithm:
            used |= {*arguments.columns_among(columns).values()}
        if self._tower:
            names = self._request.data.image_column or "", *IMAGE_COLUMNS
            used |= {*filter(None, (find_column(name, columns) for name in names))}
        return used

    def fetch_prompts(self, request: FetchPrompts) -> PromptsFetched:
        """A curriculum shows its columns only with its rows."""
        fetched = self.prompts.fetch(request)
        if isinstance(rows := self.prompts.rows, CurriculumRows):
            self.scorer.check("data.curriculum", rows.columns)
            self._check_algorithm()
        return fetched

    def _begin_curriculum(self, rows: Rows | ScriptRows) -> CurriculumRows:
        """A new run's first batch is drawn now, to check it."""
        assert isinstance(rows, Rows)
        self.prompts.rows = curriculum = CurriculumRows(rows, self._request)
        if self._request.resumes:
            self._prompt_lengths = self._prompt_lengths or [1]  # which only a new run's plan needs
        else:
            first = FetchPrompts(0, 0, self._request.schedule.prompts_per_step, step=1)
            self._prompt_lengths += [len(each.ids) for each in self.fetch_prompts(first).prompts]
        return curriculum

    def _open_rows(self, is_eval: bool, of_script: bool = False) -> Rows | ScriptRows:
        request = self._request
        seed, takes_rows = request.schedule.seed, request.episodes.takes_rows
        sources = request.data.eval if is_eval else request.data.train
        has_curriculum = bool(request.data.curriculum) and not is_eval
        rows: Rows | ScriptRows
        if of_script or any(is_of_script(source.path) for source in sources):
            rows = ScriptRows(self.scorer.pool, request, is_eval)
        else:
            seed_user_code(seed, *["eval"] * is_eval)
            rows = Rows(
                request.data,
                is_eval,
                seed,
                self._load_tokenizer,
                list if takes_rows or has_curriculum else self._used_columns,
                request.refuses_images,
                needs_prompt=not (takes_rows or request.serves or (has_curriculum and not sources)),
                table=tasks_of_verifiers(self.scorer.pool, request.episodes, is_eval)
                if self._has_tasks
                else None,
            )
        if not has_curriculum:  # which may add columns
            key, of_images = "data.eval" if is_eval else "data.train", request.data.image_column
            self.scorer.check(key, rows.columns)
            if sources and of_images and not find_column(of_images, rows.columns):
                raise InputError(
                    f"data.image_column is {of_images}, but {key} has no such column (it has: "
                    f"{', '.join(map(str, rows.columns))[:300]})."
                )
        return rows

    def eval_prompts(self, of_script: bool) -> list[Prompt]:
        """Those of data.eval, or of the rows that the script now wants evaluated."""
        self._eval = self._prompts_of_rows(self._open_rows(is_eval=True, of_script=of_script))
        return self._eval.eval_prompts()

    def summary(self) -> Prepared:
        """Describes the task to the coordinator, with the digests that a resume checks."""
        vocabulary = self.tokenizer.get_vocab()
        request = self._request
        digests = tokenizer_digests(
            self.tokenizer, request.model, request.data.chat_template, request.resumes
        )
        eval_prompts = self._eval.eval_prompts() if self._eval else []
        warnings = self.prompts.warnings if request.data.train else []
        warnings = warnings + (self.demonstrations.warnings if self.demonstrations else [])
        if isinstance(self.prompts.rows, CurriculumRows):
            warnings += self.prompts.rows.warnings
        code_digests = [summary.digest for summary in self.scorer.summaries]
        has_endpoint = request.episodes.agent or self._has_tasks or request.serves
        may_stop = request.stop or has_endpoint  # as a request asks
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
            loss_arguments=self._loss.own_arguments if self._loss else [],
            keeps_state=bool(request.data.curriculum) or self.user_state.scores_in_order,
            scores_in_order=self.user_state.scores_in_order,
            example_demonstration=self.demonstrations.example if self.demonstrations else [],
            longest_demonstration=self.demonstrations.longest if self.demonstrations else 0,
        )

    def _digests(self, eval_prompts: list[Prompt]) -> TextDigests:
        request = self._request
        reward_models = [
            digest_of_loaded_model(source.model, json.loads(source.kwargs).get("revision"))
            for source in request.rewards.sources
            if source.model
        ]
        eval_rows = self._eval and self._eval.digest
        parser = digest_of_files([Path(request.episodes.tool_parser or "")])
        loss = [self._loss.digest] if self._loss else []
        return TextDigests(
            tokenizer=digest_of_files(tokenizer_files(request.model)),
            train=self.prompts.digest,
            eval=digest_of_parts([eval_rows, *(prompt.row for prompt in eval_prompts)]),
            reward_models=digest_of_parts(reward_models),
            reward_code=waiting.wait(self.scorer.pool.loaded())[1],
            other_code=digest_of_parts([self._code_digest, parser, *loss]),
            warmup=self.demonstrations.digest if self.demonstrations else "",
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

    def save(self, folder: str) -> None:
        """Writes what turns the model's inputs into tokens."""
        save_tokenizer(self.tokenizer, self._request.model, Path(folder))
        save_processor_kwargs(json.loads(self._request.data.processor_kwargs), Path(folder))

    def _prompts_of(self, group: int) -> Prompts:
        return self._eval if is_eval_group(group) and self._eval else self.prompts

    def encode_images(self, prompt: Prompt) -> None:
        """Starts to, and goes on while the text worker waits."""
        encoding = self._prompts_of(prompt.group).encode_images(prompt)

        async def answer() -> None:
            self._send(ImagesEncoded(prompt.group, await encoding))

        waiting.spawn(answer())

    def play(self, request: Play) -> None:
        """Starts a group's episodes, which go on while the text worker waits."""
        assert self._player
        rendered = self._prompts_of(request.group).render(request.row, request.group)
        waiting.spawn(self._player.play(request, rendered))

    def score(self, request: Score) -> None:
        """Starts scoring a group, which goes on while the text worker waits."""
        self._joined.append(self._group_of(request))
        if not request.joins_next:
            groups, self._joined = self._joined, []
            waiting.spawn(self._score(groups))

    async def _score(self, groups: list[Group]) -> None:
        await (self._player or self.scorer).score(groups)
        for group in groups:
            self._send(group.scored)

    def compute_advantages(self, request: ComputeAdvantages) -> AdvantagesComputed:
        assert self._advantage
        prompts = [group.prompt for group in request.groups]
        rows = [self.prompts.rows.row(prompt.row, prompt.group) for prompt in prompts]
        return self._advantage.compute(request, rows)

    def compute_loss(self, request: ComputeLoss) -> None:
        """Starts to, and goes on while the text worker waits."""
        loss = self._loss
        assert loss
        row_of = functools.cache(self.prompts.rows.row)
        rows = [row_of(each.row, each.group) for each in request.completions if loss.reads_rows]

        async def answer() -> None:
            self._send(await loss.compute(request, rows))

        waiting.spawn(answer())

    def _without_repeated_placeholders(self, ids: list[int]) -> list[int]:
        placeholder = self._request.tower.placeholder if self._request.tower else None
        return [
            id for id, last in zip(ids, [-1, *ids], strict=False) if not id == last == placeholder
        ]

    def _group_of(self, request: Score) -> Group:
        prompts = self._prompts_of(request.group)
        rendered = prompts.render(request.row, request.group)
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
        source = prompts.rows.source_of(request.row) if source is None else source
        data = self._request.data
        of_images = image_column_of(rendered.row, data.image_column) if rendered.pictures else None
        scored = Scored(
            request.group,
            self.tokenizer.batch_decode([self._without_repeated_placeholders(request.prompt)])[0],
            rendered.question,
            None if source is None else str(source)[:200],
            texts,
            columns=_columns_to_show(rendered.row, data.prompt_column, of_images),
            thumbnails=[each.thumbnail() for each in rendered.pictures[:MAX_SHOWN_PICTURES]],
        )
        cases = {
            member: Case(rendered.source, rendered.text, rendered.row, text, ids)
            for member, (text, ids) in enumerate(zip(texts, request.completions, strict=True))
        }
        is_chat = not isinstance(rendered.source, str)
        if is_chat and not self._player:
            for case in cases.values():
                case.messages = [self._single_turns.message_of(case, request.prompt)]
        return Group(scored, prompts.rows.place(request.row), state, is_chat, cases)
