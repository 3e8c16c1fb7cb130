"""Asks a GPU which of PyTorch's kernels give a token the same bits in any batch, and at what cost.

On a CPU cohort's own kernels do, which keeps `logprob_gap/max` at 0. This tells what that would
take on a GPU. It fails only if a call raises.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from machine import Machine

# The inputs and outputs of a matmul.
MATMULS = {
    "1.5B qkv": (1536, 2048),
    "1.5B gate and up": (1536, 17_920),
    "1.5B down": (8960, 1536),
    "0.5B down": (4864, 896),
    "7B down": (18_944, 3584),
    "LoRA's A": (1536, 16),
    "LoRA's B": (16, 1536),
}
ROWS = [1, 2, 7, 8, 16, 24, 32, 40, 64, 72, 96, 128, 160, 256, 320, 512, 1000, 2048, 4096]
TIMED_ROWS = [32, 256, 8192]
HEADS = [(12, 2, 128), (14, 2, 64), (16, 8, 128), (8, 2, 256)]  # all, those of the keys, their size
KEYS = 700  # of the longest sequence


def microseconds(call: Callable[[], Any], device: str) -> float:
    """On a GPU it times a graph of the calls, so that the host does not count."""
    repeats = 20

    def run() -> None:
        for _ in range(repeats):
            call()

    call()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        graph.replay()
        torch.cuda.synchronize()
    began = time.perf_counter()
    if device == "cuda":
        graph.replay()
        torch.cuda.synchronize()
    else:
        run()
    return (time.perf_counter() - began) * 1e6 / repeats


def probe_matmul(name: str, inputs: int, outputs: int, device: str) -> None:
    x, weight = (
        torch.randn(rows, inputs, device=device, dtype=torch.bfloat16)
        for rows in (max(TIMED_ROWS), outputs)
    )
    whole = x @ weight.T
    differ = [n for n in ROWS if not torch.equal(x[3:][:n].clone() @ weight.T, whole[3:][:n])]
    times = [microseconds(partial(torch.mm, x[:n], weight.T), device) for n in TIMED_ROWS]
    print(f"| {name} | {', '.join(f'{each:.0f}' for each in times)} | {differ or 'none'} |")


def probe_matmuls(title: str, shapes: dict[str, tuple[int, int]], device: str) -> None:
    print(f"| {title} | µs at {TIMED_ROWS} rows | Rows whose bits differ from a batch of 8192 |")
    print("|---|---|---|")
    for name, shape in shapes.items():
        probe_matmul(name, *shape, device)
    print()


def probe_attention(heads: int, kv_heads: int, size: int, sequences: int) -> None:
    """Decodes one token of each sequence, beside a causal pass over all their tokens."""

    def starts(step: int) -> Any:
        return torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * step

    def attend(queries: Any, each: int, counts: Any = None) -> Any:
        return torch.ops.aten._flash_attention_forward(
            *(queries, keys, values, starts(each), starts(KEYS), each, 1024),
            *(0.0, counts is None, False),
            seqused_k=counts,
        )[0]

    queries, keys, values = (
        torch.randn(sequences * KEYS, count, size, device="cuda", dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads)
    )
    counts = torch.randint(1, KEYS + 1, (sequences,), device="cuda", dtype=torch.int32)
    rows = (starts(KEYS)[:-1] + counts - 1).long()
    expected, group = attend(queries, KEYS)[rows], heads // kv_heads

    def folded(by_token: Any) -> Any:
        return by_token.unflatten(1, (kv_heads, group)).transpose(1, 2).flatten(0, 1).contiguous()

    cells = []
    for own, each, right in (
        (queries[rows], 1, expected),
        (folded(queries[rows]), group, folded(expected)),
    ):
        call = partial(attend, own, each, counts)
        cells.append(f"{(call() != right).float().mean():.4f} | {microseconds(call, 'cuda'):.0f}")
    print(f"| {heads}/{kv_heads} of {size} | {sequences} | {' | '.join(cells)} |")


def probe(machine: Machine) -> None:
    if machine.is_rehearsal:
        print("One small matmul on the CPU, which has no flash attention.\n")
        probe_matmuls("Matmul", {"tiny": (16, 16)}, "cpu")
        return
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # as in cohort
    probe_matmuls("Matmul", MATMULS, "cuda")
    print("| Heads | Sequences | Share of outputs that differ | µs | With folded heads | µs |")
    print("|---" * 6 + "|")
    for heads in HEADS:
        for sequences in (8, 256):
            probe_attention(*heads, sequences)
    print()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    probe_matmuls("cuBLASLt without split-K", MATMULS, "cuda")
