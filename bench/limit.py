"""The limit of a step: its matmuls, at the best rate that any library reaches on this machine."""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from measure import COHORT, output_of


def cpu_name() -> str:
    [name, *_] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name}"


def cpu_flags() -> set[str]:
    return set(re.findall(r"flags\s*: (.*)", Path("/proc/cpuinfo").read_text())[0].split())


def precisions() -> list[str]:
    """Emulated bf16 is several times slower than fp32, so it is tried only where it is native."""
    return ["fp32", "bf16"] if cpu_flags() & {"avx512_bf16", "amx_bf16"} else ["fp32"]


def active_weights(settings: dict[str, Any]) -> int:
    """Those of the blocks' matrices that multiply one token."""
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    kinds = settings.get("layer_types") or [""] * settings["num_hidden_layers"]
    recurrent = kinds.count("linear_attention")
    rows = (3 if recurrent else 2) * heads + 2 * settings["num_key_value_heads"]  # with a gate
    mixers = (len(kinds) - recurrent) * rows * (settings.get("head_dim") or hidden // heads)
    if recurrent:
        keys = settings["linear_num_key_heads"] * settings["linear_key_head_dim"]
        values = settings["linear_num_value_heads"] * settings["linear_value_head_dim"]
        mixers += recurrent * (2 * keys + 3 * values)
    mlp = 3 * settings["intermediate_size"] * settings.get("num_experts_per_tok", 1)
    return int(hidden * (mixers + len(kinds) * mlp))


def flops(settings: dict[str, Any], samples: list[dict[str, Any]], trains_all: bool) -> float:
    """Of the weights' matmuls: one forward pass and two backward, of which a frozen base needs one.
    A prompt counts once for its group. Attention and recomputing count nothing."""
    hidden, blocks = settings["hidden_size"], active_weights(settings)
    prompts = sum({s["group"]: len(s["prompt_ids"]) for s in samples}.values())
    completions = sum(len(sample["completion_ids"]) for sample in samples)
    inputs = prompts + completions - len(samples)
    one_pass = 2 * (inputs * blocks + completions * hidden * settings["vocab_size"])
    return float((3 if trains_all else 2) * one_pass)


def pytorch_rate() -> float:
    import torch

    best = 0.0
    for precision in precisions():
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        left, right, out = torch.randn(3, 2048, 2048, dtype=dtype)
        for _ in range(5):
            began = time.perf_counter()
            torch.mm(left, right, out=out)
            best = max(best, 2 * 2048**3 / (time.perf_counter() - began))
    return best


def best_rate() -> float:
    """FLOP/s, of PyTorch's matmul or of cohort's own."""
    options = [
        "--benchmark_filter=forward/tuned_(fp32|bf16)/2048",
        "--benchmark_format=json",
        "--benchmark_min_time=0.2s",
        "--benchmark_repetitions=3",
    ]
    own = json.loads(output_of(COHORT.with_name("cohort_bench_ops"), *options))["benchmarks"]
    # In a process of its own, so that its threads and memory are gone afterwards.
    return max(
        float(output_of(sys.executable, __file__)),
        *(float(run["FLOP"]) for run in own if run["run_type"] == "iteration"),
    )


if __name__ == "__main__":
    print(pytorch_rate())
