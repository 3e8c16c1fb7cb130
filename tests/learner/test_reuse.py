"""A run that reuses the sampler's activations is, bit for bit, the run that computes them again."""

import re
import signal

import pytest

from families import FAMILIES
from runs import Run, finish, sample_of, wait_until
from tiny_models import make_family

PARTLY = "learner.micro_batch_tokens=24"  # twice that is kept, and long prompts are held
SETTINGS = [
    (),
    (PARTLY, "model.lora.rank=3", "grpo.beta=0.1"),
    ("grpo={num_iterations: 2, minibatches: 3}",),
    ("learner.ranks=2",),
    ("precision.mode=fp8-mixed", "rollout.temperature=0.3"),  # which repeats completions
    ("precision.mode=fp16-mixed", "grpo.entropy_coef=0.01", "rollout.top_k=3"),
]


def assert_reuse_changes_nothing(project, *overrides):
    on, off = (
        project.train(*overrides, f"learner.reuse_activations={flag}", output=flag)
        for flag in ("true", "false")
    )
    on.assert_repeats(off)
    assert on.column("logprob_gap/max") == [0, 0]
    assert 0 < checked_tokens(on) < checked_tokens(off)
    return on


def checked_tokens(run):
    return sum(map(int, re.findall(r"took the gap of (\d+)", run.logs)))


@pytest.mark.parametrize("overrides", SETTINGS, ids=" ".join)
def test_with_any_settings(project, overrides):
    assert_reuse_changes_nothing(project, *overrides)


@pytest.mark.parametrize(
    ("setting", "is_ahead"),
    sample_of(
        [
            *[
                (each, True)
                for each in ("grpo.beta=0.1", "grpo.loss_type=dr_grpo", "grpo.loss_type=sapo")
            ],
            ("grpo={advantage: leave_one_out, mask_truncated_completions: false}", True),
            ("grpo.scale_rewards=batch", False),
            ("grpo.multi_objective_aggregation=normalize_then_sum", False),
            ("grpo.entropy_coef=0.01", False),
            ("grpo.dynamic_sampling=1", False),
        ],
        0,
        always=[("grpo.beta=0.1", True), ("grpo.scale_rewards=batch", False)],
    ),
)
def test_a_large_batch_is_trained_on_as_it_is_scored(project, setting, is_ahead):
    run = assert_reuse_changes_nothing(project, PARTLY, "rollout.prompts_per_step=12", setting)
    assert ("passes ahead" in run.logs) == is_ahead


@pytest.mark.long
def test_a_paced_run_that_is_interrupted_repeats_one_without_reuse(project):
    project.environment["OMP_NUM_THREADS"] = "1"  # so that 16 to 26 sequences run at once
    sizes = "rollout={prompts_per_step: 12, num_generations: 8}", "learner.micro_batch_tokens=256"
    reuses = *sizes, "learner.reuse_activations=true"
    process, run = project.start_training(*reuses, "steps=1000"), Run(project.folder / "out")
    wait_until(lambda: len(run.metrics) >= 2)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert "passes ahead" in run.log("rank-0")
    steps = f"steps={run.checkpoints[-1] + 1}"
    project.train(*reuses, steps).assert_repeats(project.train(*sizes, steps, output="calm"))


def test_the_log_gives_the_budget(project):
    assert (
        "keeps the activations of up to 48 tokens"
        in project.train(PARTLY, "learner.reuse_activations=true").logs
    )


@pytest.mark.parametrize(
    ("family", "tokens"),
    sample_of(
        [(family, tokens) for family in FAMILIES for tokens in (24, 2048)],
        0,
        always=[("gemma4", 2048), ("granite_moe", 2048), ("olmo3", 2048), ("qwen3_5_moe", 24)],
    ),
)
def test_with_any_family(project, family, tokens):
    make_family(project.folder / "model", family)
    assert_reuse_changes_nothing(
        project, "model.path=model", f"learner.micro_batch_tokens={tokens}"
    )
