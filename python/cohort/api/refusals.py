"""What a trainer's objects ask for that cohort lacks. Each line names it, and gives a remedy."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from cohort.api import launch, quantization
from cohort.api.arguments import Conversion
from cohort.api.weights import Weights
from cohort.processes.reward import TRL_ARGUMENTS
from cohort.user_code import name_of, parameters_of

# The methods that TRL's trainer adds to transformers'. Of both, cohort calls only those that its
# own trainer has.
TRL_METHODS = """_calculate_rewards _compute_loss _generate _generate_and_score_completions
_generate_single_turn _get_per_token_logps_and_entropies _get_tool_suffix_ids _log_completion_extra
_log_metric _tokenize_prompts _tool_call_loop get_gamma_weights get_high_entropy_mask
get_off_policy_mask""".split()
TRL_PARTS = {  # attributes of TRL's trainer that a script may set
    "optimizer": "AdamW runs in other processes; set it up in args",
    "lr_scheduler": "the schedule runs in other processes; set lr_scheduler_type",
    "rollout_func": 'write an agent, and name it in cohort={"rollout.agent": ...}',
    "ref_model": "the reference is the model that the run begins with; see sync_ref_model",
    "generation_config": "set temperature, top_p, top_k, min_p or generation_kwargs in args",
    "generation_kwargs": "set args.generation_kwargs",
    "chat_template": "set processing_class.chat_template",
    "data_collator": "rows reach the rewards as they are; map the data set",
}
# The gradients are in other processes.
UNSUPPORTED_EVENTS = "on_pre_optimizer_step", "on_optimizer_step", "on_substep_end"
# Of a LoraConfig. The others must have their defaults.
LORA_ARGUMENTS = """r lora_alpha target_modules exclude_modules layers_to_transform layers_pattern
use_rslora lora_dropout init_lora_weights task_type peft_type base_model_name_or_path revision
inference_mode auto_mapping peft_version target_parameters rank_pattern alpha_pattern""".split()


def of_trainer(trainer: Any, own_class: type) -> list[str]:
    args, lines = trainer.args, []
    columns = getattr(trainer.train_dataset, "column_names", None)
    is_transformed = getattr(trainer.train_dataset, "format", {}).get("type") == "custom"
    for reward in trainer.reward_funcs:
        if problem := _problem_with(reward, None if is_transformed else columns):
            lines.append(f"reward_funcs: {problem}.")
    if args.reward_weights is not None and len(args.reward_weights) != len(trainer.reward_funcs):
        lines.append("reward_weights: it needs one weight for each of reward_funcs.")
    if isinstance(trainer.environment_factory, Mapping):
        lines.append("environment_factory: give one class, whose reset picks the task.")
    if trainer.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
        name = "eval_on_start" if args.eval_on_start else "eval_strategy"
        lines.append(f"{name}: it needs an eval_dataset.")
    if trainer.compute_loss_func and args.loss_type != "dapo":
        lines.append("loss_type: compute_loss_func takes its place; remove one of them.")
    for name, remedy in TRL_PARTS.items():
        if vars(trainer).get(name) is not None:
            lines.append(f"{name}: {remedy}.")
    for name in _overrides_of(trainer, own_class):
        lines.append(
            f"{type(trainer).__name__}.{name}: the training loop is not Python's, so it would "
            "never be called. Give a loss as compute_loss_func, advantages as "
            'cohort={"grpo.advantage": "file.py:function"}, and turns of your own as '
            "environment_factory. Callbacks, log, evaluate and save_model are called."
        )
    for callback in trainer.callback_handler.callbacks:
        for event in UNSUPPORTED_EVENTS:
            if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event)):
                lines.append(f"{type(callback).__name__}.{event}: use on_step_end.")
    if reason := launch.refusal():
        lines.append(reason)
    if launch.world_size() > 1 and os.environ.get("WANDB_LOG_MODEL", "false").lower() != "false":
        lines.append("WANDB_LOG_MODEL: it needs a script that is started once; upload in on_save.")
    return lines


def _overrides_of(trainer: Any, own_class: type) -> list[str]:
    """The methods of TRL's trainer that the script has replaced, and that cohort does not call."""
    added = [name for name in dir(trainer) if not hasattr(own_class, name)]
    added = [name for name in added if name not in vars(trainer) or callable(vars(trainer)[name])]
    if not added:
        return []
    from transformers import Trainer  # which takes seconds

    return [name for name in added if name in TRL_METHODS or hasattr(Trainer, name)]


