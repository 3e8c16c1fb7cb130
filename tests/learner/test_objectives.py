"""Each loss type and option against TRL, on the batches that the runs sampled."""

import itertools
import json
import re
import statistics

import pytest
import torch

from oracles import (
    ADAM,
    FP32,
    REVEALING,
    assert_close,
    assert_gradient,
    of_step,
    replay_in_trl,
    revealed_gradient,
)
from runs import long_but_for, sample_of
from tiny_models import load_model, make_family, make_model

OBJECTIVES = {
    **{name: {"loss_type": name} for name in ("grpo", "dapo", "dr_grpo", "cispo", "sapo")},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 0.01,
        "beta": 0.1,
    },
    "sequence_sapo": {"loss_type": "sapo", "importance_sampling_level": "sequence"},
    "tight_cispo": {"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch"},
    "masked": {"mask_truncated_completions": True, "scale_rewards": "none", "epsilon_high": 0.28},
    "dual_clip": {"delta": 1.02, "epsilon": 0.01},
    "normalize_first": {"multi_objective_aggregation": "normalize_then_sum"},
    **{name: {"loss_type": name, "beta": 0.1} for name in ("bnpo", "vespo")},
    # It adds up its tokens. Small advantages keep its gradient about as large as the others'.
    "luspo": {"loss_type": "luspo", "beta": 0.1, "scale_rewards": "none"},
    "other_vespo": {
        "loss_type": "vespo",
        "vespo_k_pos": 2.5,
        "vespo_lambda_pos": 1.0,
        "vespo_k_neg": 1.0,
        "vespo_lambda_neg": 2.5,
    },
    "other_sapo": {"loss_type": "sapo", "sapo_temperature_pos": 9.0, "sapo_temperature_neg": 4.0},
    "high_entropy": {
        "top_entropy_quantile": 0.3,
        "entropy_coef": 0.2,
        "beta": 0.1,
        "epsilon": 0.02,
    },
    "off_policy_mask": {"off_policy_mask_threshold": 0.01, "epsilon": 0.02},
    "moving_reference": {
        "beta": 0.5,
        "sync_ref_model": True,
        "ref_model_sync_steps": 1,
        "epsilon": 0.02,
    },
    "masked_grpo": {"loss_type": "grpo", "mask_truncated_completions": True, "beta": 0.1},
}

SOMETIMES_ABSENT = """
def length(completion_ids):
    return [len(ids) if sum(ids) % 4 else None for ids in completion_ids]
"""
IN_TRL = {"learning_rate": 1.0, "adam_beta1": 0.0, "adam_beta2": 0.0, "adam_epsilon": 1.0}
IN_TRL |= {"max_grad_norm": 0.0}


