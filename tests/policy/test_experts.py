"""What only experts and recurrences have: layouts on disk, ties, replay and short prompts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import families
from oracles import (
    ADAM,
    FP32,
    assert_gradient,
    assert_logprobs,
    of_step,
    plain_gradient,
    token_logprobs,
)
from runs import read_lines
from tiny_models import make_family


def route_with(model, choose):
    """Has transformers' Granite take the experts that choose(layer, logits) gives."""
    for layer, block in enumerate(model.model.layers):

        def hook(_module, _inputs, result, layer=layer):
            chosen = choose(layer, result[0])
            return result[0], result[0].gather(1, chosen).softmax(1), chosen

        block.block_sparse_moe.router._forward_hooks.clear()
        block.block_sparse_moe.router.register_forward_hook(hook)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "granite_moe"])
def test_each_layout_is_read_alike_and_written_back(project, family):
    folder = make_family(project.folder / "model", family)
    stacked = make_family(project.folder / "stacked", family)
    families.load(folder).save_pretrained(stacked, save_original_format=False)
    names = [load_file(each / "model.safetensors").keys() for each in (folder, stacked)]
    assert names[0] != names[1]
    runs = [
        project.train(f"model.path={name}", "steps=1", output=name[0])
        for name in ("model", "stacked")
    ]
    assert [run.weights.keys() for run in runs] == names
    states = [families.load(run.folder / "model").state_dict() for run in runs]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert "experts have no FP8" in project.refusal("model.path=model", "precision.mode=fp8-mixed")


def test_ties_go_to_the_first_experts_and_the_others_get_no_gradient(project):
    file = make_family(project.folder / "model", "granite_moe") / "model.safetensors"
    weights = load_file(file)
    save_file({n: w * ("router" not in n) for n, w in weights.items()}, file, {"format": "pt"})
    run = project.train(*FP32, ADAM, "steps=1")
    [line] = run.metrics
    assert line["logprob_gap/max"] == 0
    assert (line["experts/max_load"], line["experts/unused"]) == pytest.approx((3, 4 / 6))
    model = families.load(file.parent)
    route_with(model, lambda _, logits: torch.tensor([0, 1]).expand(len(logits), 2))
    assert_logprobs(model, run.samples)
    assert_gradient(run, 1, plain_gradient(model, run.samples))


@pytest.mark.parametrize("tokens", [2048, 24])
def test_with_a_stale_batch_the_learner_takes_the_samplers_experts(project, tokens):
    first = families.load(make_family(project.folder / "model", "granite_moe"))
    settings = [*FP32, ADAM, "optimizer.learning_rate=0.05", "grpo.correction=none"]
    settings += ["rollout={workers: 1, max_staleness: 1}", f"learner.micro_batch_tokens={tokens}"]
    run = project.train(*settings, "steps=1")
    second = families.load(run.folder / "model")
    [ahead, *_] = read_lines(run.folder / "checkpoints/step_1/ahead.jsonl")
    project.train(*settings, "steps=2")
    samples = of_step(run.samples, 2)
    assert {sample["version"] for sample in samples} == {0}

    def choices_of(model, sample):
        choices = []
        route_with(model, lambda _, logits: choices.append(logits.topk(2).indices) or choices[-1])
        token_logprobs(model, sample)
        return torch.stack(choices, 1)  # [tokens, layers, 2]

    sent = ahead["completions"][0]
    assert (
        sent["prompt_experts"] + sent["experts"]
        == choices_of(first, samples[0])[:-1].flatten().tolist()
    )
    gain, changed = 0, 0
    for sample in samples:
        sampled = choices_of(first, sample)
        changed += (sampled.sort().values != choices_of(second, sample).sort().values).sum()
        route_with(second, lambda layer, _, sampled=sampled: sampled[:, layer])
        gain += sample["advantage"] * token_logprobs(second, sample).sum()
    assert changed > 20
    (-gain / sum(len(sample["completion_ids"]) for sample in samples)).backward()
    assert_gradient(run, 2, {name: p.grad for name, p in second.named_parameters()})


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_prompts_of_one_token_and_of_several_chunks_are_packed_side_by_side(project, kernels):
    model = families.load(make_family(project.folder / "model", "qwen3_5_moe"))
    (project.folder / "model/tokenizer.json").write_text(
        json.dumps(
            json.loads((project.folder / "model/tokenizer.json").read_text())
            | {"post_processor": None}
        )
    )
    prompts = ["a", "bc", "say 1+2=" * 19]
    project.write(
        "rows.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    )
    run = project.train(*FP32, ADAM, "steps=1", f"kernels={kernels}")
    assert {len(sample["prompt_ids"]) for sample in run.samples} == {1, 2, 152}
    assert run.metrics[0]["logprob_gap/max"] <= (0 if kernels == "tuned" else 1e-4)
    assert_logprobs(model, run.samples)
    assert_gradient(run, 1, plain_gradient(model, run.samples))
