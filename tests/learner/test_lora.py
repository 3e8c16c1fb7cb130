"""LoRA against PEFT."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from oracles import (
    REVEALING,
    assert_close,
    of_step,
    plain_gradient,
    revealed_gradient,
    token_logprobs,
)
from runs import HYBRID
from tiny_models import edit_json, load_model, make_model

IDS = torch.arange(2, 40)[None]


def make_adapter(project, targets="all-linear", **more):
    base = make_model(project.folder / "base", "qwen2", dtype=torch.bfloat16)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False, **more)
    model = get_peft_model(load_model(base), config)
    model.save_pretrained(project.folder / "adapter")
    return model


def factors(run):
    return load_file(run.folder / "model" / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("targets", "more"),
    [("all-linear", HYBRID), (["k_proj", "up_proj"], "kernels=reference")],
    ids=["all, sharded", "some, reference"],
)
def test_logprobs_and_gradients_of_an_adapter_that_peft_made(project, targets, more):
    model = make_adapter(project, targets).double()
    options = ["model.path=adapter", "steps=1", "precision.mode=fp32", "grpo.beta=1", REVEALING]
    run = project.train(*options, more)
    for sample in run.samples:
        assert sample["logprobs"] == pytest.approx(token_logprobs(model, sample).tolist(), abs=1e-4)
    assert run.metrics[0]["kl"] < 1e-10  # the reference is the policy that the run began with
    before = load_file(project.folder / "adapter" / "adapter_model.safetensors")
    expected = {n.replace(".default", ""): g for n, g in plain_gradient(model, run.samples).items()}
    assert_close(revealed_gradient(before, factors(run)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("targets", "more"),
    [
        (r".*\.(0\.self_attn\.[qv]|1\.mlp\.(up|down))_proj", {"use_rslora": True}),
        pytest.param(["q_proj"], {"layers_to_transform": [1]}, marks=pytest.mark.long),
    ],
    ids=["rsLoRA by a pattern", "one layer"],
)
def test_an_adapter_on_some_layers_of_another_base_trains_and_returns_to_peft(
    project, targets, more
):
    model = make_adapter(project, targets, **more)
    edit_json(project.folder / "adapter/adapter_config.json", base_model_name_or_path="/gone")
    options = ["model={path: adapter, base: base}", "precision.mode=fp32", "rollout.workers=1"]
    run = project.train(*options, "checkpoint.every=1", "optimizer.learning_rate=0.02")
    project.run("export", "out/checkpoints/step_1", "merged", "--merge")
    for step, judge in enumerate([model, load_model(project.folder / "merged")], 1):
        for sample in of_step(run.samples, step):
            expected = token_logprobs(judge, sample).tolist()
            assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert run.column("logprob_gap/max") == [0, 0]
    trained = AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")
    assert trained.state_dict().keys() == model.state_dict().keys()
    assert trained.peft_config["default"].use_rslora == ("use_rslora" in more)


def test_a_new_adapter_starts_at_the_base_loads_in_peft_and_merges(project, tiny_model):
    options = [
        "model.lora={rank: 4, alpha: 4, rslora: true}",
        "precision.mode=fp32",
        "optimizer.learning_rate=0.02",
    ]
    run = project.train(*options, "steps=4", "checkpoint={every: 3}")
    base = load_model(tiny_model)
    for sample in of_step(run.samples, 1):
        assert sample["logprobs"] == pytest.approx(token_logprobs(base, sample).tolist(), abs=1e-4)

    project.run("export", "out/checkpoints/step_3", "third")
    third = PeftModel.from_pretrained(load_model(tiny_model), project.folder / "third")
    for sample in of_step(run.samples, 4):
        assert sample["logprobs"] == pytest.approx(token_logprobs(third, sample).tolist(), abs=1e-4)

    project.run("export", "out", "merged", "--merge")
    expected = AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")(IDS).logits
    assert (expected - base(IDS).logits).abs().max() > 0.5
    assert_close(load_model(project.folder / "merged")(IDS).logits, expected, atol=1e-4)
    assert AutoTokenizer.from_pretrained(project.folder / "merged").chat_template


@pytest.mark.parametrize("mode", ["bf16-mixed", pytest.param("fp8-mixed", marks=pytest.mark.long)])
def test_a_sharded_adapter_resumes_exactly_and_only_its_factors_travel(project, mode):
    make_model(project.folder / "base", dtype=torch.bfloat16)
    options = ["model={path: base, lora: {rank: 2}}", "learner.ranks=2", "grpo.beta=0.1"]
    options.append(f"precision.mode={mode}")
    whole = project.train(*options, "steps=4", output="whole")
    project.train(*options, "steps=2")
    project.train(*options, "steps=4").assert_repeats(whole)
    assert whole.column("logprob_gap/max") == [0] * 4
    assert whole.column("kl")[0] == 0 < whole.column("kl")[3]
    assert set(whole.column("sync/bytes")) == {sum(2 * f.numel() for f in factors(whole).values())}


@pytest.mark.long
def test_an_adapter_that_does_not_fit_is_refused(project):
    make_adapter(project)
    assert "model.lora differs" in project.refusal("model={path: adapter, lora: {rank: 9}}")
    file = project.folder / "adapter" / "adapter_config.json"
    edit_json(file, r=4)
    assert "the shape" in project.refusal("model.path=adapter")
    edit_json(file, r=3, use_dora=True)
    assert "use_dora" in project.refusal("model.path=adapter")
