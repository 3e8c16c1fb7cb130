"""On-policy distillation, against a plain fp64 formula."""

import pytest
import torch

from oracles import REVEALING, assert_close, revealed_gradient, token_logprobs
from tiny_models import edit_json, load_model, make_model
from tool_models import make_chat_model


def make_teacher(project, **settings):
    """Of another family and size, with more rows in its head than there are tokens."""
    settings = {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": 80} | settings
    return make_model(project.folder / "teacher", "qwen3", **settings)


@pytest.mark.parametrize(
    "options",
    [
        ["rewards=[]"],
        ["learner={ranks: 2, micro_batch_tokens: 20}", "rollout.workers=1"],
    ],
)
def test_the_gradient(project, tiny_model, options):
    teacher = load_model(make_teacher(project), torch.float64).requires_grad_(False)
    run = project.train(
        *("teacher={path: teacher, weight: 0.5}", "steps=1", "precision.mode=fp32", REVEALING),
        *("rollout.temperature=0.8", "data.eval=rows.jsonl", *options),
    )
    model = load_model(tiny_model, torch.float64)
    gain = kl = tokens = 0
    for sample in run.samples:
        ours = token_logprobs(model, sample, 0.8)
        gaps = ours.detach() - token_logprobs(teacher, sample, 0.8, model.config.vocab_size)
        gain += ((sample["advantage"] - 0.5 * gaps) * ours).sum()
        kl, tokens = kl + gaps.sum(), tokens + len(ours)
    (-gain / tokens).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_close(revealed_gradient(model.state_dict(), run.weights), expected, atol=5e-6)
    line = run.metrics[-1]
    assert line["teacher/kl"] == pytest.approx(float(kl / tokens), abs=1e-5)
    assert line["logprob_gap/max"] == 0
    assert "Warning" not in run.stderr


def test_a_resume_repeats_and_needs_the_same_teacher(project):
    make_teacher(project)
    options = "teacher.path=teacher", "rewards=[]", "grpo.num_iterations=2", "model.lora.rank=2"
    whole = project.train(*options, "steps=3", output="whole")
    project.train(*options, "steps=1")
    project.train(*options, "steps=3").assert_repeats(whole)
    assert "The teacher takes" in project.run("check", "run.yaml", *options)[0]
    make_teacher(project, initializer_range=0.1)
    assert "teacher.path holds other weights" in project.train(*options, "steps=4", status=2).stderr


def test_refusals(project):
    make_chat_model(project.folder / "other")
    assert "teacher.path has another vocabulary" in project.refusal("teacher.path=other")
    edit_json(make_teacher(project) / "config.json", max_position_embeddings=12)
    assert "the teacher's context of 12" in project.refusal("teacher.path=teacher")
    assert "teacher.path is" in project.refusal("teacher.path=./absent")


def test_completions_end_at_the_teachers_eos_too_and_so_do_the_trained_adapters(project):
    theirs = range(20, 40)
    make_teacher(project, eos_token_id=[*theirs])
    run = project.train("teacher.path=teacher", "model.lora.rank=2")
    later = project.train("model.path=out", output="later")
    for samples in (run.samples, later.samples):
        assert not any(id in theirs for sample in samples for id in sample["completion_ids"][:-1])
        assert any(s["completion_ids"][-1] in theirs and s["finish"] == "stop" for s in samples)
