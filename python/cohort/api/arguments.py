"""What becomes of each of TRL's arguments: it is honoured, ignored with a note, or refused with a
remedy. One that is in none of the three tables is refused too, unless it has its default."""

import dataclasses
import math
from typing import Any

from cohort.api.config import GRPOConfig
from cohort.api.link import CallerOptions

# Arguments that are a setting of cohort's under another name.
RENAMED = {
    "seed": "seed",
    "shuffle_dataset": "data.shuffle",
    "max_prompt_length": "data.max_prompt_tokens",
    "learning_rate": "optimizer.learning_rate",
    "weight_decay": "optimizer.weight_decay",
    "adam_epsilon": "optimizer.eps",
    "max_grad_norm": "optimizer.max_grad_norm",
    "vllm_importance_sampling_clip_min": "grpo.correction_min",
    "chat_template_kwargs": "data.chat_template_kwargs",
    **{
        name: f"rollout.{name}"
        for name in "num_generations max_completion_length temperature top_p top_k min_p".split()
    },
    **{
        name: f"grpo.{name}"
        for name in """beta num_iterations epsilon epsilon_high delta importance_sampling_level
        multi_objective_aggregation loss_type mask_truncated_completions entropy_coef
        use_bias_correction_kl sapo_temperature_pos sapo_temperature_neg vespo_k_pos vespo_k_neg
        vespo_lambda_pos vespo_lambda_neg top_entropy_quantile off_policy_mask_threshold
        sync_ref_model ref_model_mixup_alpha ref_model_sync_steps""".split()
    },
}
# Arguments that `Conversion` converts.
CONVERTED = """per_device_train_batch_size gradient_accumulation_steps generation_batch_size
steps_per_generation num_train_epochs max_steps lr_scheduler_type lr_scheduler_kwargs warmup_steps
warmup_ratio optim adam_beta1 adam_beta2 bf16 fp16 use_cpu activation_checkpointing
gradient_checkpointing scale_rewards generation_kwargs max_tool_calling_iterations use_vllm
vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
vllm_importance_sampling_cap num_generations_eval per_device_eval_batch_size
save_total_limit log_completions model_init_kwargs router_aux_loss_coef cohort""".split()
# Arguments that the trainer, its callbacks or the script itself act on.
FOR_THE_TRAINER = """output_dir reward_weights resume_from_checkpoint logging_strategy logging_steps
logging_first_step disable_tqdm report_to run_name project eval_strategy eval_steps eval_delay
save_strategy save_steps load_best_model_at_end hub_strategy trust_remote_code
trackio_space_id trackio_bucket_id trackio_static_space_id eval_on_start metric_for_best_model
greater_is_better push_to_hub hub_token hub_private_repo hub_model_id hub_revision do_train do_eval
do_predict""".split()
HONOURED = {*RENAMED, *CONVERTED, *FOR_THE_TRAINER}
# The attributes of TRL's trainer that are copies of an argument.
TRAINER_ATTRIBUTES = {"epsilon_low": "epsilon"} | {
    name: name
    for name in """beta epsilon_high temperature top_p top_k min_p repetition_penalty loss_type
    max_completion_length num_generations num_generations_eval num_iterations reward_weights
    scale_rewards importance_sampling_level mask_truncated_completions multi_objective_aggregation
    entropy_coef top_entropy_quantile off_policy_mask_threshold chat_template_kwargs
    max_tool_calling_iterations shuffle_dataset log_completions use_vllm""".split()
}

# They tune how TRL computes, loads, shards, stores or prints, and cohort has its own way. Or they
# do nothing in TRL, by themselves.
IGNORED = """accelerator_config activation_checkpointing_kwargs average_tokens_across_devices
batch_eval_metrics bf16_full_eval cache_implementation cast_lm_head_to_fp32 dataloader_drop_last
dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend
ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout
debug deepspeed disable_dropout ds3_gather_for_generation enable_jit_checkpoint
eval_accumulation_steps
eval_do_concat_batches eval_use_gather_object fp16_full_eval fsdp fsdp_config full_determinism
gradient_checkpointing_kwargs hub_always_push include_for_metrics include_num_input_tokens_seen
label_names length_column_name liger_kernel_config local_rank log_multimodal log_on_each_node
log_level log_level_replica logging_dir
log_unique_prompts logging_nan_inf_filter num_completions_to_print overwrite_output_dir
pad_to_multiple_of prediction_loss_only remove_unused_columns
save_on_each_node save_only_model skip_memory_metrics tf32 torch_compile torch_compile_backend
torch_compile_mode torch_empty_cache_steps transformers_continuous_batching_config
use_cache use_liger_kernel use_transformers_continuous_batching use_transformers_paged
vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port vllm_max_model_length vllm_mode
vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
vllm_tensor_parallel_size data_seed entropy_coef_min entropy_coef_max entropy_coef_delta
entropy_target""".split()
DERIVED = "accelerator_config", "dataloader_pin_memory"  # which transformers fills in

