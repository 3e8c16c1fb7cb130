"""Rollout workers: what repeats whatever their number, and what staleness does to a run."""

import itertools

import pytest
import torch

from oracles import REVEALING, assert_close, of_step, revealed_gradient, token_logprobs
from runs import HYBRID, PROGRAM, sample_of
from tiny_models import load_model, make_model

SETUPS = {
    "plain": ["grpo.beta=0.1"],
    "hybrid": [HYBRID],
    "lora": ["model.lora.rank=2", "learner.ranks=2", "precision.mode=fp16-mixed"],
    "fp8": ["precision.mode=fp8-mixed", "learner.ranks=3"],
}
WORKERS = [(1, "collective"), (3, "zmq"), (3, "collective"), (1, "zmq")]


def with_workers(workers, sync="auto", staleness=0):
    return f"rollout={{workers: {workers}, sync: {sync}, max_staleness: {staleness}}}"


@pytest.mark.parametrize(
    ("setup", "arrangements"),
    [
        ("plain", WORKERS[:2]),
        *(pytest.param(name, WORKERS, marks=pytest.mark.long) for name in SETUPS),
    ],
)
def test_any_workers_over_any_transport_repeat_the_run_without_them(project, setup, arrangements):
    options = ["steps=4", *SETUPS[setup]]
    alone = project.train(*options)
    project.program = PROGRAM  # for a log of each worker's own
    for workers, sync in arrangements:
        run = project.train(*options, with_workers(workers, sync), output=f"{sync}-{workers}")
        run.assert_repeats(alone)
        # Over ZeroMQ, so short a run may end before some of its workers have started.
        log = "".join(run.log_so_far(f"worker-{index}") for index in range(workers))
        assert "holds version" in log
        assert ("by broadcast" in log) == (sync == "collective") and "failed" not in log
        if sync == "collective":  # with LoRA, these are the adapters alone
            trained = [value for name, value in run.state(4).items() if name.startswith("master/")]
            whole = sum(value.numel() * (4 if value.numel() == 32 else 2) for value in trained)
            assert run.column("sync/bytes") == [pytest.approx(workers * whole, rel=0.25)] * 4


def test_staleness_1_repeats_whatever_the_workers_and_across_a_resume(project):
    whole = project.train("steps=6", with_workers(1, "zmq", 1), output="whole")
    assert whole.column("staleness/max") == [0, 1, 1, 1, 1, 1]
    assert {(s["step"], *set(s["versions"])) for s in whole.samples} == {
        (step, max(0, step - 2)) for step in range(1, 7)
    }
    assert min(whole.column("logprob_gap/max")[1:]) > 0
    for steps, workers in [(1, 2), (4, 3), (6, 1)]:
        run = project.train(f"steps={steps}", with_workers(workers, "collective", 1))
    run.assert_repeats(whole)
    assert "max_staleness is 0" in project.train("steps=7", status=2).stderr


def test_at_staleness_4_each_token_is_within_the_bound_and_exactly_from_its_version(project):
    folder = make_model(project.folder / "model", eos_token_id=1)  # long completions
    options = ["model.path=model", "precision.mode=fp32", "checkpoint={every: 1, keep: all}"]
    options += [
        with_workers(2, staleness=4),
        "rollout={max_completion_length: 100, prompts_per_step: 2}",
    ]
    project.train(*options, "steps=6")
    run = project.train(*options, "steps=14")
    assert [sample["group"] for sample in run.samples[::4]] == list(range(28))
    for sample in run.samples:
        assert sample["versions"] == sorted(sample["versions"])
        assert sample["step"] - 5 <= sample["version"] <= sample["versions"][-1] < sample["step"]
    assert 1 < max(run.column("staleness/max")) <= 4

    mixed = [sample for sample in run.samples if len(set(sample["versions"])) > 1]
    assert mixed
    model = load_model(folder)
    for version in sorted({version for sample in mixed for version in sample["versions"]}):
        state = run.state(version)
        for name, parameter in model.named_parameters() if version else ():
            parameter.data = state[f"master/{name}"].view_as(parameter)
        for sample in mixed:
            its = torch.tensor(sample["versions"]) == version
            expected = token_logprobs(model, sample)[its]
            assert_close(torch.tensor(sample["logprobs"])[its], expected, atol=1e-4)


CORRECTIONS = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]


@pytest.mark.parametrize(
    ("correction", "ranks"),
    sample_of(list(itertools.product(CORRECTIONS, [1, 2])), 0, always=[("sequence_mask", 2)]),
)
def test_a_stale_batchs_gradient_follows_the_formula(project, correction, ranks):
    options = [with_workers(1, staleness=1), "precision.mode=fp32", REVEALING]
    options.append(f"grpo={{correction: {correction}, correction_max: 1.2}}")
    options.append(f"learner={{ranks: {ranks}, micro_batch_tokens: 40}}")
    first = project.train(*options, "steps=1", output="first")
    run = project.train(*options, "steps=2")
    model = load_model(first.folder / "model", torch.float64)
    batch = of_step(run.samples, 2)
    gain, ratios = 0, []
    for sample in batch:
        logprobs = token_logprobs(model, sample)
        gaps = logprobs.detach() - torch.tensor(sample["logprobs"])
        ratio = (gaps.sum().expand_as(gaps) if "sequence" in correction else gaps).exp()
        ratios += ratio.tolist()
        weight = ratio.where(ratio <= 1.2, 0 if "mask" in correction else 1.2)
        gain += sample["advantage"] * (logprobs * (1 if correction == "none" else weight)).sum()
    assert min(ratios) < 1 and max(ratios) > 1.2
    (-gain / len(ratios)).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(revealed_gradient(first.weights, run.weights), expected, atol=1e-5)


def test_settings_that_cannot_work_are_refused(project):
    assert "0 unless rollout.workers is above 0" in project.refusal("rollout.max_staleness=1")
    assert "at most 128" in project.refusal("rollout.workers=128")
    assert "HOST or HOST:PORT" in project.refusal("listen=29600")
    assert "--key is required" in project.run("rollout", "--join", "a:1", status=2)[1]
