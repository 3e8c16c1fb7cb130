"""Times another trainer: peers.py PEER WORKLOAD MODEL RESULT. It writes its steps as JSON.

All train in bf16 autocast over fp32 weights, without activation checkpointing, as cohort does.
"""

import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

import task
from workloads import Workload

STEPS = 3  # of which the first warms up
MICRO_BATCH_TOKENS = 8192
LORA_TARGETS = r".*\.(q|k|v|o|gate|up|down)_proj"  # cohort's default
Step = dict[str, float]  # its completions' `tokens`, `sampling_s`, and `step_s` if it also trains


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.monotonic()


def prompt_ids(workload: Workload, step: int) -> list[list[int]]:
    count = workload.batch.prompts
    texts = task.make_prompts(workload.batch.prompt_tokens)[step * count :][:count]
    return [[int(digit) + 1 for digit in text] for text in texts]


def micro_batch_sequences(workload: Workload) -> int:
    """A power of two, so that it divides the batch."""
    batch = workload.batch
    most = MICRO_BATCH_TOKENS // (batch.prompt_tokens + batch.max_completion_tokens)
    return min(1 << max(0, most.bit_length() - 1), batch.prompts * batch.generations)


def can_run(peer: str, workload: Workload) -> bool:
    """vLLM samples from the model without an adapter."""
    has_lora = peer == "trl" and importlib.util.find_spec("peft") is not None
    return not workload.lora_rank or peer == "vllm" or has_lora


def time_vllm(workload: Workload, model: str) -> list[Step]:
    from vllm import LLM, SamplingParams

    batch = workload.batch
    engine = LLM(
        model,
        max_model_len=batch.prompt_tokens + batch.max_completion_tokens,
        max_num_seqs=batch.prompts * batch.generations,
        gpu_memory_utilization=0.6,
        generation_config="vllm",
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
    )
    sampling = SamplingParams(
        n=batch.generations,
        max_tokens=batch.max_completion_tokens,
        stop_token_ids=workload.stop_ids(),
        logprobs=0,
        detokenize=False,
    )
    steps = []
    for step in range(STEPS):
        prompts = [{"prompt_token_ids": ids} for ids in prompt_ids(workload, step)]
        began = now()
        groups = engine.generate(prompts, sampling, use_tqdm=False)
        tokens = sum(len(output.token_ids) for group in groups for output in group.outputs)
        steps.append({"tokens": tokens, "sampling_s": now() - began})
    return steps


def time_trl(workload: Workload, model: str) -> list[Step]:
    """It samples with vLLM on the same GPU, if that is installed."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    batch = workload.batch
    steps: list[Step] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = now()

        def spread(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
            steps.append(
                {"tokens": sum(map(len, completion_ids)), "sampling_s": now() - self.began}
            )
            return task.spread(completion_ids)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["step_s"] = now() - self.began

    sampling: dict[str, Any] = {"generation_kwargs": {"eos_token_id": workload.stop_ids()}}
    if importlib.util.find_spec("vllm"):
        sampling = {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.25,
            "vllm_max_model_length": batch.prompt_tokens + batch.max_completion_tokens,
            "generation_kwargs": {"stop_token_ids": workload.stop_ids()},
        }
    adapter = None
    if workload.lora_rank:
        from peft import LoraConfig

        adapter = LoraConfig(r=workload.lora_rank, target_modules=LORA_TARGETS)
    micro_batch = micro_batch_sequences(workload)
    config = GRPOConfig(
        output_dir=f"{model}-trl",
        max_steps=STEPS,
        num_generations=batch.generations,
        max_completion_length=batch.max_completion_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch.prompts * batch.generations // micro_batch,
        bf16=True,
        model_init_kwargs={"dtype": torch.bfloat16 if adapter else torch.float32},
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **sampling,
    )
    rows, clock = Dataset.from_dict({"prompt": task.make_prompts(batch.prompt_tokens)}), Clock()
    GRPOTrainer(model, clock.spread, config, rows, callbacks=[clock], peft_config=adapter).train()
    return steps


def time_transformers(workload: Workload, folder: str) -> list[Step]:
    """`generate`, and one plain on-policy update."""
    from transformers import AutoModelForCausalLM

    batch, device = workload.batch, "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    autocast = torch.autocast(device, torch.bfloat16)
    steps = []
    for step in range(STEPS):
        prompts = torch.tensor(prompt_ids(workload, step), device=device)
        prompts = prompts.repeat_interleave(batch.generations, 0)
        began = now()
        with autocast:
            ids = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=True,
                top_k=0,
                pad_token_id=0,
                max_new_tokens=batch.max_completion_tokens,
            )
        sampled = now()
        completions = ids[:, batch.prompt_tokens :]
        stops = torch.isin(completions, torch.tensor(workload.stop_ids(), device=device)).long()
        mask = stops.cumsum(1) == stops  # up to the first stop
        rewards = torch.tensor(task.spread(completions.tolist())).view(-1, batch.generations)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        weights = advantages.view(-1, 1).to(device) * mask / mask.sum()
        length, size = completions.size(1), micro_batch_sequences(workload)
        for rows, weight in zip(ids.split(size), weights.split(size), strict=True):
            with autocast:
                logits = model(rows[:, :-1], logits_to_keep=length, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, rows[:, -length:, None])
            (-weight * logprobs.squeeze(2)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        tokens = mask.sum().item()
        steps.append({"tokens": tokens, "sampling_s": sampled - began, "step_s": now() - began})
    return steps


if __name__ == "__main__":
    # vLLM then needs no network, no second process, and none of its optional libraries.
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    for option in ("ENABLE_V1_MULTIPROCESSING", "USE_FLASHINFER_SAMPLER", "USE_DEEP_GEMM"):
        os.environ.setdefault(f"VLLM_{option}", "0")
    peer, name, model, result = sys.argv[1:]
    timer = {"vllm": time_vllm, "trl": time_trl, "transformers": time_transformers}[peer]
    Path(result).write_text(json.dumps(timer(Workload.named(name), model)))