@pytest.mark.parametrize("passes", long_but_for(2, grid=[1, 2]))
@pytest.mark.parametrize(
    "objective",
    long_but_for(
        "dr_grpo",
        "gspo",
        "sapo",
        "tight_cispo",
        "masked",
        "dual_clip",
        "normalize_first",
        "high_entropy",
        grid=OBJECTIVES,
    ),
)
def test_loss_and_gradient_on_and_off_policy(project, tiny_model, objective, passes):
    """An update is 0.1 g / (|g| + 1), so the weights show each gradient."""
    grpo = OBJECTIVES[objective] | {"num_iterations": passes}
    project.write("more.py", SOMETIMES_ABSENT)
    more = ["rewards.1={function: 'more.py:length', weight: -0.5}"] * (
        objective == "normalize_first"
    )
    runs = [
        project.train(
            *("precision.mode=fp32", "rollout.prompts_per_step=4", *more),
            "optimizer={learning_rate: 0.1, betas: [0, 0], eps: 1, max_grad_norm: 0}",
            f"grpo={json.dumps(grpo | {'minibatches': passes})}",
            f"learner={{ranks: {ranks}, micro_batch_tokens: 40}}",
            output=f"ranks-{ranks}",
        )
        for ranks in (1, 2)
    ]
    samples = runs[0].samples  # both sample the same tokens, so one replay serves both
    assert [s["completion_ids"] for s in runs[1].samples] == [s["completion_ids"] for s in samples]
    assert {sample["finish"] for sample in samples} == {"stop", "length"}
    settings = {"learning_rate": 0.1, "adam_beta1": 0.0, "adam_beta2": 0.0, "adam_epsilon": 1.0}
    settings |= {"max_grad_norm": 0.0, "max_completion_length": 12, "loss_type": "dapo"}
    if more:
        settings["reward_weights"] = [1, -0.5]
    if grpo.get("loss_type") == "cispo":
        settings["epsilon_high"] = 5.0
    trl = replay_in_trl(tiny_model, samples, minibatches=passes, **settings | grpo)

    expected = dict(trl.model.named_parameters())
    start = load_model(tiny_model).named_parameters()
    assert max((expected[name] - weight).abs().max() for name, weight in start) > 1e-3
    for run in runs:
        assert_close(run.weights, expected, atol=5e-6)
        for name in ("loss", "grad_norm"):
            by_step = itertools.batched((log[name] for log in trl.logs), passes**2, strict=True)
            assert run.column(name) == pytest.approx(list(map(statistics.mean, by_step)), abs=2e-5)
        if passes > 1 and not re.search("sapo|vespo|^cispo|dr_grpo", objective):
            assert max(run.column("clip_ratio/region_mean")) > 0


@pytest.mark.parametrize(
    ("family", "kernels", "loss_type"),
    [("llama", "tuned", "dapo"), ("granite", "tuned", "grpo"), ("llama", "reference", "dr_grpo")],
)
def test_the_entropy_bonus(project, family, kernels, loss_type):
    """It reaches the completions whose advantage is 0 too."""
    settings = {"logits_scaling": 2.0} if family == "granite" else {}
    folder = make_model(project.folder / "model", family, **settings)
    project.write("rewards.py", SOMETIMES_CONSTANT)
    grpo = {"entropy_coef": 0.7, "loss_type": loss_type}
    run = project.train(
        *("model.path=model", "steps=1", "precision.mode=fp32", REVEALING, f"kernels={kernels}"),
        *(f"grpo={json.dumps(grpo)}", "rollout={temperature: 0.8, prompts_per_step: 8}"),
        "learner.ranks=2" if loss_type == "grpo" else "learner.ranks=1",
    )
    assert 0 < run.metrics[0]["frac_reward_zero_std"] < 1
    trl = replay_in_trl(
        folder, run.samples, temperature=0.8, max_completion_length=12, **IN_TRL | grpo
    )
    assert run.metrics[0]["loss"] == pytest.approx(trl.logs[0]["loss"], abs=1e-5)
    gradient = revealed_gradient(load_model(folder).state_dict(), run.weights)
    assert_close(gradient, trl.gradients[0], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    sample_of(
        [
            ("qwen3_moe", "learner={ranks: 4, shard_size: 2, micro_batch_tokens: 16}"),
            ("qwen3_moe", "learner={reuse_activations: true, micro_batch_tokens: 16}"),
            ("qwen3_5_moe", "learner={activation_checkpointing: true, micro_batch_tokens: 16}"),
        ],
        1,
    ),
)
def test_the_routers_balancing_loss(project, family, options):
    """Small micro-batches hold their prompts. Only the first row has rewards that differ."""
    folder = make_family(project.folder / "model", family)
    project.write("rewards.py", SOMETIMES_CONSTANT)
    run = project.train(
        *FP32, ADAM, "steps=1", "data.shuffle=false", "grpo.router_aux_loss_coef=2", options
    )
    trl = replay_in_trl(folder, run.samples, router_aux_loss_coef=2.0, max_grad_norm=0.0)
    for name in "loss", "aux_loss":
        assert run.metrics[0][name] == pytest.approx(trl.logs[0][name], rel=1e-5)
    assert run.metrics[0]["logprob_gap/max"] == 0
    assert_gradient(run, 1, trl.gradients[0])
    assert "no experts to balance" in project.refusal("grpo.router_aux_loss_coef=0.1")


