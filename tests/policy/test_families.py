"""Every family of the table in scripts/gpu_check/families.py, against transformers and PEFT."""

import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import families
from families import FAMILIES
from oracles import (
    ADAM,
    FP32,
    assert_close,
    assert_gradient,
    assert_logprobs,
    of_step,
    plain_gradient,
)
from runs import BUILD, long_but_for, sample_of
from tiny_models import edit_json, make_family

NOT_ADAPTED = re.compile(
    r"vision|connector|visual|projector|\.experts\.|mlp\.gate\.|per_layer_model_projection"
)


def families_with(*quick):
    return pytest.mark.parametrize("family", long_but_for(*quick, grid=FAMILIES))


@pytest.mark.parametrize(
    ("family", "steps"),
    sample_of([(family, 1) for family in FAMILIES], 4)
    + sample_of([(family, 5) for family in FAMILIES], 2),
)
def test_steps_are_those_of_transformers_and_it_loads_the_result(project, family, steps):
    model = families.load(make_family(project.folder / "model", family))
    run = project.train(*FP32, ADAM, f"steps={steps}")
    assert run.column("logprob_gap/max") == [0] * steps
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.0, 0.9), 1e-3, weight_decay=0)
    for step in range(1, steps + 1):
        assert_logprobs(model, of_step(run.samples, step), 1e-3)
        optimizer.zero_grad()
        gradient = plain_gradient(model, of_step(run.samples, step))
        optimizer.step()
    assert_gradient(run, steps, gradient, 1e-2)
    assert_close(families.load(run.folder / "model").state_dict(), model.state_dict(), atol=2e-4)


@families_with("gemma4", "qwen3_5_moe", "gpt_oss")
def test_the_gradient_with_a_held_prompt_in_the_tuned_and_the_reference_ops(project, family):
    model = families.load(make_family(project.folder / "model", family))
    held = "learner={micro_batch_tokens: 24, activation_checkpointing: true}"
    for kernels in ("tuned", "reference"):
        run = project.train(*FP32, ADAM, "steps=1", held, f"kernels={kernels}", output=kernels)
        assert_logprobs(model, run.samples)
        model.zero_grad()
        assert_gradient(run, 1, plain_gradient(model, run.samples))


@families_with("olmo3", "qwen3_5_moe")
def test_in_bf16_two_shards_with_a_worker_match_one_rank_and_a_resume_repeats(project, family):
    make_family(project.folder / "model", family, torch.bfloat16)
    alone = project.train("model.path=model", ADAM, "steps=1", output="alone")
    options = "model.path=model", ADAM, "learner.ranks=2", "rollout.workers=1"
    whole = project.train(*options, "steps=3", output="whole")
    assert whole.column("logprob_gap/max") == [0] * 3

    first = project.train(*options, "steps=1")
    assert first.samples == alone.samples
    gradient = {n[8:]: g for n, g in alone.state(1).items() if n.startswith("exp_avg/")}
    assert_gradient(first, 1, gradient, 0.03)
    project.train(*options, "steps=3").assert_repeats(whole)


@pytest.mark.cuda_build(only=True)
@families_with("olmo3", "qwen3_5", "granite_moe", "gpt_oss", "gemma4 with values from keys")
def test_the_stand_in_agrees_with_transformers(project, family):
    folder = make_family(project.folder / "model", family, torch.float16, takes_all_experts=True)
    model = families.load(folder)
    project.program = BUILD / "cohort_stand_in"
    fp16 = "precision={mode: fp16-mixed, initial_scale_power: 8}"
    run = project.train("model.path=model", ADAM, "steps=1", fp16, "grpo.correction=none")
    assert_logprobs(model, run.samples, 0.03)
    assert_gradient(run, 1, plain_gradient(model, run.samples), 0.03)


