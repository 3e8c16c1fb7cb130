"""Losses that users write in Python, against the built-in ones and plain formulas."""

import json

import pytest
import torch

from oracles import (
    ADAM,
    REVEALING,
    assert_close,
    assert_gradient,
    of_step,
    revealed_gradient,
    token_logprobs,
)
from runs import HYBRID, ROOT, sample_of
from tiny_models import load_model, make_model

EXAMPLES = ROOT / "examples/losses.py"
# By its name in the examples: the built-in's settings, and the function's kwargs.
BUILT_IN = {
    "dapo": ({"loss_type": "dapo"}, {}),
    "grpo": ({"loss_type": "grpo"}, {}),
    "luspo": ({"loss_type": "luspo"}, {}),
    "dr_grpo": ({"loss_type": "dr_grpo"}, {"length": 12}),
    "gspo": ({"loss_type": "grpo", "importance_sampling_level": "sequence"}, {}),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 1.02}, {"cap": 1.02}),
    "sapo": ({"loss_type": "sapo"}, {}),
}
MESHES = {"one": "learner.ranks=1", "2x2": HYBRID}
GENTLE = "optimizer={learning_rate: 0.1, betas: [0, 0], eps: 1, max_grad_norm: 0}"


@pytest.mark.parametrize(
    ("name", "mesh"),
    sample_of([(n, m) for n in BUILT_IN for m in MESHES], 0, [("dapo", "2x2"), ("grpo", "one")]),
)
def test_a_built_in_loss_written_in_python_gives_its_weights(project, tiny_model, name, mesh):
    """With four updates for each batch, so that ratios leave 1. On one rank the sampler is a step
    behind too, so that the correction does."""
    built_in, kwargs = BUILT_IN[name]
    shared = {"num_iterations": 2, "minibatches": 2, "epsilon": 0.02}
    shared["beta"] = 0 if name in ("luspo", "dr_grpo") else 0.2  # they sum the KL term too
    options = ["precision.mode=fp32", GENTLE, MESHES[mesh], "learner.micro_batch_tokens=40"]
    if mesh == "one":
        options.append("rollout={workers: 1, max_staleness: 1}")
    own = built_in | {"loss_type": f"{EXAMPLES}:{name}", "loss_kwargs": kwargs}
    theirs, ours = (
        project.train(*options, f"grpo={json.dumps(shared | grpo)}", output=output)
        for output, grpo in (("built-in", built_in), ("python", own))
    )
    start = load_model(tiny_model).state_dict()
    assert max((start[key] - weight).abs().max() for key, weight in theirs.weights.items()) > 1e-3
    assert_close(ours.weights, theirs.weights, atol=1e-6)
    if name == "cispo":
        for metric in "loss", "clip_ratio/region_mean":
            assert ours.column(metric) == pytest.approx(theirs.column(metric))
        assert min(ours.column("clip_ratio/region_mean")) > 0


PAIRED = """
def loss(logprobs):
    sums = logprobs.sum(1)
    return (sums - sums.mean()) ** 2 / 100
"""


@pytest.mark.long
def test_a_loss_that_compares_the_completions_of_a_call_gets_its_true_gradient(project, tiny_model):
    project.write("own.py", PAIRED)
    run = project.train("grpo.loss_type=own.py:loss", "steps=1", "precision.mode=fp32", ADAM)
    model = load_model(tiny_model, torch.float64)
    sums = torch.stack([token_logprobs(model, sample).sum() for sample in run.samples])
    ((sums - sums.mean()) ** 2 / 100).mean().backward()
    assert_gradient(run, 1, {name: each.grad for name, each in model.named_parameters()})


EVERYTHING = """
import torch

def loss(logprobs, mask, entropies, ref_logprobs, teacher_logprobs, step, answer, **more):
    assert {"prompt", "old_logprobs", "sampler_logprobs", "advantages"} <= more.keys()
    weights = torch.tensor(answer)[:, None] + torch.arange(mask.shape[1])
    losses = weights * (logprobs - ref_logprobs + teacher_logprobs) ** 2 / 500 - step * entropies
    return losses / mask, {"by_token": weights * mask, "length": mask.sum(1), "reward": 7}
"""


def test_a_loss_reads_every_argument_and_every_completion(project, tiny_model):
    """Its rewards are all the same, so every advantage is 0. It is NaN where the mask is 0."""
    project.write("own.py", EVERYTHING)
    teacher = load_model(make_model(project.folder / "teacher", "qwen2"), torch.float64)
    run = project.train(
        *("grpo.loss_type=own.py:loss", "teacher={path: teacher, weight: 0}", "steps=1"),
        *("rewards.0.function=rewards.py:constant", "precision.mode=fp32", REVEALING),
        "learner={ranks: 2, micro_batch_tokens: 30}",
    )
    model, losses, weights = load_model(tiny_model, torch.float64), [], []
    for sample in run.samples:
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        logits = model(ids).logits[0, len(sample["prompt_ids"]) - 1 : -1]
        logprobs = token_logprobs(model, sample)
        moved = logprobs - logprobs.detach() + token_logprobs(teacher, sample).detach()
        weights.append(2 * sample["row"] + torch.arange(len(logprobs)).double())
        entropies = torch.distributions.Categorical(logits=logits).entropy()
        losses.append(weights[-1] * moved**2 / 500 - entropies)
    (loss := torch.cat(losses).mean()).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(revealed_gradient(model.state_dict(), run.weights), expected, atol=1e-5)

    [line] = run.metrics
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert line["by_token"] == pytest.approx(torch.cat(weights).mean().item())
    assert line["length"] == pytest.approx(line["completions/mean_length"])
    assert (line["extra/reward"], line["logprob_gap/max"]) == (7, 0)


