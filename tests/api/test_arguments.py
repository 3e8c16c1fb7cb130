"""TRL's arguments, against TRL itself."""

import dataclasses
import inspect

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import Qwen3MoeConfig, Trainer, TrainerCallback

from cohort import GRPOConfig, GRPOTrainer
from cohort.api.arguments import CONVERTED, HONOURED, IGNORED, REFUSED, RENAMED, Conversion
from cohort.api.refusals import TRL_METHODS
from tiny_models import load_model, make_family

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

    assert parameters(GRPOTrainer) == [*parameters(trl.GRPOTrainer), ("compute_loss_func", None)]
    body = inspect.getsource(GRPOTrainer.__init__).partition("-> None:")[2]
    assert [name for name, _ in parameters(trl.GRPOTrainer) if name not in body] == []


OTHER_VALUES = {
    "chat_template_kwargs": {"a": 1},
    "generation_kwargs": {"stop": ["x"]},
    "model_init_kwargs": {"dtype": "auto"},
    "lr_scheduler_kwargs": {"min_lr_rate": 0.5},
    "lr_scheduler_type": "linear",
    "optim": "sgd",
    "per_device_eval_batch_size": 64,
    "generation_batch_size": 64,
    "activation_checkpointing": False,
    "bf16": False,
    "fp16": True,
    "vespo_k_pos": 1.5,
    "vespo_lambda_neg": 1.5,
}


@pytest.mark.parametrize("name", sorted({*RENAMED, *CONVERTED} - {"cohort"}))
def test_an_honoured_argument_changes_the_run(name):
    base = {"use_vllm": True, "eval_strategy": "steps", "lr_scheduler_type": "cosine_with_min_lr"}

    def outcome(**changed):
        conversion = Conversion(GRPOConfig(**base | changed), rows=1000)
        conversion.add_tools()
        conversion.add_balancing_loss(Qwen3MoeConfig())
        return (
            conversion.settings,
            conversion.refusals,
            conversion.ignored,
            conversion.caller_options(True),
        )

    value = getattr(GRPOConfig(**base), name)
    other = {bool: not value, str: "other"}.get(type(value), 16 if value == 8 else 2)
    assert outcome(**{name: OTHER_VALUES.get(name, other)}) != outcome()


def test_all_refusals_come_together_and_what_is_ignored_is_said_once(tiny_model, capsys):
    class Own(GRPOTrainer):
        def compute_loss(self): ...

    class Clip(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__): ...

    args = GRPOConfig(
        repetition_penalty=1.1,
        use_adaptive_entropy=True,
        per_device_train_batch_size=4,
        steps_per_generation=2,
    )
    more = {"peft_config": LoraConfig(use_dora=True), "rollout_func": print, "callbacks": [Clip]}
    with pytest.raises(ValueError) as error:
        Own(str(tiny_model), lambda solution, **_: 0, args, ROWS, **more)
    assert {line.strip().partition(":")[0] for line in str(error.value).split("\n")[1:]} == {
        *("repetition_penalty", "use_adaptive_entropy", "peft_config.use_dora"),
        *("per_device_train_batch_size", "rollout_func", "Own.compute_loss"),
        *("Clip.on_pre_optimizer_step", "reward_funcs"),
    }
    assert "would split a group of 8" in str(error.value)
    GRPOTrainer(str(tiny_model), print, GRPOConfig(use_liger_kernel=True, tf32=True), ROWS)
    assert capsys.readouterr().err.count("ignores tf32, use_liger_kernel.") == 1
    GRPOTrainer(
        str(tiny_model), print, trl.GRPOConfig(**QUICK), ROWS
    )  # TRL's own config serves too


def test_trls_trainer_has_no_method_that_cohort_would_leave_uncalled_in_silence():
    added = {name for name, value in vars(trl.GRPOTrainer).items() if inspect.isfunction(value)}
    added |= {name for name, value in vars(trl.GRPOTrainer).items() if type(value) is staticmethod}
    assert {name for name in added if not hasattr(Trainer, name)} == {*TRL_METHODS}


def test_what_the_model_asks_for_is_refused_by_name(tiny_model, tmp_path):
    def refusal(model, lora=None, **settings):
        with pytest.raises(ValueError) as error:
            GRPOTrainer(model, print, GRPOConfig(**settings), ROWS, peft_config=lora)
        return str(error.value)

    experts = str(make_family(tmp_path / "experts", "qwen3_moe"))
    settings = GRPOTrainer(experts, print, GRPOConfig(), ROWS)._convert().settings
    assert settings["grpo.router_aux_loss_coef"] == 0.001  # the model's own, as in TRL
    assert "only the experts may" in refusal(
        experts, LoraConfig(target_modules=["q_proj"], rank_pattern={"q_proj": 2})
    )
    fp4 = {"quantization_config": {"load_in_4bit": True}}
    assert 'bnb_4bit_quant_type="nf4"' in refusal(experts, model_init_kwargs=fp4)
    assert "PEFT adapts lm_head" in refusal(str(tiny_model), LoraConfig(target_modules=["lm_head"]))
    assert "all of it is frozen" in refusal(load_model(tiny_model).requires_grad_(False))
    assert 'set it to "reward"' in refusal(
        str(tiny_model), load_best_model_at_end=True, save_strategy="no"
    )
    with pytest.raises(ValueError, match="epochs is not a valid"):
        GRPOConfig(save_strategy="epochs")
