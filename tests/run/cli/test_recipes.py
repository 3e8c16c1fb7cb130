"""The configs that come with cohort, on a tiny model and rows in GSM8K's layout."""

import json
import statistics

import pytest
import yaml

from runs import ROOT

# As the papers define them: loss type, scaling of advantages, level of the ratio, upper clip, and
# whether groups of zero variance are replaced.
RECIPES = {
    "gsm8k": ("dapo", "group", "token", None, False),
    "verl_style": ("dapo", "group", "token", None, False),
    "dapo": ("dapo", "group", "token", 0.28, True),
    "dr_grpo": ("dr_grpo", "none", "token", None, False),
    "gspo": ("grpo", "group", "sequence", 4e-4, False),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_its_own_objective_and_evaluates(project, tiny_model, recipe):
    rows = [{"question": f"what is {n}+{n}?", "answer": f"so\n#### {2 * n}"} for n in range(5)]
    project.write("sums.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.config = ROOT / "configs" / f"{recipe}.yaml"
    run = project.train(
        *(f"model.path={tiny_model}", "data={train: sums.jsonl, eval: sums.jsonl}", "steps=2"),
        *("reward_workers=1", "log.to=[]", "optimizer.learning_rate=1e-3"),
        # A random model solves nothing, so this gives it something to learn.
        f"rewards.{2 if recipe == 'dapo' else 1}.function=rewards.py:spread",
    )
    assert [line.get("eval/rows") for line in run.metrics] == [5, None, 5]
    assert [line["reward_failures"] for line in run.metrics[1:]] == [0, 0]
    assert "step by step, and " in run.samples[0]["prompt"]
    if recipe == "verl_style":
        assert run.metrics[0]["eval/gsm8k/rewards/compute_score/accuracy/mean"] == 0

    grpo = yaml.safe_load((run.folder / "config.yaml").read_text())["grpo"]
    keys = ["loss_type", "scale_rewards", "importance_sampling_level", "epsilon_high"]
    first = run.metrics[1]
    assert (*map(grpo.get, keys), "dynamic_sampling/replaced" in first) == RECIPES[recipe]
    assert ("rewards/soft_length/mean" in first) == (recipe == "dapo")
    assert first["updates"] == {"dapo": 2, "gspo": 4}.get(recipe, 1)
    assert (first["clip_ratio/region_mean"] > 0.2) == (recipe == "gspo")
    rewards, advantages = ([s[name] for s in run.samples[:8]] for name in ("reward", "advantage"))
    scale = statistics.stdev(rewards) if recipe == "dr_grpo" else 1
    assert statistics.stdev(advantages) == pytest.approx(scale, rel=1e-2)
