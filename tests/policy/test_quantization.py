"""Bases in four bits, against bitsandbytes and transformers."""

import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import families
import with_bitsandbytes as bnb
from oracles import ADAM, assert_close, assert_logprobs, of_step, token_logprobs
from runs import BUILD, HYBRID
from tiny_models import edit_json, load_model, make_family, make_model

# The MLP's last matrix has no rows of whole blocks, and so is held wide.
SHAPE = {"hidden_size": 128, "intermediate_size": 72, "tie_word_embeddings": False}
NF4, LORA, FP32 = "model.quantization=nf4", "model.lora.rank=2", "precision.mode=fp32"
SAVED = {
    "plain": {},
    # It leaves one part of a stack, and quantises the head.
    "double": {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["0.self_attn.k_proj"]},
    "for-fsdp": {"bnb_4bit_quant_storage": "bfloat16"},
}


def values_in(project, name, *options):
    """The weights that a run has computed with. At a rate of 0, merging adds nothing to them."""
    run = project.train(LORA, FP32, "steps=1", "optimizer.learning_rate=0", *options, output=name)
    project.run("export", name, f"{name}-merged", "--merge")
    merged = families.load(project.folder / f"{name}-merged")
    assert_logprobs(merged, run.samples)
    assert run.column("logprob_gap/max") == [0]
    return merged.state_dict()


def test_the_values_are_those_of_bitsandbytes_bit_for_bit(project):
    make_model(project.folder / "model", "qwen2", torch.bfloat16, initializer_range=0.05, **SHAPE)
    bnb.run(project.folder, bnb.quantise, "model", SAVED)
    cases = [("plain", "model.path=model", NF4)] + [(name, f"model.path={name}") for name in SAVED]
    for number, (name, *options) in enumerate(cases):
        expected = load_model(project.folder / f"{name}-wide").state_dict()
        assert_close(values_in(project, f"run{number}", *options), expected, atol=0)

    # In bf16 the tuned kernel widens inside the matmul, to the bits of a wide model's products.
    wide = load_model(project.folder / "double-wide").bfloat16()
    wide.save_pretrained(project.folder / "double-wide")
    on_a_mesh = "learner.ranks=2", "rollout.workers=1", "grpo.beta=0.1", LORA
    runs = [
        project.train(f"model.path={name}", *on_a_mesh, output=f"{name}-run")
        for name in ("double", "double-wide")
    ]
    assert runs[0].samples == runs[1].samples and runs[0].column("logprob_gap/max") == [0, 0]
    assert_close(runs[0].state(2), runs[1].state(2), atol=0)


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["learner.ranks=1", "learner.ranks=3", HYBRID])
def test_an_adapter_keeps_its_base_in_four_bits_and_loads_on_that_of_bitsandbytes(project, mesh):
    make_model(project.folder / "model", "qwen2", initializer_range=0.05, **SHAPE)
    project.train("model.path=model", NF4, LORA, FP32, ADAM, output="first")
    project.train("model.path=first", FP32, ADAM, mesh, "steps=1")
    bnb.run(project.folder, bnb.check_adapter, "model", "first/model", "out")


@pytest.mark.long
def test_experts_are_quantised_as_bitsandbytes_would_quantise_each(project):
    make_family(project.folder / "model", "qwen3_moe")
    bnb.run(project.folder, bnb.quantise, "model", {"experts": {}, "saved": {}})
    for name, *options in ("experts", "model.path=model", NF4), ("saved", "model.path=saved"):
        expected = families.load(project.folder / f"{name}-wide").state_dict()
        assert_close(values_in(project, f"{name}-run", *options), expected, atol=0)

    bnb.run(project.folder, bnb.go_on_with_experts, "model", "experts-run/model")
    assert "Set model.base" in project.refusal("model.path=wide")
    project.train("model.path=wide", "model.base=saved", "steps=1")


def make_mxfp4(folder, **options):
    """As gpt-oss is published. Returns what transformers makes of it."""
    weights = load_file(
        make_family(folder, "gpt_oss", torch.bfloat16, **options) / "model.safetensors"
    )
    torch.manual_seed(0)
    for name in [each for each in weights if re.search(r"experts\.\w+_proj$", each)]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_json(folder / "config.json", quantization_config=quantization | {"dequantize": True})
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    edit_json(folder / "config.json", quantization_config=quantization)
    return model.float()


EXPERTS = "model.lora={rank: 2, targets: [q_proj, experts.gate_up_proj, experts.down_proj]}"