def _problem_with(reward: Any, columns: list[str] | None) -> str | None:
    if isinstance(reward, (str, torch.nn.Module)):
        return None
    if not callable(reward):
        return f"{reward!r:.40} is neither a function nor a model"
    for name, parameter in parameters_of(reward).items() if columns else []:
        is_required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        if is_required and name not in (*TRL_ARGUMENTS, "environments", *(columns or [])):
            return f"{name_of(reward)} needs {name}, but the columns are {columns}"
    return None


def of_lora_config(lora: Any) -> list[str]:
    if lora.peft_type != "LORA":
        return ["peft_config: it must be a LoraConfig."]
    untouched = type(lora)()
    names = [field.name for field in dataclasses.fields(lora) if field.name not in LORA_ARGUMENTS]
    changed = [
        name
        for name in names
        if (getattr(lora, name) or None) != (getattr(untouched, name) or None)
    ]
    if lora.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        changed.append("init_lora_weights")
    return [f"peft_config.{name}: only plain LoRA and rsLoRA are trained." for name in changed]


def of_model(weights: Weights, conversion: Conversion) -> list[str]:
    """Also adds what is ignored of it to the conversion."""
    lines = []
    if weights.is_quantized and not quantization.is_nf4(weights.base.config.quantization_config):
        lines.append(quantization.REFUSAL)
    elif weights.is_quantized and not weights.adapters:
        lines.append("model: weights in four bits cannot train; add a peft_config.")
    if len(weights.adapters) > 1:
        return [*lines, "model: it has several active adapters; choose one with set_adapter."]
    if weights.adapters:
        lora = weights.model.peft_config[weights.adapters[0]]
        of_adapter = _of_adapter(weights) if lora.peft_type == "LORA" else []
        lines += of_adapter or of_lora_config(lora)
        if getattr(lora, "lora_dropout", 0):
            conversion.ignored.append("peft_config.lora_dropout (cohort has no dropout)")
    if not lines and not any(each.requires_grad for each in weights.learners().values()):
        lines.append("model: all of it is frozen. Load an adapter with is_trainable=True.")
    return lines


def _of_adapter(weights: Weights) -> list[str]:
    lines, layers = [], weights.adapted()
    lora = weights.model.peft_config[weights.adapters[0]]
    for name, layer in layers.items():
        is_plain = type(layer).__name__ in ("Linear", "Linear4bit", "ParamWrapper")
        if not is_plain or not re.search(r"layers\.\d", name):
            lines.append(
                f"peft_config.target_modules: PEFT adapts {name}, but cohort adapts only a block's "
                'linear layers and experts; name those, such as ["q_proj", "v_proj"].'
            )
            break
    sizes = {
        (layer.r[weights.adapters[0]], layer.lora_alpha[weights.adapters[0]])
        for name, layer in layers.items()
        if ".experts" not in name
    }
    if sizes - {(lora.r, lora.lora_alpha)}:
        lines.append(
            "peft_config.rank_pattern: only the experts may have a rank or an alpha of their own."
        )
    if any(layer.merged or layer.disable_adapters for layer in layers.values()):
        lines.append("model: its adapter is merged or disabled; undo that, or merge_and_unload it.")
    thawed = [
        name for name, each in weights.parameters(of_adapter=False).items() if each.requires_grad
    ]
    if thawed:
        lines.append(
            f"model: {thawed[0]} trains beside an adapter; freeze it, or train without one."
        )
    return lines
