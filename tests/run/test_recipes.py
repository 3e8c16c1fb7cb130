"""The configs that come with cohort, on a tiny model and rows in GSM8K's layout."""

import json

import pytest

from runs import ROOT, sample_of

RECIPES = [("gsm8k",), ("dapo",), ("dr_grpo",), ("gspo",), ("verl_style",)]


@pytest.mark.parametrize(("recipe",), sample_of(RECIPES, 0, always=[("verl_style",)]))
def test_a_recipe_trains_and_evaluates(project, tiny_model, recipe):
    rows = [{"question": f"what is {n}+{n}?", "answer": f"so\n#### {2 * n}"} for n in range(5)]
    project.write("sums.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.config = ROOT / "configs" / f"{recipe}.yaml"
    run = project.train(
        f"model.path={tiny_model}", "data={train: sums.jsonl, eval: sums.jsonl}", "steps=2"
    )
    assert [line.get("eval/rows") for line in run.metrics] == [5, None, 5]
    assert [line["reward_failures"] for line in run.metrics[1:]] == [0, 0]
    if recipe == "verl_style":
        assert run.metrics[0]["eval/gsm8k/rewards/compute_score/accuracy/mean"] == 0
    assert "step by step, and end with" in run.samples[0]["prompt"]
