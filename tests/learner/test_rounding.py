"""Dither, from a stored model through training to an export."""

import json

import numpy as np
import pytest
import torch
import xxhash
from peft import PeftModel
from safetensors.torch import load_file

from oracles import assert_close, of_step, token_logprobs
from tiny_models import load_model, make_model

# Enough weights that some thousands change their value at a rate of 2e-6.
WIDE = {"hidden_size": 128, "intermediate_size": 512, "initializer_range": 0.05}


def dither(name, masters, dtype=torch.bfloat16):
    """As docs/file-formats.md defines it, in fp64."""
    x = np.arange(masters.numel(), dtype=np.uint64) + xxhash.xxh3_64_intdigest(name.encode())
    x = x.astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    noise = torch.from_numpy((x >> 16) / 65536).view(masters.shape)
    size, limits = masters.double().abs(), torch.finfo(dtype)
    gap = size.clamp_min(limits.smallest_normal).log2().floor().exp2() * limits.eps
    return ((size / gap + noise).floor() * gap).copysign(masters).to(dtype)


def share_kept(start, values, masters):
    """The values' change, projected on the masters'."""
    first, shown, moved = (
        torch.cat([weights[name].double().flatten() for name in values])
        for weights in (start, values, masters)
    )
    return ((shown - first) @ (moved - first) / (moved - first).square().sum()).item()


def masters_of(run, step):
    state = run.state(step).items()
    return {name.removeprefix("master/"): value for name, value in state if "master/" in name}


def export(project, *options):
    _, stderr = project.run("export", "out", "-".join(["to", *options]), *options)
    return project.folder / "-".join(["to", *options]), stderr


@pytest.mark.parametrize(
    ("mode", "dtype"), [("bf16-mixed", torch.bfloat16), ("fp16-mixed", torch.float16)]
)
def test_values_follow_small_updates_and_the_metric_says_so(project, mode, dtype):
    stored = load_file(make_model(project.folder / "m", dtype=dtype, **WIDE) / "model.safetensors")
    options = ["model.path=m", f"precision.mode={mode}", "optimizer.learning_rate=2e-6"]
    options += ["steps=4", "checkpoint={every: 1, keep: all}", "learner.ranks=3"]
    options += ["precision.initial_scale_power=8"] * (dtype == torch.float16)
    run = project.train(*options)
    nearest = project.train(*options, "precision.rounding=nearest", output="nearest")
    assert of_step(run.samples, 1) == of_step(nearest.samples, 1)  # both start at the stored bits
    assert run.column("logprob_gap/max") == [0] * 4
    assert ("can undo the training" in run.stderr) == (dtype == torch.float16)

    def values_after(step):
        masters = masters_of(run, step).items()
        return {n: dither(n, m, dtype) if stored[n].ndim == 2 else m for n, m in masters}

    assert_close({n: value.flatten() for n, value in run.weights.items()}, values_after(4), atol=0)
    assert 0.9 < share_kept(stored, run.weights, masters_of(run, 4)) < 1.1
    assert share_kept(stored, nearest.weights, masters_of(nearest, 4)) < 0.6
    first = share_kept(stored, values_after(1), masters_of(run, 1))
    assert run.metrics[0]["visible_updates"] == pytest.approx(first, rel=1e-4)
    assert nearest.metrics[0]["visible_updates"] < 0.3


def test_an_fp32_run_keeps_its_training_in_bf16(project):
    model = make_model(project.folder / "m", dtype=torch.bfloat16, **WIDE)
    options = ["model.path=m", "precision.mode=fp32", "optimizer.learning_rate=2e-6", "steps=4"]
    run = project.train(*options)
    assert run.column("visible_updates") == pytest.approx([1] * 4)
    assert "`cohort export RUN OUT --dtype bf16` keeps it" in run.stderr

    folder, stderr = export(project, "--dtype", "bf16")
    exported = load_file(folder / "model.safetensors")
    assert not stderr
    assert load_model(folder, "auto").dtype == torch.bfloat16
    torch.testing.assert_close(
        exported, {name: dither(name, value) for name, value in run.weights.items()}, rtol=0, atol=0
    )
    assert 0.9 < share_kept(load_file(model / "model.safetensors"), exported, run.weights) < 1.1
    assert "fp8" in project.run("export", "out", "no", "--dtype", "fp8", status=2)[1]


@pytest.fixture
def on_grid(project, tiny_model):
    """The settings that name the tiny model as the oracle dithers it."""
    rounded = load_model(tiny_model)
    for name, weight in rounded.named_parameters():
        if weight.ndim == 2:
            weight.data = dither(name, weight.data).float()
    rounded.save_pretrained(make_model(project.folder / "rounded"))
    return "model.path=rounded", "precision.rounding=nearest"


@pytest.mark.parametrize("lora_rank", [0, 2], ids=["trained", "frozen"])
def test_an_fp32_model_is_dithered_as_it_loads(project, on_grid, lora_rank):
    options = ["steps=1", f"model.lora.rank={lora_rank}", "learner.ranks=2"]
    expected = project.train(*options, *on_grid).samples
    assert project.train(*options, output="dithered").samples == expected


def test_eval_rounds_as_the_key_says(project, on_grid):
    def score(*options):
        command = ["eval", "run.yaml", "data.eval=rows.jsonl", "eval.temperature=1", *options]
        return json.loads(project.run(*command)[0])["eval/reward"]

    many = "eval.num_generations=40"  # so that some token differs
    assert score(many, *on_grid) == score(many) != score(many, "precision.rounding=nearest")


def test_a_small_adapter_survives_a_merge_into_bf16(project):
    base = make_model(project.folder / "base", dtype=torch.bfloat16, **WIDE)
    options = ["model={path: base, lora: {rank: 8, alpha: 8}}", "optimizer.learning_rate=1e-5"]
    run = project.train(*options, "steps=3")
    assert "`cohort export RUN OUT --merge --dtype bf16` keeps it" in run.stderr

    def objective(model):
        with torch.no_grad():
            return sum(s["advantage"] * token_logprobs(model, s).sum().item() for s in run.samples)

    start = objective(load_model(base, torch.float64))
    adapted = PeftModel.from_pretrained(load_model(base, torch.float64), run.folder / "model")
    gain = objective(adapted) - start
    merged = load_model(export(project, "--merge", "--dtype", "bf16")[0], torch.float64)
    cast = adapted.merge_and_unload().bfloat16().double()
    cast.model.rotary_emb = merged.model.rotary_emb  # which the cast rounded too
    assert (objective(merged) - start) / gain == pytest.approx(1, abs=0.2)
    assert (objective(cast) - start) / gain < 0.3

    name = "adapter_model.safetensors"
    factors = load_file(export(project, "--dtype", "bf16")[0] / name)
    for key, master in load_file(run.folder / "model" / name).items():
        assert torch.equal(factors[key], dither(key.removeprefix("base_model.model."), master))
