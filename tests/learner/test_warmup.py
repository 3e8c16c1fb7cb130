"""The supervised warm-up, against a plain loop in transformers, and as a part of a run."""

import json

import pytest
import torch
from peft import PeftModel

from oracles import ADAM, FP32, assert_close, assert_gradient, of_step, token_logprobs
from runs import HYBRID, Run, long_but_for, read_lines
from tiny_models import EOS, load_model, make_family, make_model, make_tokenizer

ROWS = [{"prompt": f"{n}</s>+{n}=", "completion": f"{'so ' * (n % 3)}{2 * n}"} for n in range(8)]
WARMUP = "warmup={data: shown.jsonl, steps: 3, rows_per_step: 4, learning_rate: 0.01}"
IN_ORDER = WARMUP, "data.shuffle=false", "steps=1"


@pytest.fixture(autouse=True)
def demonstrations(project):
    project.write("shown.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))


def supervised_loss(model, rows):
    """transformers' own, on a padded batch."""
    tokenizer = make_tokenizer()
    texts = [row["prompt"] + row["completion"] + "</s>" for row in rows]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for index, row in enumerate(rows):
        labels[index, : len(tokenizer.encode(row["prompt"]))] = -100
    logits = model(**batch).logits  # its own loss would round them to fp32
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def warm_up(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim == 2], "weight_decay": 0.1},
        {"params": [each for each in trained if each.ndim == 1], "weight_decay": 0},
    ]
    # A gradient's rounding reaches the weights times lr / eps.
    optimizer, losses = torch.optim.AdamW(groups, lr=0.01, eps=0.01), []
    for rows in ROWS[:4], ROWS[4:], ROWS[:4]:
        optimizer.zero_grad()
        losses.append(supervised_loss(model, rows))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("case", long_but_for("2x2", "lora", grid=["one", "2x2", "lora"]))
def test_it_matches_a_plain_loop_in_fp64(project, case):
    """Whatever GRPO's settings are. The prompts hold the model's padding token."""
    folder = make_model(project.folder / "model", pad_token_id=EOS)
    options = [*FP32, *IN_ORDER, "learner.micro_batch_tokens=20", "rollout.temperature=0.5"]
    options += ["optimizer={eps: 0.01, weight_decay: 0.1, schedule: linear, warmup_steps: 5}"]
    options += ["grpo={beta: 0.5, minibatches: 3, entropy_coef: 0.1}", *[HYBRID] * (case == "2x2")]
    model = load_model(folder, torch.float64)
    if case == "lora":
        start = project.train(*FP32, "model.lora.rank=2", "steps=1", output="adapter")
        model = PeftModel.from_pretrained(model, start.folder / "model", is_trainable=True).double()
        options.append("model.path=adapter")
    run = project.train(*options)

    losses = warm_up(model)
    assert [line["warmup/loss"] for line in run.metrics[:3]] == pytest.approx(losses, rel=1e-5)
    state = run.state(0)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            name = name.removeprefix("base_model.model.").replace(".default", "")
            assert_close(state[f"master/{name}"], weight.flatten(), atol=1e-6)  # they move by 0.01


@pytest.mark.parametrize(
    "family", long_but_for("granite_moe", grid=["granite_moe", "qwen3_5_moe", "gemma4"])
)
def test_its_gradient_in_other_families(project, family):
    model = load_model(make_family(project.folder / "model", family))
    run = project.train(*FP32, *IN_ORDER, ADAM, "warmup.steps=1", "learner.reuse_activations=true")
    supervised_loss(model, ROWS[:4]).backward()
    assert_gradient(run, 0, {name: each.grad for name, each in model.named_parameters()})