@families_with("phi3", "granite4", "wrapped gemma3", "qwen3_5_moe")
def test_lora_goes_to_peft_and_back(project, family):
    base = make_family(project.folder / "model", family)
    run = project.train(*FP32, ADAM, "model.lora={rank: 3, alpha: 5, targets: all-linear}")
    model = PeftModel.from_pretrained(families.load(base), run.folder / "model", is_trainable=True)
    written = load_file(run.folder / "model/adapter_model.safetensors")
    loaded = {n.replace(".default", ""): p for n, p in model.named_parameters() if "lora_" in n}
    assert_close(loaded, written, atol=0)
    all_linear = get_peft_model(families.load(base), LoraConfig(target_modules="all-linear"))
    names = (n.replace(".default", "") for n, _ in all_linear.named_parameters() if "lora_" in n)
    assert written.keys() == {n for n in names if not NOT_ADAPTED.search(n)}

    model.save_pretrained(project.folder / "adapter")
    options = "model={path: adapter, base: model}", "precision.mode=fp32", "steps=1"
    again = project.train(*options, ADAM, output="again")
    assert_logprobs(model, again.samples)
    gradient = plain_gradient(model, again.samples).items()
    plain = {n.removeprefix("base_model.model.").replace(".default", ""): g for n, g in gradient}
    assert_gradient(again, 1, plain)
    project.run("export", "out", "merged", "--merge")
    assert_logprobs(families.load(project.folder / "merged"), again.samples)


EXPERTS_ADAPTERS = {
    "qwen3_moe": {"target_modules": "all-linear"},  # PEFT doubles a rank, and adapts the router
    "qwen3_5_moe": {
        "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"],
        "use_rslora": True,
    },
    "wrapped qwen3_5_moe": {
        "target_modules": r".*language_model.*\.q_proj",
        "target_parameters": ["experts.down_proj"],
    },
    "granite_moe": {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "router.weight"],
    },
    "gpt_oss": {
        "target_modules": "all-linear",
        "target_parameters": [
            "0.mlp.experts.gate_up_proj",
            "0.mlp.experts.down_proj",
            "1.mlp.experts.gate_up_proj",
        ],
        "rank_pattern": {"experts.down_proj": 1},
    },
}


@pytest.mark.parametrize("family", long_but_for("qwen3_moe", "gpt_oss", grid=EXPERTS_ADAPTERS))
def test_an_adapter_on_experts_comes_from_peft_and_goes_back(project, family):
    base = make_family(project.folder / "model", family)
    config = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **EXPERTS_ADAPTERS[family])
    model = get_peft_model(families.load(base), config)
    model.save_pretrained(project.folder / "adapter")
    options = "model.path=adapter", "precision.mode=fp32", ADAM, "checkpoint.every=1"
    run = project.train(*options, "learner.ranks=2", "rollout.workers=1")
    assert run.column("logprob_gap/max") == [0, 0]
    assert_logprobs(model, of_step(run.samples, 1))
    gradient = plain_gradient(model, of_step(run.samples, 1)).items()
    plain = {n.removeprefix("base_model.model.").replace(".default", ""): g for n, g in gradient}
    assert_gradient(run, 1, plain)

    project.run("export", "out/checkpoints/step_1", "trained")
    trained = PeftModel.from_pretrained(families.load(base), project.folder / "trained")
    assert trained.state_dict().keys() == model.state_dict().keys()
    assert_logprobs(trained, of_step(run.samples, 2))
    project.run("export", "out/checkpoints/step_1", "merged", "--merge")
    assert_logprobs(families.load(project.folder / "merged"), of_step(run.samples, 2))