_REMEDIES = {
    "auto_find_batch_size": "cohort check estimates the memory; lower learner.micro_batch_tokens",
    "ignore_data_skip": "a resume goes on in the data at no cost; remove it",
    "label_smoothing_factor neftune_noise_alpha train_sampling_strategy": "remove it",
    "log_completions_hub_repo": "the completions are in samples.jsonl; upload that",
    "optim_args optim_target_modules": "the optimizer is plain AdamW; remove it",
    "parallelism_config": "cohort shards over all of a launch's devices, as FSDP does; remove it",
    "repetition_penalty": "there is none; trl.rewards.get_repetition_penalty_reward is a reward",
    "restore_callback_states_from_checkpoint": "a callback can save its state in on_save",
    "use_adaptive_entropy": "the entropy bonus is constant; set entropy_coef",
    "vllm_structured_outputs_regex": "sampling is not constrained; reward the format",
}
REFUSED = {name: remedy for names, remedy in _REMEDIES.items() for name in names.split()}

SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
}
# They differ only in their kernels, or in how they store Adam's state.
ADAMW_KINDS = """adamw_torch adamw_torch_fused adamw_apex_fused adamw_8bit adamw_bnb_8bit
adamw_torch_8bit paged_adamw_8bit paged_adamw_32bit""".split()
IGNORED_MODEL_KWARGS = """attn_implementation device_map dtype low_cpu_mem_usage torch_dtype
use_cache use_kernels""".split()
GENERATION_KWARGS = {
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
    "stop_strings": "stop",
    **{name: name for name in ("stop", "top_p", "top_k", "min_p")},
}


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)  # of an enum


def _is_default(value: Any, default: Any) -> bool:
    is_empty = value is None or value is False or value in ([], {})
    return bool(_plain(value) == default or (is_empty and not default))


def _defaults_of(kind: Any) -> dict[str, Any]:
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(kind)
    }


