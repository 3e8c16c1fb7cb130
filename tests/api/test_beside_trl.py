"""Each of tests/trl_scripts.py runs under TRL and under cohort, and must observe the same."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import xxhash
from transformers import TrainerCallback

import cohort
import trl_scripts
from runs import ROOT
from tiny_models import load_model
from trl_scripts import REFUSED, ROWS, SCRIPTS, spread

QUICK = {"max_completion_length": 4, "num_generations": 2, "per_device_train_batch_size": 4}
QUICK |= {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "disable_tqdm": True}
QUICK |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}

TRLS_FILES = r"""optimizer\.pt | scheduler\.pt | rng_state\.pth | training_args\.bin
| checkpoint-\d+/README\.md"""
OWN_FILES = r"""rng_state\.json | step_\d+ | ^(checkpoints|inputs|logs|model.*)/ | config\.yaml
| report\.html | branch\.json | \.jsonl"""
SHARED_LOGS = """loss grad_norm learning_rate epoch reward reward_std num_tokens
completions/mean_length train_loss train_runtime eval_reward eval_runtime""".split()

# The intended differences, as docs/python.md lists them, and how a script's notes leave each out.
DIFFERENCES = {
    "Random numbers": "of completions, only their form counts",
    "A device's batch": "no script uses those settings",
    "Reading rows": "a transform may be a batch behind",
    "Several updates of a batch": "no script evaluates or saves inside a batch",
    "An epoch's last update": "no script has one that is partial",
    "Evaluation": "its calls' rows are sorted, and on_prediction_step is only counted",
    "Logs": "only SHARED_LOGS count, and the scripts' own names",
    "Files": "TRLS_FILES and OWN_FILES are left out, and so is an adapter's subfolder",
    "Dropout": "no model has any",
    "Environments": "tests/python/test_episodes_against_trl.py compares episodes",
}


class Bench:
    """Makes a library's trainers, and notes what they do."""

    def __init__(self, library, model):
        self.library, self.model = library, str(model)
        self.notes, self._trainers = [], []

    def note(self, *values):
        self.notes.append(values)

    def watched(self, reward):
        @functools.wraps(reward)
        def call(**arguments):
            self._note_call(reward.__name__, **arguments)
            return reward(**arguments)

        return call

    def _note_call(self, name, prompts, completions, completion_ids, trainer_state, **others):
        lists = {key: value for key, value in others.items() if isinstance(value, list)}
        rows = [*zip(map(str, prompts), *lists.values(), strict=True)]
        is_training = self._trainers[-1][0].model.training
        forms = {
            re.sub(r"'content': .*", "", str(c)) if c and c[0] != str(c[0]) else "text"
            for c in completions
        }
        assert len(completions) == len(completion_ids) == len(prompts)
        step = trainer_state.global_step
        self.note(name, step, sorted(others), sorted(forms), rows if is_training else sorted(rows))

    def trainer(
        self,
        model=None,
        *,
        rewards=None,
        rows=ROWS,
        held_out=None,
        callbacks=(),
        watches=True,
        kind=None,
        output="out",
        more=(),
        **settings,
    ):
        if watches and not any(isinstance(each, torch.nn.Module) for each in rewards or []):
            rewards = [
                self.watched(spread) if each is spread else each for each in rewards or [spread]
            ]
        args = self.library.GRPOConfig(output, **QUICK | settings)
        callbacks = [Watcher(self), *callbacks]
        trainer = (kind or self.library.GRPOTrainer)(
            model or self.model, rewards, args, rows, held_out, callbacks=callbacks, **dict(more)
        )
        of_peft = re.compile(r"\.(lora_|modules_to_save|original_module)").search
        first = {n: p for n, p in trainer.model.named_parameters() if model or of_peft(n)}
        if model is None:  # which stays unread, as most scripts leave it
            first |= load_model(self.model).named_parameters()
        self._trainers.append((trainer, {name: each.clone() for name, each in first.items()}))
        return trainer

    def observed(self):
        for trainer, first in self._trainers:
            moved = [
                name
                for name, weight in trainer.model.named_parameters()
                if not torch.equal(weight, first.get(name, first.get(plain(name))))
            ]
            state, output = trainer.state, Path(trainer.args.output_dir)
            self.note("moved", moved)
            self.note(
                "state", state.global_step, state.best_global_step, state.best_model_checkpoint
            )
            files = [str(file.relative_to(output)) for file in output.rglob("*") if file.is_file()]
            files = [f for f in files if not re.search(f"{TRLS_FILES}|{OWN_FILES}", f, re.VERBOSE)]
            if hasattr(trainer.model, "peft_config"):
                files = {f.replace("/rl/", "/") for f in files if "generation_config" not in f}
            self.note("files", sorted(files))
        return json.loads(json.dumps(self.notes))


def plain(name):
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


class Watcher(TrainerCallback):
    def __init__(self, bench):
        self._bench, self._predictions = bench, 0
        events = "init_end train_begin train_end epoch_begin epoch_end step_begin step_end save"
        for event in events.split():
            setattr(self, f"on_{event}", functools.partial(self._note, event))

    def _note(self, event, args, state, control, *facts, model, processing_class, **others):
        flags = [name for name, is_set in vars(control).items() if is_set]
        kinds = type(model).__name__, len(processing_class), sorted(others)
        self._bench.note(event, state.global_step, round(state.epoch, 6), flags, kinds, *facts)

    def on_log(self, args, state, control, logs, **others):
        names = [name for name in SHARED_LOGS if name in logs]
        self._note(
            "log", args, state, control, names, f"{logs.get('learning_rate', 0):.6g}", **others
        )

    def on_prediction_step(self, *_, **__):
        self._predictions += 1

    def on_evaluate(self, args, state, control, metrics, **others):
        self._note("evaluate", args, state, control, self._predictions, **others)


def observe(name, library, model, folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        bench = Bench(library, model)
        SCRIPTS[name](bench)
        return bench.observed()


def observed_under_trl(name, model, tmp_path, cache):
    """It is computed again when this file, the scripts or a library changes."""
    versions = [
        importlib.metadata.version(each) for each in ("trl", "transformers", "peft", "torch")
    ]
    sources = inspect.getsource(trl_scripts) + Path(__file__).read_text()
    key = f"trl/{name}/{xxhash.xxh3_64_hexdigest(f'{sources}{versions}'.encode())}"
    if (notes := cache.get(key, None)) is None:
        notes = observe(name, importlib.import_module("trl"), model, tmp_path / "trl")
        cache.set(key, notes)
    return notes


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_observes_what_it_does_under_trl_or_is_refused(name, tiny_model, tmp_path, cache):
    theirs = observed_under_trl(name, tiny_model, tmp_path, cache)
    assert any(note[0] == "moved" and note[1] for note in theirs)
    if name in REFUSED:
        with pytest.raises(ValueError, match=re.escape(REFUSED[name])):
            observe(name, cohort, tiny_model, tmp_path / "cohort")
    else:
        ours = observe(name, cohort, tiny_model, tmp_path / "cohort")
        for our_note, their_note in zip(ours, theirs, strict=True):
            assert our_note == their_note


def test_the_manual_has_the_same_differences():
    page = (ROOT / "docs/python.md").read_text()
    table = page.partition("## What differs from TRL")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[1:] == [*DIFFERENCES]