def test_a_schedule_in_updates_may_end_inside_a_batch(project, tiny_model):
    options = (
        "grpo={minibatches: 2, num_iterations: 2}",
        "optimizer={schedule: linear, warmup_steps: 2}",
    )
    run = project.train("updates=7", "precision.mode=fp32", "rollout.prompts_per_step=4", *options)
    assert run.column("updates") == [4, 7]
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "linear", "warmup_steps": 2}
    trl = replay_in_trl(tiny_model, run.samples, 2, num_iterations=2, max_steps=7, **settings)
    assert_close(run.weights, dict(trl.model.named_parameters()), atol=1e-5)
    assert run.column("loss")[1] == pytest.approx(
        statistics.mean(log["loss"] for log in trl.logs[4:7]), abs=1e-5
    )


@pytest.mark.long
def test_a_run_that_ended_inside_a_batch_is_extended_by_all_the_updates_asked_for(project):
    for updates in (1, 2, 7):
        run = project.train(f"updates={updates}", "grpo.num_iterations=3")
    assert run.column("updates") == [1, 2, 5, 7]


def groups_of(samples, name):
    return torch.tensor([sample[name] for sample in samples], dtype=torch.float64).view(-1, 4)


def test_leave_one_out(project):
    run = project.train("grpo={advantage: leave_one_out, scale_rewards: none}")
    rewards = groups_of(run.samples, "reward")
    others = (rewards.sum(1, keepdim=True) - rewards) / 3
    assert_close(groups_of(run.samples, "advantage"), rewards - others, atol=1e-12)


OWN_ADVANTAGE = """
def per_token(rewards, scores, lengths, step):
    assert scores == {"spread": rewards}
    return [[step * r / n for r, n in zip(*group)] for group in zip(rewards, lengths)]

def flat(rewards):
    return [[0.0]] * len(rewards)

def unknown(values): ...
"""


def test_a_users_advantage_function(project):
    project.write("own.py", OWN_ADVANTAGE)
    run = project.train("grpo.advantage=own.py:per_token", "rollout={workers: 1, max_staleness: 1}")
    expected = [s["step"] * s["reward"] / len(s["completion_ids"]) for s in run.samples]
    assert [sample["advantage"] for sample in run.samples] == expected
    wrong = project.train("grpo.advantage=own.py:flat", output="wrong", status=1)
    assert "must return 3 lists of 4 finite numbers" in wrong.stderr
    assert "needs the argument values" in project.refusal("grpo.advantage=own.py:unknown")


SOMETIMES_CONSTANT = """
def spread(completion_ids, answer):
    return [sum(ids) * (a % 3 == 0) for ids, a in zip(completion_ids, answer)]
"""


def test_dynamic_sampling_replaces_zero_variance_groups_in_the_order_of_the_data(project):
    project.write("rewards.py", SOMETIMES_CONSTANT)
    run = project.train("data.shuffle=false", "grpo.dynamic_sampling=2")
    # Only the rewards of rows 0, 3, 6 and 9 vary. A step fetches 3, 2 and 1 rows, and keeps one
    # group of zero variance.
    assert [[s["row"] for s in of_step(run.samples, step)[::4]] for step in (1, 2)] == [
        [0, 1, 3],
        [6, 7, 9],
    ]
    assert run.column("dynamic_sampling/replaced") == [3, 3]
    assert run.column("epoch") == [0.5, 1]


@pytest.mark.long
def test_dynamic_sampling_and_several_updates_repeat_at_staleness_1_across_a_resume(project):
    project.write("rewards.py", SOMETIMES_CONSTANT)
    options = ["grpo={dynamic_sampling: 3, minibatches: 2}", "rollout.max_staleness=1"]
    whole = project.train(*options, "steps=4", "rollout.workers=1", output="whole")
    for steps in (2, 4):
        run = project.train(*options, f"steps={steps}", "rollout.workers=3")
    run.assert_repeats(whole)
    assert run.column("updates") == [2, 4, 6, 8]