class Conversion:
    """cohort's settings for a GRPOConfig, whether cohort's or TRL's own. `rows` is the length of
    the training data, if it has one."""

    def __init__(self, args: Any, rows: int | None) -> None:
        self.settings: dict[str, Any] = {"log.to": [], "reward_workers": 1, "checkpoint.every": 0}
        self.refusals: list[str] = []
        self.ignored: list[str] = []
        self.updates = self.updates_per_step = self.updates_per_epoch = 1
        self.prompts_per_call = self.eval_prompts_per_call = 1  # of a reward
        self._args = args
        self._values = self._run_arguments()
        self._classify()
        for name, key in RENAMED.items():
            if (value := getattr(args, name, None)) is not None:
                self.settings[key] = value
        self._convert_batch(rows)
        self._convert_optimizer()
        self._convert_loss()
        self._convert_sampling()
        self._convert_model()
        self._convert_saving()

    def refuse(self, name: str, remedy: str) -> None:
        self.refusals.append(f"{name}: {remedy}.")

    def caller_options(self, leads: bool) -> CallerOptions:
        return CallerOptions(
            leads,
            shows_completions=self._args.log_completions,
            wants_checkpoints=self._args.save_strategy != "no",
            prompts_per_call=self.prompts_per_call,
            eval_prompts_per_call=self.eval_prompts_per_call,
        )

    def changed_argument(self) -> str | None:
        """One that the run has taken, and that has another value by now."""
        now = self._run_arguments()
        return next((name for name in now if now[name] != self._values[name]), None)

    def _run_arguments(self) -> dict[str, str]:
        names = *RENAMED, *CONVERTED, *REFUSED, "reward_weights"
        return {name: repr(getattr(self._args, name, None)) for name in names}

    def _classify(self) -> None:
        # The fields that a script's own subclass adds are its own business.
        libraries = ("cohort.", "trl.", "transformers.")
        base = next(
            kind for kind in type(self._args).__mro__ if kind.__module__.startswith(libraries)
        )
        for name, default in (_defaults_of(base) | _defaults_of(GRPOConfig)).items():
            value = getattr(self._args, name, default)
            if name in HONOURED or name in DERIVED or _is_default(value, default):
                continue
            if name in IGNORED:
                self.ignored.append(name)
            else:
                self.refuse(name, REFUSED.get(name, "cohort does not know it; remove it"))

    def _convert_batch(self, rows: int | None) -> None:
        """TRL samples a batch, cuts it into steps_per_generation pieces, goes through them
        num_iterations times, and makes an update after every gradient_accumulation_steps."""
        args = self._args
        piece, group = args.per_device_train_batch_size * args.world_size, args.num_generations
        pieces, accumulated = args.steps_per_generation, args.gradient_accumulation_steps
        iterations = args.num_iterations
        if piece * pieces != args.generation_batch_size:
            self.refuse("generation_batch_size", f"it must be steps_per_generation times {piece}")
            return
        if piece * min(pieces, accumulated) % group:
            self.refuse(
                "per_device_train_batch_size",
                f"{piece * min(pieces, accumulated)} completions in an update would split a group "
                f"of {group}; raise gradient_accumulation_steps, or lower num_generations",
            )
            return
        self.prompts_per_call = prompts = piece * pieces // group
        if pieces % accumulated == 0:
            self.updates_per_step = pieces // accumulated * iterations
            self.settings |= {
                "rollout.prompts_per_step": prompts,
                "grpo.minibatches": pieces // accumulated,
            }
        elif accumulated % (pieces * iterations) == 0:  # batches of the same weights, in one update
            batches = accumulated // (pieces * iterations)
            self.settings |= {
                "rollout.prompts_per_step": prompts * batches,
                "grpo.generation_batches": batches,
                "grpo.num_iterations": 1,
            }
        else:
            self.refuse(
                "steps_per_generation",
                "an update would end in the middle of a batch; make it a multiple of "
                "gradient_accumulation_steps",
            )
        if rows is not None and rows < prompts:
            self.refuse("train_dataset", f"it has {rows} rows, but a batch needs {prompts}")
        elif rows is None and args.max_steps <= 0:
            self.refuse("max_steps", "it is needed where the data has no length")
        # An epoch leaves out its last batch, if that is not full.
        in_epoch = rows and math.ceil(rows // prompts * pieces * iterations / accumulated)
        self.updates_per_epoch = max(1, in_epoch or args.max_steps)
        self.updates = args.max_steps
        if args.max_steps <= 0:
            self.updates = math.ceil(args.num_train_epochs * self.updates_per_epoch)
        self.settings |= {"updates": self.updates, "learner.ranks": args.world_size}

    def _convert_optimizer(self) -> None:
        args = self._args
        if _plain(args.optim) not in ADAMW_KINDS:
            self.refuse("optim", "the optimizer is AdamW; set adamw_torch")
        elif "bit" in _plain(args.optim):
            self.ignored.append("optim")
        self.settings["optimizer.betas"] = [args.adam_beta1, args.adam_beta2]
        kind, options = _plain(args.lr_scheduler_type), dict(args.lr_scheduler_kwargs or {})
        if kind not in SCHEDULES:
            self.refuse("lr_scheduler_type", f"it must be one of {', '.join(SCHEDULES)}")
        self.settings["optimizer.schedule"] = SCHEDULES.get(kind)
        if kind != "constant":  # which has no warm-up in transformers
            warmup = args.warmup_steps or getattr(args, "warmup_ratio", None) or 0
            self.settings["optimizer.warmup_steps"] = warmup
        if kind == "cosine_with_min_lr":
            rate = float(options.pop("min_lr", 0)) / (args.learning_rate or 1)
            self.settings["optimizer.min_lr_rate"] = options.pop("min_lr_rate", rate)
        for name in options:
            self.refuse(
                f"lr_scheduler_kwargs.{name}", "only cosine_with_min_lr has any, for its end"
            )

    def _convert_loss(self) -> None:
        args, settings = self._args, self.settings
        if args.loss_type == "bnpo" and args.per_device_train_batch_size == 1:
            settings["grpo.loss_type"] = "grpo"  # as TRL takes the mean within each device's batch
        settings.setdefault("grpo.epsilon_high", args.epsilon)
        if args.multi_objective_aggregation == "sum_then_normalize":
            scale = args.scale_rewards
            settings["grpo.scale_rewards"] = {True: "group", False: "none"}.get(scale, scale)
        # Without vLLM, TRL takes its sampler's log-probs for the learner's.
        corrects = args.use_vllm and args.vllm_importance_sampling_correction
        settings["grpo.correction"] = args.vllm_importance_sampling_mode if corrects else "none"
        limit = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max
        settings["grpo.correction_max"] = limit or 1e9

    def _convert_sampling(self) -> None:
        args = self._args
        if args.max_completion_length is None:
            self.refuse("max_completion_length", "it must be a number; a high one costs nothing")
        for name, value in (args.generation_kwargs or {}).items():
            if name in GENERATION_KWARGS:
                self.settings[f"rollout.{GENERATION_KWARGS[name]}"] = value
            elif name == "temperature" and value != args.temperature:
                self.refuse(
                    "generation_kwargs.temperature",
                    "cohort samples at the loss's temperature; set temperature instead",
                )
            elif name != "temperature" and (name, value) != ("do_sample", True):
                self.refuse(
                    f"generation_kwargs.{name}", f"only {', '.join(GENERATION_KWARGS)} apply"
                )
        self.settings["rollout.top_k"] = max(0, self.settings.get("rollout.top_k") or 0)
        self.settings["eval.temperature"] = self.settings["rollout.temperature"]
        group = args.num_generations_eval or args.num_generations
        self.settings["eval.num_generations"] = group
        self.eval_prompts_per_call = max(
            1, args.per_device_eval_batch_size * args.world_size // group
        )
        self.settings["log.samples"] = "all" if args.log_completions else 1

    def _convert_model(self) -> None:
        args = self._args
        self.settings["device"] = "cpu" if args.use_cpu else "auto"
        mode = "fp16-mixed" if args.fp16 else "bf16-mixed" if args.bf16 else "fp32"
        self.settings["precision.mode"] = mode
        recomputes = getattr(args, "activation_checkpointing", None)
        recomputes = args.gradient_checkpointing if recomputes is None else recomputes
        self.settings["learner.activation_checkpointing"] = "auto" if recomputes else False
        for name, value in (args.model_init_kwargs or {}).items():
            if name in ("revision", "trust_remote_code", "quantization_config") or not value:
                continue
            if name in IGNORED_MODEL_KWARGS:
                self.ignored.append(f"model_init_kwargs.{name}")
            else:
                self.refuse(f"model_init_kwargs.{name}", "load the model yourself, and pass that")

    def _convert_saving(self) -> None:
        args = self._args
        if (args.metric_for_best_model or "").removeprefix("eval_") == "loss":
            self.refuse("metric_for_best_model", 'an evaluation has no loss; set it to "reward"')
        if args.save_strategy == "best" and not args.metric_for_best_model:
            self.refuse("save_strategy", 'best needs a metric_for_best_model, such as "reward"')
        if args.push_to_hub and args.hub_strategy not in ("end", "every_save"):
            self.refuse("hub_strategy", "only models are pushed; set it to end or every_save")
        self.settings["checkpoint.keep"] = args.save_total_limit or "all"

    def add_balancing_loss(self, model_config: Any) -> None:
        """As in TRL, its weight is by default the model's own."""
        weight = self._args.router_aux_loss_coef
        has_experts = getattr(model_config, "num_local_experts", 0) or getattr(
            model_config, "num_experts", 0
        )
        if weight is None and has_experts and hasattr(model_config, "output_router_logits"):
            weight = getattr(model_config, "router_aux_loss_coef", 0)
        self.settings["grpo.router_aux_loss_coef"] = weight or 0

    def add_tools(self) -> None:
        if (iterations := self._args.max_tool_calling_iterations) is not None:
            self.settings["rollout.max_turns"] = iterations + 1
