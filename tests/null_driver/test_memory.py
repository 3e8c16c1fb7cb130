"""The estimate of `cohort check` against what LibTorch's allocator takes from the driver."""

import re

import pytest
import yaml

from null_runs import take_events, write_hollow_model
from runs import Run, sample_of, wait_until
from workloads import Workload

pytestmark = pytest.mark.cuda_build

MEASURED = [
    (f"{shape}/{batch}{lora}", 80)
    for shape, lora in [("0.5B", ""), ("1.5B", ""), ("7B", "/lora")]
    for batch in ("short", "prompt", "long")
]
MEASURED += [("0.5B/short", 22.5), ("qwen3.5-0.8B/short", 80), ("experts/short", 80)]


def estimate_gib(gpu, options):
    """Without its allowance for libraries."""
    text = gpu.run("check", gpu.config, *options)[0]
    weights, work = re.search(r"with (\S+) of weights.*, (\S+) of activations", text).groups()
    return float(weights) + float(work)


def peak_gib(gpu, options):
    """Of two steps. The run is killed then, which spares a checkpoint of many gigabytes."""
    process, run = gpu.start_training(*options, "steps=3"), Run(gpu.folder / "out")
    wait_until(lambda: len(run.metrics) >= 2 or process.poll() is not None, timeout_s=600)
    process.kill()
    assert len(run.metrics) >= 2, process.stderr.read()
    return max(event["peak_bytes"] for event in take_events(gpu)) / 2**30


def micro_batch_tokens(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["learner"]["micro_batch_tokens"]


@pytest.mark.parametrize(("name", "gib"), sample_of(MEASURED, 0, always=[("0.5B/short", 22.5)]))
def test_the_estimate_is_at_most_a_fifth_over_the_peak(gpu, name, gib):
    gpu.environment["NULL_DRIVER_GIB"] = str(gib)
    options = write_hollow_model(gpu.folder / "model", Workload.named(name))
    estimate, peak = estimate_gib(gpu, options), peak_gib(gpu, options)
    tokens = micro_batch_tokens(gpu.folder / "out")
    print(f"\n| {name} | {gib} | {tokens} | {estimate:.1f} | {peak:.1f} | {estimate / peak:.2f} |")
    assert 1 <= estimate / peak <= 1.2


@pytest.mark.long
@pytest.mark.parametrize(("shape", "gib"), [("14B", 22.5), ("70B", 78)])
def test_a_large_model_trains_in_four_bits(gpu, shape, gib):
    """Of the card, 2 GiB are left for the libraries."""
    gpu.environment["NULL_DRIVER_GIB"] = str(gib)
    options = write_hollow_model(gpu.folder / "model", Workload.named(f"{shape}/short/lora"))
    assert "With model.quantization: nf4, that is about" in gpu.refusal(*options)
    options += ["model.quantization=nf4", "rollout.prompts_per_step=2"]
    estimate, peak = estimate_gib(gpu, options), peak_gib(gpu, options)
    tokens = micro_batch_tokens(gpu.folder / "out")
    print(f"\n| {shape} | {gib} | {tokens} | {estimate:.1f} | {peak:.1f} | {estimate / peak:.2f} |")
    assert peak < gib - 2 and 1 <= estimate / peak <= 1.2


def test_weights_that_cannot_fit_are_refused_before_they_load(gpu):
    options = write_hollow_model(gpu.folder / "model", Workload.named("7B/short"))
    refusal = gpu.refusal(*options)
    assert "take 127.7 GiB of a GPU that has 80.0. To fit, set model.lora.rank" in refusal
    assert not (gpu.folder / "events.jsonl").exists()
