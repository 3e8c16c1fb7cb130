"""Each loss type and option against TRL, on the batches that the runs sampled."""

import itertools
import json
import statistics

import pytest

from oracles import assert_close, of_step, replay_in_trl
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


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_loss_and_gradient_on_and_off_policy(project, tiny_model, objective, passes):
    """An update is 0.1 g / (|g| + 1), so the weights show each gradient."""
    grpo = OBJECTIVES[objective] | {"num_iterations": passes}
    runs = [
        project.train(
            *("precision.mode=fp32", "rollout.prompts_per_step=4"),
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
        if passes > 1 and "sapo" not in objective and objective not in ("cispo", "dr_grpo"):
            assert max(run.column("clip_ratio/region_mean")) > 0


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
