"""Scores count only under the same rows and rewards, and a failure never raises one."""

import json
import re

import pytest

from made_up_runs import run_compare, write_group

# Of four held-out rows, step 1 gets three right. Step 2 gets one, and the reward fails on the rest.
FAILING = """
def spread(solution_str, extra_info):
    if not extra_info:
        return sum(map(ord, solution_str)) % 17 / 17
    with open("calls", "a+") as calls:
        calls.write("x")
        step = (calls.tell() - 1) // 4
    is_right = extra_info["row"] < [0, 3, 1][step]
    if step == 2 and not is_right:
        return {"score": float("nan"), "accuracy": True} if extra_info["row"] == 1 else 1 / 0
    return {"score": 1 if is_right else -2, "accuracy": is_right}
"""
RISING = """
def spread(completion_ids, trainer_state):
    return [HEIGHT + trainer_state.global_step + sum(ids) % 17 / 17 for ids in completion_ids]
"""


def best_of(folder):
    return json.loads((folder / "best.json").read_text())["step"]


def test_a_failure_counts_as_the_runs_worst_score_also_after_a_resume(project):
    project.write("rewards.py", FAILING)
    rows = ({"prompt": "a", "extra_info": {"row": n}} for n in range(4))
    project.write("eval.jsonl", "\n".join(map(json.dumps, rows)))
    options = "data.eval=eval.jsonl", "eval.every=1", "checkpoint.best=eval/reward"
    project.train(*options, "steps=1")
    run = project.train(*options)
    assert run.column("eval/reward") == run.column("eval/rewards/spread/mean") == [-2, 0.25, -1.25]
    assert run.column("eval/rewards/spread/accuracy/mean") == [0, 0.75, 0.25]
    assert best_of(run.folder / "best") == 1


@pytest.mark.parametrize(("on_error", "mean"), [("worst", 0.25), ("skip", 0.25), (-1, -0.5)])
def test_failures_beside_a_right_answer_do_not_count_as_right(project, on_error, mean):
    project.write("rewards.py", "def spread(completions): return [1, 'x', 'x', 'x']")
    run = project.train("steps=1", f"rewards.0.on_error={on_error}")
    assert run.column("reward") == pytest.approx([mean])


@pytest.mark.long
@pytest.mark.parametrize("change", ["reward", "rows"])
def test_other_rewards_or_rows_start_the_contest_anew_and_keep_its_winner(project, change):
    project.environment["REPORT"] = "1"
    options = "data.eval=eval.jsonl", "eval.every=1", "checkpoint.best=eval/reward"
    project.write(
        "rewards.py",
        RISING.replace("HEIGHT", "prompts[0].count('a') * 10").replace("ids, ", "ids, prompts, "),
    )
    project.write("eval.jsonl", '{"prompt": "aa"}')
    project.train(*options)
    if change == "reward":
        project.write("rewards.py", RISING.replace("HEIGHT", "10"))
    else:
        project.write("eval.jsonl", '{"prompt": "a"}')
    assert "best/ starts anew" in project.train(*options, "steps=3").stderr
    run = project.train(*options, "steps=4")
    assert run.column("eval/reward")[2] > run.column("eval/reward")[4]
    assert (best_of(run.folder / "best"), best_of(run.folder / "best.old-1")) == (4, 2)
    page = (run.folder / "report.html").read_text()
    assert re.findall(r"\d\.\d{3} at step (\d)", page) == ["4"]


def test_a_metric_that_never_has_a_value_cannot_choose_the_best(project):
    run = project.train("checkpoint.best=kl", "steps=9", status=1)
    assert "checkpoint.best is kl, but the run has no value for it" in run.stderr
    assert run.checkpoints == [3]


def test_compare_passes_no_verdict_of_a_score_that_means_something_else(tmp_path):
    def group(name, height, weight):
        reward = {"function": f"/{name}/rewards.py:right", "weight": weight}
        return write_group(tmp_path / name, height, {"rewards": [reward]})

    old, moved, scaled = group("old", 1, 1), group("moved", 2, 1), group("scaled", 2, 4)
    run_compare(moved, "--baseline", old, "--fail-if-worse")
    stderr = run_compare(scaled, "--baseline", old, "--fail-if-worse", status=1).stderr
    assert "differ in rewards.0.weight" in stderr


def test_compare_notices_an_edit_to_a_reward(project):
    for name, height in (("first", "0"), ("again", "0"), ("edited", "100")):
        project.write("rewards.py", RISING.replace("HEIGHT", height))
        project.train(output=name)
    first, again, edited = (project.folder / name for name in ("first", "again", "edited"))
    assert not json.loads(run_compare(first, again, "--json").stdout)["doubts"]
    [doubt] = json.loads(run_compare(first, edited, "--json").stdout)["doubts"]
    assert "differ in the rewards' code" in doubt


@pytest.mark.long
def test_compare_notices_an_edit_between_two_seeds(project):
    for seed, height in enumerate(("0", "0", "100")):
        project.write("rewards.py", RISING.replace("HEIGHT", height))
        project.train(f"seed={seed}", output=f"seed={seed}")
    first, same, edited = (project.folder / f"seed={seed}" for seed in range(3))
    assert "was edited" not in run_compare(first, same).stdout
    assert "was edited" in run_compare(first, edited).stdout
