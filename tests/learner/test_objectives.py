"""Each loss type and option against TRL, on the batches that the runs sampled."""

import itertools
import json
import statistics

import pytest

from oracles import assert_close, of_step, replay_in_trl
from runs import sample_of
from tiny_models import load_model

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
    "masked_grpo": {"loss_type": "grpo", "mask_truncated_completions": True, "beta": 0.1},
}
GRID = list(itertools.product(OBJECTIVES, [1, 2], [1, 2]))


@pytest.mark.parametrize(
    ("objective", "passes", "ranks"),
    sample_of(
        GRID,
        1,
        always=[("gspo", 2, 2), ("tight_cispo", 2, 1), ("masked_grpo", 1, 1), ("sapo", 2, 1)],
    ),
)
def test_loss_and_gradient_on_and_off_policy(project, tiny_model, objective, passes, ranks):
    """An update is 0.1 g / (|g| + 1), so the weights show each gradient."""
    grpo = OBJECTIVES[objective] | {"num_iterations": passes}
    run = project.train(
        *("precision.mode=fp32", "rollout.prompts_per_step=4"),
        "optimizer={learning_rate: 0.1, betas: [0, 0], eps: 1, max_grad_norm: 0}",
        f"grpo={json.dumps(grpo | {'minibatches': passes})}",
        f"learner={{ranks: {ranks}, micro_batch_tokens: 40}}",
    )
    assert {sample["finish"] for sample in run.samples} == {"stop", "length"}
    settings = {"learning_rate": 0.1, "adam_beta1": 0.0, "adam_beta2": 0.0, "adam_epsilon": 1.0}
    settings |= {"max_grad_norm": 0.0, "max_completion_length": 12, "loss_type": "dapo"}
    if grpo.get("loss_type") == "cispo":
        settings["epsilon_high"] = 5.0
    trl = replay_in_trl(tiny_model, run.samples, minibatches=passes, **settings | grpo)

    expected = dict(trl.model.named_parameters())
    assert_close(run.weights, expected, atol=5e-6)
    assert (
        max((expected[n] - p).abs().max() for n, p in load_model(tiny_model).named_parameters())
        > 1e-3
    )
    for name in ("loss", "grad_norm"):
        by_step = itertools.batched((log[name] for log in trl.logs), passes * passes, strict=True)
        assert run.column(name) == pytest.approx(list(map(statistics.mean, by_step)), abs=2e-5)
    if passes > 1 and "sapo" not in objective and objective != "cispo" and objective != "dr_grpo":
        assert max(run.column("clip_ratio/region_mean")) > 0


SOMETIMES_FLAT = """
def spread(completion_ids, answer):
    return [sum(ids) * (a % 3 == 0) for ids, a in zip(completion_ids, answer)]
"""


def test_dynamic_sampling_replaces_flat_groups_in_the_order_of_the_data(project):
    project.write("rewards.py", SOMETIMES_FLAT)
    run = project.train("data.shuffle=false", "grpo.dynamic_sampling=2")
    # Only rows 0, 3, 6 and 9 teach. Each step draws 3, 2 and 1 more, and keeps a flat one.
    assert [[s["row"] for s in of_step(run.samples, step)[::4]] for step in (1, 2)] == [
        [0, 1, 3],
        [6, 7, 9],
    ]
    assert run.column("dynamic_sampling/replaced") == [3, 3]
    assert run.column("epoch") == [0.5, 1]


@pytest.mark.long
def test_dynamic_sampling_and_several_updates_repeat_at_staleness_1_across_a_resume(project):
    project.write("rewards.py", SOMETIMES_FLAT)
    options = ["grpo={dynamic_sampling: 3, minibatches: 2}", "rollout.max_staleness=1"]
    whole = project.train(*options, "steps=4", "rollout.workers=1", output="whole")
    for steps in (2, 4):
        run = project.train(*options, f"steps={steps}", "rollout.workers=3")
    run.assert_repeats(whole)
    assert run.column("updates") == [2, 4, 6, 8]
