"""Trains a tiny model in many ways, and holds each run's last step to transformers.

Whatever was sampled, the step's log-probs and its gradient must be those that transformers computes
from the checkpoint before it. So no check depends on luck in learning.
"""

import copy
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file

import task
from families import FAMILIES, name_in_checkpoint
from machine import Machine, Run, read_lines

STEPS = 3
LORA_SCALE = 4
SETTINGS = {
    "steps": STEPS,
    "rollout.prompts_per_step": 2,
    "rollout.max_completion_length": 8,
    # Adam's first moment is then the last gradient itself.
    "optimizer": {"learning_rate": 1e-3, "betas": [0, 0.999], "max_grad_norm": 0},
    "grpo.correction": "none",
    "checkpoint": {"every": 1, "keep": 2},
}
# Of a log-prob, and of the gradient relative to its norm. Rounding gives a fraction of each.
TOLERANCES = {"fp32": 1e-3, "fp16-mixed": 0.03, "fp8-mixed": 1.0}
BF16_TOLERANCE = 0.2


@dataclass
class Case:
    name: str
    settings: dict[str, Any]
    family: str = "qwen2"
    gpus: int = 1  # that it needs
    resumes: bool = False
    broadcasts: bool = False
    kills_worker: bool = False


def read_state(run: Run, step: int, kind: str) -> dict[str, Any]:
    """Returns one kind of a checkpoint's flat tensors, by their parameters' names."""
    pieces: dict[str, list[Any]] = {}
    for file in sorted(run.folder.glob(f"checkpoints/step_{step}/shard_*")):
        for key, piece in load_file(file).items():
            if key.startswith(f"{kind}/"):
                pieces.setdefault(key.removeprefix(f"{kind}/"), []).append(piece.float())
    return {name: torch.cat(parts) for name, parts in pieces.items()}


