"""TRL's arguments, against TRL itself."""

import dataclasses
import inspect

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from cohort import GRPOConfig, GRPOTrainer
from cohort.api.arguments import CONVERTED, HONOURED, IGNORED, REFUSED, RENAMED, Conversion
from tiny_models import make_tokenizer

ROWS = Dataset.from_dict({"prompt": [f"{n}+{n}=" for n in range(13)]})
QUICK = {"max_completion_length": 4, "num_generations": 2, "use_cpu": True, "bf16": False}
QUICK |= {"logging_steps": 1, "disable_tqdm": True, "gradient_checkpointing": False}


def defaults_of(config):
    fields = dataclasses.fields(config)
    return {
        f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields
    }


def test_every_argument_of_trl_has_its_default_and_one_of_three_fates():
    ours = defaults_of(GRPOConfig)
    for name, default in defaults_of(trl.GRPOConfig).items():
        assert ours[name] == default, name
    for name in ours:
        assert [name in table for table in (HONOURED, IGNORED, REFUSED)].count(True) == 1, name
    assert {*HONOURED, *IGNORED, *REFUSED} == ours.keys()


def test_the_trainer_has_the_signature_of_trls_and_uses_all_of_it():
    def parameters(trainer):
        return [(p.name, p.default) for p in inspect.signature(trainer).parameters.values()]

    assert parameters(GRPOTrainer) == parameters(trl.GRPOTrainer)
    body = inspect.getsource(GRPOTrainer.__init__).partition("-> None:")[2]
    assert [name for name, _ in parameters(trl.GRPOTrainer) if name not in body] == []


OTHER_VALUES = {
    "chat_template_kwargs": {"a": 1},
    "generation_kwargs": {"stop": ["x"]},
    "model_init_kwargs": {"dtype": "auto"},
    "lr_scheduler_kwargs": {"min_lr_rate": 0.5},
    "lr_scheduler_type": "linear",
    "optim": "sgd",
    "eval_strategy": "no",
    "save_strategy": "no",
    "generation_batch_size": 64,
    "activation_checkpointing": False,
    "bf16": False,
    "fp16": True,
}


@pytest.mark.parametrize("name", sorted({*RENAMED, *CONVERTED} - {"cohort"}))
def test_an_honoured_argument_changes_the_run(name):
    base = {"use_vllm": True, "eval_strategy": "steps", "lr_scheduler_type": "cosine_with_min_lr"}

    def outcome(**changed):
        conversion = Conversion(GRPOConfig(**base | changed), rows=1000)
        conversion.add_tools()
        return conversion.settings, conversion.refusals, conversion.ignored

    value = getattr(GRPOConfig(**base), name)
    other = {bool: not value, str: "other"}.get(type(value), 16 if value == 8 else 2)
    assert outcome(**{name: OTHER_VALUES.get(name, other)}) != outcome()


def test_all_refusals_come_together_and_what_is_ignored_is_said_once(tiny_model, capsys):
    class Own(GRPOTrainer):
        def compute_loss(self): ...

    class Clip(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__): ...

    args = GRPOConfig(
        loss_type="vespo",
        repetition_penalty=1.1,
        off_policy_mask_threshold=0.0,
        per_device_train_batch_size=4,
        steps_per_generation=2,
    )
    more = {"peft_config": LoraConfig(use_dora=True), "rollout_func": print, "callbacks": [Clip]}
    with pytest.raises(ValueError) as error:
        Own(str(tiny_model), lambda solution, **_: 0, args, ROWS, **more)
    assert {line.strip().partition(":")[0] for line in str(error.value).split("\n")[1:]} == {
        *("loss_type", "repetition_penalty", "off_policy_mask_threshold", "peft_config.use_dora"),
        *("per_device_train_batch_size", "rollout_func", "Own.compute_loss"),
        *("Clip.on_pre_optimizer_step", "reward_funcs"),
    }
    assert "would split a group of 8" in str(error.value)
    GRPOTrainer(str(tiny_model), print, GRPOConfig(use_liger_kernel=True, tf32=True), ROWS)
    assert capsys.readouterr().err.count("ignores tf32, use_liger_kernel.") == 1
    GRPOTrainer(
        str(tiny_model), print, trl.GRPOConfig(**QUICK), ROWS
    )  # TRL's own config serves too


GRID = [
    {"num_train_epochs": 1},
    {"gradient_accumulation_steps": 2, "num_train_epochs": 1.5, "warmup_steps": 0.3},
    {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 10, "warmup_steps": 3},
    {"generation_batch_size": 24, "gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine"},
    {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "max_steps": 3},
    {"num_iterations": 3, "max_steps": 7, "lr_scheduler_type": "constant", "warmup_steps": 4},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-7}},
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "num_train_epochs": 2},
]


@pytest.mark.parametrize("settings", GRID, ids=range(len(GRID)))
def test_batches_updates_and_learning_rates_are_trls(tiny_model, settings):
    settings = QUICK | {"per_device_train_batch_size": 4} | settings
    completions = {}  # by update

    def spread(completion_ids, **_):
        return [sum(ids) % 17 / 17 for ids in completion_ids]

    class Counting(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **more):
            step = self.state.global_step
            completions[step] = completions.get(step, 0) + len(inputs["advantages"])
            return super().compute_loss(model, inputs, **more)

    args = trl.GRPOConfig("theirs", save_strategy="no", **settings)
    theirs = Counting(str(tiny_model), spread, args, ROWS, processing_class=make_tokenizer())
    theirs.train()
    rates = {log["step"]: log["learning_rate"] for log in theirs.state.log_history[:-1]}

    ours = GRPOTrainer(
        str(tiny_model), spread, GRPOConfig("ours", log_completions=True, **settings), ROWS
    )
    assert ours.train().global_step == ours.run.metrics[-1]["updates"] == max(rates)
    *logs, _ = ours.state.log_history
    assert [log["learning_rate"] for log in logs] == pytest.approx(
        [rates[log["step"]] for log in logs]
    )
    in_a_batch = sum(sample["step"] == 1 for sample in ours.run.samples)
    minibatches = logs[0]["updates"] // settings.get("num_iterations", 1)
    assert {in_a_batch / minibatches} == set(completions.values())
