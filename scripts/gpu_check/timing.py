"""A step of cohort beside transformers' `generate` and a plain PyTorch update."""

import gc
import statistics
import time
from typing import Any

import task
import torch
from training import Machine, read_lines

PROMPTS, GENERATIONS = 8, 8
PROMPT_TOKENS, COMPLETION_TOKENS = 128, 256
MICRO_BATCH = 16  # sequences, for both
STEPS = 4  # of which the first warms up
TARGET = 3
MAX_GAP = 0.3  # between the log-probs of sampler and learner


def baseline_step(model: Any, optimizer: Any, prompts: Any, length: int) -> dict[str, float]:
    """bf16 autocast over fp32 weights, and one on-policy update."""

    def now() -> float:
        if prompts.is_cuda:
            torch.cuda.synchronize()
        return time.monotonic()

    autocast = torch.autocast(prompts.device.type, torch.bfloat16)
    began = now()
    with autocast:
        ids = model.generate(
            prompts.repeat_interleave(GENERATIONS, 0),
            attention_mask=prompts.new_ones(PROMPTS * GENERATIONS, PROMPT_TOKENS),
            do_sample=True,
            top_k=0,
            min_new_tokens=length,
            max_new_tokens=length,
        )
    sampled = now()
    rewards = torch.tensor(task.spread(ids[:, -length:].tolist())).view(-1, GENERATIONS)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    weights = advantages.view(-1, 1).to(ids.device) / (len(ids) * length)
    for batch, weight in zip(ids.split(MICRO_BATCH), weights.split(MICRO_BATCH), strict=True):
        with autocast:
            logits = model(batch[:, :-1], logits_to_keep=length, use_cache=False).logits
        logprobs = logits.float().log_softmax(-1).gather(2, batch[:, -length:, None])
        (-weight * logprobs.squeeze(2)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    ended = now()
    return {
        "time/rollout": sampled - began,
        "time/learn": ended - sampled,
        "tokens_per_second": len(ids) * length / (ended - began),
    }


def time_baseline(machine: Machine, length: int) -> list[dict[str, float]]:
    shape, device = (task.TINY, "cpu") if machine.is_rehearsal else (task.QWEN_1_5B, "cuda")
    model = task.make(machine.folder / "timed", shape, PROMPT_TOKENS, device)
    rows = read_lines(machine.folder / "timed/rows.jsonl")[:PROMPTS]
    prompts = torch.tensor(
        [[int(digit) + 1 for digit in row["prompt"]] for row in rows], device=device
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    return [baseline_step(model, optimizer, prompts, length) for _ in range(STEPS)]


def time_cohort(machine: Machine, length: int) -> list[dict[str, float]]:
    settings = {
        "rollout.prompts_per_step": PROMPTS,
        "rollout.num_generations": GENERATIONS,
        "rollout.max_completion_length": length,
        "learner.micro_batch_tokens": MICRO_BATCH * (PROMPT_TOKENS + length),
    }
    with machine.train("speed", "timed", "spread", settings) as run:
        run.await_step(STEPS)  # it is killed then, which spares a checkpoint of 18 GB
    prompt = read_lines(run.folder / "samples.jsonl")[0]["prompt_ids"]
    run.require(len(prompt) == PROMPT_TOKENS, "has other prompts than the baseline")
    return run.metrics()[:STEPS]


def compare(machine: Machine) -> str:
    length = 4 if machine.is_rehearsal else COMPLETION_TOKENS
    theirs = time_baseline(machine, length)
    gc.collect()
    torch.cuda.empty_cache()
    ours = time_cohort(machine, length)

    def median(steps: list[dict[str, float]], name: str) -> float:
        return statistics.median(step[name] for step in steps[1:])

    lines = ["| | Tokens per second | Sampling, s | Learning, s |", "|---|---|---|---|"]
    for trainer, steps in {"cohort": ours, "transformers and PyTorch": theirs}.items():
        speed, sampling, learning = (
            median(steps, name) for name in ("tokens_per_second", "time/rollout", "time/learn")
        )
        lines.append(f"| {trainer} | {speed:.0f} | {sampling:.2f} | {learning:.2f} |")
    if machine.is_rehearsal:
        return "\n".join([*lines, "", "A tiny model on the CPU: these figures mean nothing."])
    ratio = median(ours, "tokens_per_second") / median(theirs, "tokens_per_second")
    gap = max(step["logprob_gap/max"] for step in ours)
    text = "\n".join([*lines, "", f"cohort is {ratio:.1f} times as fast. Its gap is {gap:.1e}."])
    if not gap < MAX_GAP:
        raise RuntimeError(f"{text} Rounding explains at most {MAX_GAP}.")
    if ratio < TARGET:
        raise RuntimeError(f"{text} The target is {TARGET} times.")
    return text