def weights_with(model: Any, trained: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's weights, with the trained ones in place or their adapters merged."""
    weights = {}
    for name, initial in model.named_parameters():
        own = name_in_checkpoint(name)
        weights[name] = trained.get(own, initial.detach()).view(initial.shape)
        a, b = (trained.get(own.replace(".weight", f".lora_{x}.weight")) for x in "AB")
        if a is not None and b is not None and initial.dim() == 2:
            product = b.view(initial.shape[0], -1) @ a.view(-1, initial.shape[1])
            weights[name] = weights[name] + LORA_SCALE * product
    return weights


def logprobs_of(model: Any, weights: dict[str, Any], samples: list[dict[str, Any]]) -> Any:
    parts = []
    for sample in samples:
        prompt, completion = sample["prompt_ids"], sample["completion_ids"]
        ids = torch.tensor([prompt + completion])
        logits = torch.func.functional_call(model, weights, ids).logits[0]
        logprobs = logits[len(prompt) - 1 : -1, : -task.SPARE_ROWS].log_softmax(-1)
        parts.append(logprobs[range(len(completion)), completion])
    return torch.cat(parts)


def errors_of(run: Run, model: Any) -> tuple[float, float]:
    """Returns the largest error of a sampled log-prob, and the gradient's relative error."""
    samples = [line for line in read_lines(run.folder / "samples.jsonl") if line["step"] == STEPS]
    sampled = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    trained = {k: v.requires_grad_() for k, v in read_state(run, STEPS - 1, "master").items()}
    expected = logprobs_of(model, weights_with(model, trained), samples)
    initial = logprobs_of(model, weights_with(model, {}), samples)
    is_new = (sampled - expected).norm() < (sampled - initial).norm()
    run.require(bool(is_new), "sampled with its first weights")

    advantages = torch.tensor([s["advantage"] for s in samples for _ in s["completion_ids"]])
    (-advantages * expected).mean().backward()
    gradients = read_state(run, STEPS, "exp_avg")
    ours = torch.cat([gradients[name] for name in trained])
    theirs = torch.cat([weight.grad for weight in trained.values()])
    return (sampled - expected).abs().max().item(), ((ours - theirs).norm() / theirs.norm()).item()


def train_tiny(machine: Machine, case: Case, model: Any) -> str:
    folder, model_folder = machine.run_folder(case.name), machine.scratch / case.family
    settings = SETTINGS | case.settings
    if case.resumes:
        with machine.train(folder, model_folder, settings | {"steps": 1}) as run:
            run.finish()
    gate = {"GPU_CHECK_GATE": str(folder.with_suffix(".gate"))} if case.kills_worker else {}
    with machine.train(folder, model_folder, settings, **gate) as run:
        if case.kills_worker:
            run.kill_worker_at_gate()
        run.finish()
    run.require((folder / "report.html").exists(), "wrote no report")
    logprob_error, gradient_error = errors_of(run, model)
    gap = max(line["logprob_gap/max"] or 0 for line in run.metrics())
    tolerance = TOLERANCES.get(case.settings.get("precision.mode", ""), BF16_TOLERANCE)
    row = f"{logprob_error:.1e} | {gap:.1e} | {gradient_error:.1e} | {tolerance}"
    is_close = logprob_error < tolerance and gap < tolerance and gradient_error < tolerance / 2
    run.require(is_close, f"has errors over its limit: {row}")
    if case.broadcasts:
        logs = "".join(file.read_text() for file in folder.glob("logs/worker-*"))
        run.require(f"version {STEPS} by broadcast" in logs, "gave up on the broadcast")
        run.require(case.kills_worker or "failed" not in logs, "had a broadcast that failed")
    return f"| {case.name} | {row} |"


def check_cases(machine: Machine, cases: list[Case]) -> None:
    models = {case.family: task.make_model(case.family, task.TINY, "cpu") for case in cases}
    for family, model in models.items():
        task.write(machine.scratch / family, model, prompt_tokens=9)
        for module in model.modules():  # cohort pads nothing, so the padding token's row trains too
            if isinstance(module, torch.nn.Embedding):
                module.padding_idx = None
    print("| Run | Log-probs | `logprob_gap/max` | Gradient | Limit |\n" + "|---" * 5 + "|")
    errors = []
    with ThreadPoolExecutor(machine.jobs) as pool:
        runs = [pool.submit(train_tiny, machine, c, copy.deepcopy(models[c.family])) for c in cases]
        for case, run in zip(cases, runs, strict=True):
            error = run.exception()
            print(f"| {case.name} | FAILED | | | |" if error else run.result())
            errors += traceback.format_exception(error, limit=-1) if error else []
    if errors:
        sys.exit("".join(errors))


def each_mode(machine: Machine) -> None:
    modes = ["bf16-mixed", "fp32", "bf16-pure"] + ["fp8-mixed"] * machine.has_fp8
    fp16 = {"precision.mode": "fp16-mixed", "precision.initial_scale_power": 8}
    lora = {
        "model.lora": {"rank": 8, "alpha": 8 * LORA_SCALE},
        "grpo.beta": 1e-4,  # too small to show in the gradient
        "rollout.top_k": 40,
        "rollout.top_p": 0.95,
    }
    held_prompt = {"learner.activation_checkpointing": True, "learner.micro_batch_tokens": 32}
    cases = [Case(mode, {"precision.mode": mode}) for mode in modes]
    cases += [
        Case("fp16-mixed", fp16),
        Case("reference ops", {"kernels": "reference"}),
        Case("LoRA, KL, top-k and top-p", lora),
        Case("Qwen3, activation checkpointing and a held prompt", held_prompt, family="qwen3"),
        Case("an offloaded optimizer, resumed", {"learner.offload_optimizer": True}, resumes=True),
    ]
    check_cases(machine, cases)
    if not machine.has_fp8:
        print("\nThis GPU has no FP8.")


def each_family(machine: Machine) -> None:
    fp16 = {
        "precision.mode": "fp16-mixed",
        "precision.initial_scale_power": 8,
    }  # which rounds least
    check_cases(machine, [Case(family, fp16, family) for family in FAMILIES])


def each_placement(machine: Machine) -> None:
    worker = {"rollout.workers": 1}
    shards = {"learner.ranks": 2}
    cases = [
        Case("workers that share a GPU", {"rollout.workers": machine.gpus}),
        Case("two shards", shards, gpus=2),
        Case("a broadcast and a killed worker", worker, gpus=2, broadcasts=True, kills_worker=True),
        Case("a broadcast from two shards", shards | worker, gpus=3, broadcasts=True),
        Case("two replicas of two shards", {"learner": {"ranks": 4, "shard_size": 2}}, gpus=4),
    ]
    check_cases(machine, [case for case in cases if case.gpus <= machine.gpus])
    if left_out := [case.name for case in cases if case.gpus > machine.gpus]:
        print(f"\nToo few GPUs for: {'; '.join(left_out)}.")