@pytest.mark.long
@pytest.mark.parametrize("family", EXPERTS_ADAPTERS)
def test_a_new_adapter_on_experts_loads_in_peft_and_resumes_in_bf16(project, family):
    base = make_family(project.folder / "model", family)
    targets = ["q_proj", "experts.gate_up_proj", "experts.down_proj", "router"]
    targets += ["gate_proj", "up_proj"] * ("3_5" in family)
    lora = f"model.lora={{rank: 3, targets: {targets}}}"
    run = project.train(*FP32, ADAM, lora, "checkpoint.every=1", "learner.reuse_activations=true")
    project.run("export", "out/checkpoints/step_1", "trained")
    trained = PeftModel.from_pretrained(families.load(base), project.folder / "trained")
    assert_logprobs(trained, of_step(run.samples, 2), 1e-3)

    options = "model.path=model", ADAM, lora, "learner={ranks: 2, micro_batch_tokens: 24}"
    whole = project.train(*options, output="whole")
    project.train(*options, "steps=1", output="parts")
    project.train(*options, output="parts").assert_repeats(whole)
    assert whole.column("logprob_gap/max") == [0, 0]


def test_llamas_targets_mean_just_those_in_a_family_that_has_more(project):
    make_family(project.folder / "model", "qwen3_5")
    run = project.train("model={path: model, lora: {rank: 2}}", "steps=1")
    names = load_file(run.folder / "model/adapter_model.safetensors")
    assert len({name.split(".")[-3] for name in names}) == 7 and "linear_attn" not in str([*names])


def test_a_target_that_the_family_lacks_is_refused(project):
    make_family(project.folder / "model", "phi3")
    refusal = project.refusal("model={path: model, lora: {rank: 2, targets: [q_proj, o_proj]}}")
    assert "has q_proj, but this model's projections are o_proj, down_proj, qkv_proj" in refusal


@pytest.mark.parametrize("family", ["wrapped gemma3", "wrapped ministral3", "wrapped gemma4"])
def test_a_wrapper_keeps_its_other_tensors_and_files(project, family):
    folder = make_family(project.folder / "model", family, torch.bfloat16)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).write_text(json.dumps({"name": name}))
    run = project.train("model.path=model", "steps=1")
    project.run("export", "out", "exported")
    before = load_file(folder / "model.safetensors")
    others = {name for name in before if re.search("vision|projector|layer_scalar", name)}
    for written in (run.folder / "model", project.folder / "exported"):
        after = load_file(written / "model.safetensors")
        assert after.keys() == before.keys() and others
        assert {
            name for name in before if torch.equal(after[name].float(), before[name].float())
        } == others
        assert all(after[name].dtype == torch.bfloat16 for name in others)
        for file in folder.glob("*processor_config.json"):
            assert (written / file.name).read_bytes() == file.read_bytes()

    changed = before | {name: before[name] + 1 for name in others}
    save_file(changed, folder / "model.safetensors")
    assert "now holds other weights" in project.run("export", "out", "no", status=2)[1]
    folder.rename(project.folder / "moved")
    assert (
        "needs the model that the run began with" in project.run("export", "out", "no", status=2)[1]
    )

    project.write("rows.jsonl", '{"prompt": "a", "image": null}\n{"prompt": "b", "image": "b.png"}')
    problem = "the row has an image, but" if "ministral" in family else "the image"
    assert f"rows.jsonl:2: {problem}" in project.refusal("model.path=moved")


def test_long_rope_keeps_one_table_for_a_run(project):
    folder = make_family(project.folder / "model", "phi4")
    project.write("rows.jsonl", '{"prompt": "a"}\n' + json.dumps({"prompt": "b" * 420}))
    short = project.train(*FP32, "steps=1", output="short")
    assert "short context of 400 tokens" in short.stderr and {s["row"] for s in short.samples} == {
        0
    }

    run = project.train(*FP32, "steps=1", "data.max_prompt_tokens=450", "rollout.workers=1")
    assert "all use the model's long RoPE" in run.stderr and run.column("logprob_gap/max") == [0]
    assert_logprobs(families.load(folder), [s for s in run.samples if s["row"] == 1], 1e-3)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=rope | {"short_factor": rope["long_factor"]})
    assert_logprobs(families.load(folder), [s for s in run.samples if s["row"] == 0])