FAULTY = """
import os, pathlib, time

def loss(logprobs, advantages, step):
    losses = -logprobs * advantages
    if step == 2 and not pathlib.Path("mended").exists():
        return FAULT
    return losses
"""
FAULTS = {
    "shape": ("losses.mean()", "returned the shape [], but it must return a tensor of ["),
    "nan": ("losses * float('nan')", "returned NaN"),
    "gradient": ("(logprobs - logprobs.detach()).sqrt()", "has a gradient that is NaN"),
    "exception": ("1 / 0", "raised ZeroDivisionError: division by zero, at line 7"),
    "metric": ("losses, {'name': 'text'}", "returned the metric 'name'"),
    "crash": ("os._exit(3)", "exited with status 3"),
    "hang": ("time.sleep(600)", "ran past timeout_s, which is 8"),
}


@pytest.mark.parametrize(
    ("fault", "mesh"), sample_of([(f, m) for f in FAULTS for m in MESHES], 0, [("nan", "2x2")])
)
def test_a_faulty_loss_stops_the_run_with_a_save_and_is_named(project, fault, mesh):
    code, message = FAULTS[fault]
    project.write("own.py", FAULTY.replace("FAULT", code))
    options = "grpo.loss_type=own.py:loss", "timeout_s=8", MESHES[mesh]
    run = project.train(*options, status=1)
    assert f"In step 2, the loss {project.folder}/own.py:loss {message}" in run.stderr
    assert run.checkpoints == [1]
    if fault == "exception":
        (project.folder / "mended").touch()
        project.train(*options).assert_repeats(project.train(*options, output="calm"))
        other = project.train(*options, "grpo.loss_type=dapo", status=2)
        assert "grpo.loss_type is" in other.stderr


CHECKED = """
def good(logprobs, advantages, mask, answer):
    assert answer == [0] * len(mask)
    return (-logprobs * advantages).sum(1), {"longest": mask.shape[1]}

def centred(logprobs, advantages, mask):
    return -logprobs * (advantages - advantages.sum() / mask.sum())

def detached(old_logprobs):
    return old_logprobs

def transposed(logprobs):
    return logprobs.T

def unknown(logprobs, level): ...

def distilled(logprobs, teacher_logprobs): ...
"""


@pytest.mark.parametrize(
    ("name", "status", "text"),
    sample_of(
        [
            ("good", 0, "the loss gave one value for each completion, longest 5."),
            ("detached", 0, "Warning: its gradient was 0."),
            ("centred", 0, "Warning: a completion's loss changed with the others"),
            ("transposed", 2, "own.py:transposed returned the shape [5, 3]"),
            ("unknown", 2, "needs the argument level, but data.train has no such column"),
            ("distilled", 2, "needs teacher_logprobs, but teacher.path is not set"),
        ],
        1,
    ),
)
def test_check_tries_a_loss(project, name, status, text):
    project.write("own.py", CHECKED)
    outputs = project.run("check", "run.yaml", f"grpo.loss_type=own.py:{name}", status=status)
    assert text in "".join(outputs)
    assert ("Warning: a completion's" in "".join(outputs)) == (name == "centred")


BY_TOKEN = """
def advantages(rewards, logprobs, completion_ids, answer):
    return [
        [[r * a + id * p for id, p in zip(*tokens)] if len(tokens[0]) % 2 else r
         for r, *tokens in zip(*members)]
        for a, *members in zip(answer, rewards, completion_ids, logprobs)
    ]

def short(completion_ids):
    return [[ids[1:] for ids in group] for group in completion_ids]
"""


def test_advantages_may_read_columns_and_logprobs_and_differ_by_token(project, tiny_model):
    project.write("own.py", BY_TOKEN)
    run = project.train(
        *("grpo.advantage=own.py:advantages", "steps=1", "precision.mode=fp32"),
        *(ADAM, "learner.ranks=2"),
    )
    model, gains = load_model(tiny_model, torch.float64), []
    for sample in of_step(run.samples, 1):
        ids, logprobs = (
            torch.tensor(sample[key]).double() for key in ("completion_ids", "logprobs")
        )
        advantages = sample["reward"] * 2 * sample["row"] + ids * logprobs
        if len(ids) % 2:
            assert sample["token_advantages"] == pytest.approx(advantages.tolist())
        else:
            advantages = torch.tensor(sample["reward"])
        assert sample["advantage"] == pytest.approx(advantages.mean().item())
        gains.append(advantages * token_logprobs(model, sample))
    assert len({len(each) % 2 for each in gains}) == 2
    (-torch.cat(gains).mean()).backward()
    moments = run.state(1)
    for name, parameter in model.named_parameters():
        assert_close(moments[f"exp_avg/{name}"], parameter.grad.flatten(), atol=2e-4)

    wrong = project.train("grpo.advantage=own.py:short", output="wrong", status=1)
    assert "one for each of that completion's completion_ids" in wrong.stderr
