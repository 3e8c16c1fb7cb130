"""Each precision mode, from the first step through a resume."""

import itertools

import pytest
import torch

from oracles import plain_gradient
from runs import HYBRID, sample_of
from tiny_models import load_model, make_model

MODES = ["bf16-mixed", "fp16-mixed", "fp8-mixed", "fp32", "bf16-pure"]
GRID = list(itertools.product(MODES, ["learner.ranks=1", HYBRID], ["false", "true"]))
ALWAYS = [("fp8-mixed", HYBRID, "true"), ("fp16-mixed", "learner.ranks=1", "false")]


@pytest.mark.parametrize(("mode", "mesh", "recompute"), sample_of(GRID, 0, ALWAYS))
def test_six_steps_equal_three_a_resume_and_three(project, mode, mesh, recompute):
    folder = make_model(project.folder / "model", dtype=torch.bfloat16)
    options = ["model.path=model", f"precision.mode={mode}", mesh, "grpo.beta=0.1"]
    options += [f"learner.activation_checkpointing={recompute}", "optimizer.warmup_steps=4"]
    if mode == "fp16-mixed":  # a scale that moves on both sides of the resume
        options.append("precision={initial_scale_power: 17, loss_scale_window: 1}")
    whole = project.train(*options, "steps=6", output="whole")
    project.train(*options, "steps=3")
    resumed = project.train(*options, "steps=6")

    assert "after step 3" in resumed.stderr
    resumed.assert_repeats(whole)
    assert whole.column("logprob_gap/max") == [0] * 6
    name = "model.layers.0.mlp.up_proj.weight"
    assert (whole.weights[name] - load_model(folder).state_dict()[name]).abs().max() > 5e-4
    stored = {tensor.dtype for tensor in whole.state(6).values()}
    assert stored == {torch.bfloat16 if mode == "bf16-pure" else torch.float32}
    assert ("bf16-pure rounds" in whole.stderr) == (mode == "bf16-pure")
    assert load_model(whole.folder / "model").config.vocab_size == 60


@pytest.mark.parametrize(
    ("mode", "kernels", "low", "high"),
    [
        ("bf16-mixed", "tuned", 1e-3, 0.03),  # 8 significant bits
        ("bf16-mixed", "reference", 1e-3, 0.03),
        ("fp16-mixed", "tuned", 1e-4, 0.004),  # 11
        ("fp8-mixed", "tuned", 0.03, 0.3),  # 4
        ("fp8-mixed", "reference", 0.03, 0.3),
    ],
)
def test_the_gradient_is_as_near_the_exact_one_as_the_mode_allows(
    project, tiny_model, mode, kernels, low, high
):
    options = [f"precision.mode={mode}", f"kernels={kernels}"]
    # Adam's first moment is then the raw gradient.
    run = project.train(*options, "steps=1", "optimizer={betas: [0, 0], max_grad_norm: 0}")
    exact = plain_gradient(load_model(tiny_model, torch.float64), run.samples)
    state = run.state(1)
    errors = [state[f"exp_avg/{name}"] - value.flatten() for name, value in exact.items()]
    norm = torch.nn.utils.get_total_norm
    assert low < norm(errors) / norm(exact.values()) < high


@pytest.mark.parametrize(
    ("mode", "mesh", "low", "high"),
    [
        ("bf16-pure", "learner.ranks=2", 0.9, 1),
        pytest.param("bf16-pure", HYBRID, 0.9, 1, marks=pytest.mark.long),
        pytest.param("bf16-mixed", "learner.ranks=1", 0, 0.01, marks=pytest.mark.long),
    ],
)
def test_lost_updates_show_at_the_first_step(project, mode, mesh, low, high):
    folder = make_model(project.folder / "model", dtype=torch.bfloat16)
    options = ["model.path=model", f"precision.mode={mode}", mesh]
    run = project.train(*options, "steps=1", "optimizer.learning_rate=5e-6")
    state = run.state(1)
    meant = lost = 0
    for name, before in load_model(folder).named_parameters():
        has_gradient = state[f"exp_avg/{name}"] != 0
        meant += has_gradient.sum().item()
        lost += (has_gradient & (state[f"master/{name}"] == before.flatten())).sum().item()
    assert run.column("lost_updates") == [lost / meant]
    assert low <= lost / meant < high


def test_an_overflow_skips_the_update_and_the_schedule_and_lowers_the_scale(project, tiny_model):
    options = ["precision={mode: fp16-mixed, initial_scale_power: 30}", "learner.ranks=2"]
    options.append("optimizer.warmup_steps=2")
    run = project.train(*options, "steps=4")
    assert run.column("loss_scale") == [2**30, 2**30, 2**29, 2**28]
    assert run.column("updates") == run.column("learning_rate") == [0] * 4
    assert run.column("skipped_updates") == [1, 2, 3, 4]
    for name, value in load_model(tiny_model).named_parameters():
        assert torch.equal(run.state(4)[f"master/{name}"], value.flatten())
    assert project.train(*options, "steps=25").metrics[-1]["updates"] > 5


@pytest.mark.long
def test_a_run_that_can_only_skip_fails(project):
    static = project.train("steps=10", "precision={mode: fp16-mixed, loss_scale: 1e12}", status=1)
    assert "10 updates in a row" in static.stderr
    assert set(static.column("loss_scale")) == {1e12}
    floor = "precision={mode: fp16-mixed, initial_scale_power: 40, min_loss_scale: 1e12}"
    assert "min_loss_scale" in project.train("steps=9", floor, "--fresh", status=1).stderr