def test_mxfp4_has_the_values_of_transformers_and_merges_to_what_was_trained(project):
    model = make_mxfp4(project.folder / "model")
    assert_close(values_in(project, "still", "model.path=model"), model.state_dict(), atol=0)

    options = "model.path=model", EXPERTS, ADAM, "checkpoint.every=1"
    run = project.train(*options, FP32, "learner.ranks=2", "rollout.workers=1")
    project.run("export", "out/checkpoints/step_1", "adapter")
    assert_logprobs(
        PeftModel.from_pretrained(model, project.folder / "adapter"), of_step(run.samples, 2)
    )
    project.run("export", "out/checkpoints/step_1", "merged", "--merge")
    assert_logprobs(families.load(project.folder / "merged"), of_step(run.samples, 2))
    assert project.train(*options, output="bf16").column("logprob_gap/max") == [0, 0]


@pytest.mark.long
def test_in_bf16_a_resume_repeats_with_reuse_and_merges_to_16_bits(project):
    make_model(project.folder / "model", "qwen2", torch.bfloat16, initializer_range=0.05, **SHAPE)
    options = "model.path=model", NF4, LORA, ADAM, "steps=3", "checkpoint={every: 1, keep: all}"
    calm = project.train(*options, output="calm")
    project.train(*options, "steps=1", "learner.reuse_activations=true")
    assert (
        "model.quantization is"
        in project.train(*options, "model.quantization=null", status=2).stderr
    )
    assert project.train(*options, "learner.reuse_activations=true").samples == calm.samples

    project.run("export", "calm/checkpoints/step_2", "merged", "--merge")
    weights = load_file(project.folder / "merged/model.safetensors")
    assert {each.dtype for each in weights.values() if each.dim() == 2} == {torch.bfloat16}
    errors = {
        name: torch.cat(
            [
                token_logprobs(load_model(project.folder / name), s) - torch.tensor(s["logprobs"])
                for s in of_step(calm.samples, 3)
            ]
        )
        .abs()
        .mean()
        for name in ("merged", "model")
    }
    assert errors["merged"] < 0.01 < errors["model"] / 3
    assert "quantising it again" in "".join(
        project.run("eval", "run.yaml", "model.path=merged", "data.eval=rows.jsonl", NF4)
    )


@pytest.mark.long
def test_a_teacher_is_quantised_by_its_own_key(project):
    make_model(project.folder / "model", "qwen2", initializer_range=0.05, **SHAPE)
    options = "model.path=model", NF4, LORA, FP32, "teacher.path=model", "steps=1"
    same = project.train(*options, "teacher.quantization=nf4", output="same")
    assert same.column("teacher/kl") == [0] != project.train(*options).column("teacher/kl")


@pytest.mark.long
@pytest.mark.parametrize("way", ["argument", "model_init_kwargs", "object", "saved"])
def test_a_trainer_trains_over_the_weights_of_its_own_model_and_resumes(project, way):
    make_model(project.folder / "model", "qwen2", initializer_range=0.05, **SHAPE)
    bnb.run(project.folder, bnb.train_as_in_trl, "model", way)


@pytest.mark.cuda_build(only=True)
@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-mixed"])
@pytest.mark.parametrize("format", ["nf4", "mxfp4"])
def test_the_stand_in_samples_and_trains_as_a_cpu(project, format, mode):
    """In bf16 the experts decode through the grouped matmul, and in fp16 all compute each token."""
    if format == "nf4":
        make_family(project.folder / "model", "qwen3_moe", torch.bfloat16, takes_all_experts=True)
    else:
        make_mxfp4(project.folder / "model", takes_all_experts=True)
    options = ["model.path=model", EXPERTS, "model.lora.rank=8", ADAM, *[NF4] * (format == "nf4")]
    project.train(*options, FP32, "device=cpu", output="first")
    project.run("export", "first", "merged", "--merge")
    project.program = BUILD / "cohort_stand_in"
    scale = ["precision.initial_scale_power=8"] * (mode == "fp16-mixed")
    run = project.train("model.path=first", f"precision.mode={mode}", *scale)
    tolerance = 0.03 if scale else 0.2
    assert_logprobs(families.load(project.folder / "merged"), of_step(run.samples, 1), tolerance)
    assert max(run.column("logprob_gap/max")) < tolerance and run.column("skipped_updates") == [
        0,
        0,
    ]


def test_what_four_bits_cannot_do_is_refused(project):
    assert "Set model.lora.rank" in project.refusal(NF4)
    assert "four bits have no FP8" in project.refusal(NF4, LORA, "precision.mode=fp8-mixed")
    make_mxfp4(folder := project.folder / "model")
    assert "in MXFP4 already" in project.refusal("model.path=model", NF4, LORA)
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(weights, folder / "model.safetensors")
    assert "down_proj_scales is missing" in project.refusal("model.path=model", LORA)
    other = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    edit_json(folder / "config.json", quantization_config=other)
    assert "Name the 16-bit original" in project.refusal("model.path=model", LORA)