def test_grpo_then_goes_as_from_the_warmed_up_model(project):
    """So that model is the reference, and Adam, the schedule and all counts begin anew."""
    options = ["precision.mode=fp32", "grpo.beta=0.3", "optimizer.schedule=linear"]
    options += ["data.eval=rows.jsonl", "rollout={workers: 1, max_staleness: 1}"]
    project.environment["REPORT"] = "1"
    run = project.train(WARMUP, *options, "checkpoint={every: 1, keep: 1}")
    assert run.column("step") == [-3, -2, -1, 0, 1, 2]
    assert "warm-up 3/3  loss " in run.stderr
    assert "Warm-up step 3 of 3, with a loss of" in (run.folder / "report.html").read_text()
    assert run.checkpoints == [0, 2]
    shown = of_step(run.samples, -3)
    assert [sample["warmup_step"] for sample in shown] == [1] * 4
    assert all(s["completion"] == ROWS[s["row"]]["completion"] + "</s>" for s in shown)

    plain = project.train("model.path=out/checkpoints/step_0", *options, output="plain")
    assert run.samples[12:] == plain.samples
    for ours, theirs in zip(run.metrics[3:], plain.metrics, strict=True):
        timeless = {name for name in theirs if "time" not in name and "second" not in name}
        assert {name: ours[name] for name in timeless} == {name: theirs[name] for name in timeless}
    assert run.metrics[-1]["kl"] > 0
    assert_close(run.weights, plain.weights, atol=0)


def test_its_bits_do_not_depend_on_the_objective(project):
    """Which lets a sweep share it. Each step has several micro-batches."""
    options = *IN_ORDER, "learner.micro_batch_tokens=20"
    plain, other = (
        project.train(*options, f"grpo.entropy_coef={coef}", output=f"coef-{coef}")
        for coef in (0, 0.1)
    )
    assert_close(plain.state(0), other.state(0), atol=0)


def test_a_branch_has_the_warmed_up_reference_or_is_refused(project):
    trunk = project.train(WARMUP, "precision.mode=fp32", "grpo.beta=0.1", "steps=1", output="trunk")
    options = WARMUP, "precision.mode=fp32", "grpo.beta=0.2", "grpo.use_bias_correction_kl=false"
    run = project.train(*options, "--from", "trunk", "learner.ranks=2")
    project.run("export", "trunk/checkpoints/step_0", "warmed")
    models = load_model(project.folder / "warmed"), load_model(trunk.folder / "model")
    reference, policy = (torch.cat([token_logprobs(m, s) for s in run.samples]) for m in models)
    expected = ((reference - policy).expm1() - (reference - policy)).mean().item()
    assert run.metrics[0]["kl"] == pytest.approx(expected, rel=1e-3)

    project.train(WARMUP, "precision.mode=fp32", "steps=1", output="without")
    refused = project.train(*options, "--from", "without", output="refused", status=2)
    assert "Branch from that run's checkpoints/step_0" in refused.stderr


@pytest.mark.long
@pytest.mark.processes
def test_a_sweep_over_grpo_warms_up_once_for_each_seed(project):
    settings = WARMUP, "grpo.beta=0,0.1", "optimizer.eps=1e-8,1e-3", "data.eval=rows.jsonl"
    table, errors = project.run(
        "sweep", "run.yaml", *settings, "--seeds=2", "--output=all", timeout_s=300
    )
    assert errors.count("warm-up 1/3") == 4  # since Adam's eps is the warm-up's too
    assert "grpo.beta=0.1" in table
    branch = Run(project.folder / "all/grpo.beta=0.1,optimizer.eps=1e-8/seed=1")
    alone = project.train(WARMUP, "grpo.beta=0.1", "seed=1", "data.eval=rows.jsonl")
    assert branch.samples == alone.samples[12:]
    assert branch.metrics[0] == alone.metrics[3]
    assert [line["step"] for line in read_lines(branch.folder / "trunk_metrics.jsonl")] == [
        -3,
        -2,
        -1,
    ]
    assert_close(branch.weights, alone.weights, atol=0)


def test_what_cannot_warm_up_is_refused(project):
    assert "warmup.steps is missing" in project.refusal("warmup.data=shown.jsonl")
    assert "warmup.data is missing" in project.refusal("warmup.steps=2")
    message = project.refusal("warmup={data: rows.jsonl, steps: 1}")
    assert "rows.jsonl:1: a row of warmup.data needs a prompt and a completion" in message
