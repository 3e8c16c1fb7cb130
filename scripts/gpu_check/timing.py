"""A step of cohort beside transformers' `generate` and a plain PyTorch update."""

import json
import statistics
import sys
import time
from typing import Any

import torch

import task
from machine import Machine, read_lines

PROMPTS, GENERATIONS = 8, 8
PROMPT_TOKENS, COMPLETION_TOKENS = 128, 256
MICRO_BATCH = 16  # sequences, for both
STEPS = 4  # of which the first warms up
TARGET = 3
MAX_GAP = 0.5  # between the log-probs of sampler and learner
COLUMNS = {
    "tokens_per_second": "Tokens per second",
    "time/rollout": "Sampling, s",
    "time/learn": "Learning, s",
}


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
            pad_token_id=0,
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


def make_model(machine: Machine) -> Any:
    if machine.is_rehearsal:
        return task.make_model("qwen2", task.TINY, "cpu")
    return task.make_model("qwen2", task.QWEN_1_5B, "cuda")


def completion_tokens(machine: Machine) -> int:
    return 4 if machine.is_rehearsal else COMPLETION_TOKENS


def report(machine: Machine, trainer: str, steps: list[dict[str, float]]) -> None:
    """Prints the medians. Once both trainers have been timed, it compares them."""
    medians = {name: statistics.median(step[name] for step in steps[1:]) for name in COLUMNS}
    print("| " + " | ".join(COLUMNS.values()) + " |\n|---|---|---|")
    print("| {:.0f} | {:.2f} | {:.2f} |\n".format(*medians.values()))
    if machine.is_rehearsal:
        print("A tiny model on the CPU: these figures mean nothing.\n")
    file = machine.logs / "speeds.json"
    speeds = json.loads(file.read_text()) if file.exists() else {}
    speeds[trainer] = medians["tokens_per_second"]
    file.write_text(json.dumps(speeds))
    if len(speeds) == 2:
        ratio = speeds["cohort"] / speeds["baseline"]
        print(f"cohort is {ratio:.1f} times as fast as the baseline. The target is {TARGET}.\n")


def time_baseline(machine: Machine) -> None:
    model = make_model(machine)
    ids = [
        [int(digit) + 1 for digit in text] for text in task.make_prompts(PROMPT_TOKENS)[:PROMPTS]
    ]
    prompts = torch.tensor(ids, device=model.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    length = completion_tokens(machine)
    steps = [baseline_step(model, optimizer, prompts, length) for _ in range(STEPS)]
    report(machine, "baseline", steps)


def time_cohort(machine: Machine) -> None:
    model = machine.scratch / "model"
    task.write(model, make_model(machine).bfloat16(), PROMPT_TOKENS)
    torch.cuda.empty_cache()
    length = completion_tokens(machine)
    settings = {
        "rollout.prompts_per_step": PROMPTS,
        "rollout.num_generations": GENERATIONS,
        "rollout.max_completion_length": length,
        "learner.micro_batch_tokens": MICRO_BATCH * (PROMPT_TOKENS + length),
        "checkpoint.every": 0,
    }
    with machine.train(machine.run_folder("speed"), model, settings) as run:
        # It is killed then, which spares a checkpoint of 18 GB.
        run.wait_until(lambda: len(run.metrics()) >= STEPS, f"reach step {STEPS}")
    prompt = read_lines(run.folder / "samples.jsonl")[0]["prompt_ids"]
    run.require(len(prompt) == PROMPT_TOKENS, "has other prompts than the baseline")
    steps = run.metrics()[:STEPS]
    report(machine, "cohort", steps)
    gap = max(step["logprob_gap/max"] for step in steps)
    print(f"`logprob_gap/max` is {gap:.1e}.")
    if not gap < MAX_GAP:
        sys.exit(f"Rounding explains a gap of at most {MAX_GAP}.")
