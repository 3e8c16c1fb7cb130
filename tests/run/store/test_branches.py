"""`train --from`, `checkpoint.best`, and runs and checkpoints in place of a model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from made_up_runs import run_compare
from runs import GATED_REWARD, Run, read_lines, wait_until

TRUNK = "steps=4", "grpo.beta=0.1", "checkpoint={every: 2, keep: all}"
AT_2 = "--from", "trunk/checkpoints/step_2"
PEAKING = """
def spread(completion_ids, trainer_state):
    height = [1, 5, 3, 4, 2, 7][trainer_state.global_step]
    return [height + sum(ids) % 17 / 17 for ids in completion_ids]
"""
BEST = "checkpoint={best: reward, keep: 1, every: 1}"


@pytest.mark.parametrize(
    "settings",
    [(), ("model.lora.rank=2", "learner.ranks=2", "rollout={workers: 1, max_staleness: 1}")],
)
def test_a_branch_with_the_same_settings_ends_as_its_trunk_and_needs_it_no_more(project, settings):
    trunk = project.train(*TRUNK, *settings, output="trunk")
    samples, state = trunk.samples, trunk.state(4)
    [weights] = (file.read_bytes() for file in trunk.folder.glob("model/*.safetensors"))
    project.train(*TRUNK, *settings, *AT_2, "steps=3")
    shutil.rmtree(trunk.folder)
    branch = project.train(*TRUNK, *settings, "--from", f"{AT_2[1]}/")
    assert branch.column("step") == [3, 4]
    assert branch.samples == [sample for sample in samples if sample["step"] > 2]
    torch.testing.assert_close(branch.state(4), state, rtol=0, atol=0)
    assert [file.read_bytes() for file in branch.folder.glob("model/*.safetensors")] == [weights]


def test_a_branch_with_a_lower_rate_keeps_the_rows_adams_state_and_the_reference(project):
    trunk = project.train(*TRUNK, "steps=3", output="trunk")
    branch = project.train(*TRUNK, "steps=3", *AT_2, "optimizer.learning_rate=2.5e-4")
    assert branch.samples == [sample for sample in trunk.samples if sample["step"] == 3]
    assert branch.metrics[0]["kl"] == trunk.metrics[2]["kl"] > 0
    start, fast, slow = trunk.state(2), trunk.state(3), branch.state(3)
    for name in start:
        if name.startswith("master/"):
            expected = start[name] + (fast[name] - start[name]) / 4
            torch.testing.assert_close(slow[name], expected, rtol=2e-7, atol=1e-9)
        else:
            assert torch.equal(slow[name], fast[name])

    page = project.folder / "page.html"
    result = json.loads(run_compare(trunk.folder, branch.folder, "--json", "--html", page).stdout)
    assert result["groups"][1]["settings"] == {"optimizer.learning_rate": 2.5e-4, "from_step": 2}
    sections = json.loads(page.read_text().rpartition("const sections = ")[2].split(";\n")[0])
    of_trunk, of_branch = sections["scores"][0]["bands"]
    assert of_branch["x"]["step"] == [2, 3] and of_branch["mean"] == of_trunk["mean"][1:]
    assert of_branch["x"]["time"][0] == of_trunk["x"]["time"][1]


def test_a_branch_may_change_its_objective_and_keeps_its_place_in_the_schedule(project):
    linear = "optimizer.schedule=linear"
    trunk = project.train(*TRUNK, linear, output="trunk")
    rewards = "rewards=[{function: rewards.py:constant}, {function: rewards.py:spread}]"
    branch = project.train(*TRUNK, linear, *AT_2, rewards, "grpo.num_iterations=3")
    assert branch.column("learning_rate") == trunk.column("learning_rate")[2:]
    assert branch.column("updates") == [5, 8]

    assert "seed is 1, but the run in" in project.refusal(*TRUNK, *AT_2, "seed=1")
    assert "counts the 4 steps" in project.refusal(*TRUNK, "--from", "trunk")
    assert "beside it are step_2, step_4" in project.refusal("--from", "trunk/checkpoints/step_3")
    for flags in ((), ("--fresh",)):
        refused = project.train(*TRUNK, linear, *AT_2, *flags, output="trunk", status=2)
        assert "another output" in refused.stderr and trunk.checkpoints == [2, 4]
    outputs = {project.run("output", "run.yaml", *flags)[0] for flags in ((), AT_2)}
    assert len(outputs) == 2


def assert_best_is(project, run, step):
    best = json.loads((run.folder / "best/best.json").read_text())
    assert best == {"metric": "reward", "step": step, "value": run.column("reward")[step - 1]}
    project.run("export", run.folder / f"checkpoints/step_{step}", "export")
    exported = load_file(project.folder / "export/model.safetensors")
    shutil.rmtree(project.folder / "export")
    kept = load_file(run.folder / "best/model.safetensors")
    torch.testing.assert_close(kept, exported, rtol=0, atol=0)


def test_the_best_step_survives_pruning_and_a_resume_and_starts_a_branch(project):
    project.write("rewards.py", PEAKING)
    run = project.train(BEST, "steps=4")
    assert run.checkpoints == [2, 4] and "The best model, of step 2" in run.stdout
    assert_best_is(project, run, 2)
    shutil.rmtree(run.folder / "best")  # as a kill between its two renames leaves it
    project.train(BEST, "steps=5")
    assert_best_is(project, run, 2)
    assert project.train("--from", "out/best", "steps=3", output="branch").column("step") == [3]
    shutil.copytree(run.folder / "best", project.folder / "lone/best")
    assert "only a model" in project.refusal("--from", "lone/best")
    assert "has a best that" in project.train(BEST, output="lone", status=2).stderr
    project.train(BEST, "steps=6")
    assert_best_is(project, run, 6)
    assert 2 not in run.checkpoints


@pytest.mark.long
@pytest.mark.processes
def test_the_best_step_survives_a_kill(project):
    project.write(
        "rewards.py",
        GATED_REWARD.replace("== 1", "== 3").replace(
            "17 / 17", "2 - trainer_state.global_step * 9"
        ),
    )
    settings = "steps=5", "checkpoint={best: reward, keep: 1, every: 0}"
    process = project.start_training(*settings)
    wait_until((project.folder / "at-gate").exists)
    process.kill()
    process.wait()
    project.write("gate", "")
    project.program = None
    assert_best_is(project, Run(project.folder / "out"), 1)
    run = project.train(*settings)
    assert "Resuming" in run.stderr and run.checkpoints == [1, 5]
    assert_best_is(project, run, 1)


@pytest.mark.long
def test_best_follows_an_evaluation_and_refuses_what_it_cannot_follow(project):
    held_out = "data.eval=rows.jsonl", "eval={every: 2, max_rows: 3}"
    run = project.train("steps=5", *held_out, "checkpoint.best=eval/rewards/spread/mean")
    scores = {line["step"]: line["eval/reward"] for line in run.metrics[1:] if "eval/rows" in line}
    best = json.loads((run.folder / "best/best.json").read_text())
    assert best["step"] == max(scores, key=scores.get)
    project.train(
        "steps=6", *held_out, "eval.max_rows=2", "checkpoint.best=eval/rewards/spread/mean"
    )
    assert json.loads((run.folder / "best/best.json").read_text())["step"] == 6
    lowest = project.train("steps=3", "checkpoint.best=grad_norm", output="lowest")
    best = json.loads((lowest.folder / "best/best.json").read_text())
    assert best["value"] == min(lowest.column("grad_norm"))

    assert "eval.every" in project.refusal("checkpoint.best=eval/reward")
    assert '["spread"]' in project.refusal("checkpoint.best=rewards/sprad/mean")
    typo = project.train("checkpoint.best=rewrad", output="typo", status=1)
    assert "no such metric" in typo.stderr and typo.checkpoints == [1]
    (project.folder / "mine").mkdir()
    project.write("mine/best/notes.txt", "")
    assert "no run has written" in project.train(BEST, output="mine", status=2).stderr


@pytest.mark.parametrize("lora", [0, 2])
def test_a_run_or_a_checkpoint_serves_as_a_model_and_eval_writes_its_completions(project, lora):
    held_out = "data.eval=rows.jsonl", "eval={every: 1, max_rows: 3}"
    run = project.train(*held_out, "checkpoint.every=1", f"model.lora.rank={lora}")
    samples = read_lines(run.folder / "eval_samples.jsonl")
    for step, source in ((1, "out/checkpoints/step_1"), (2, "out")):
        file = project.folder / f"{step}.jsonl"
        project.run("eval", "run.yaml", *held_out, f"model.path={source}", "--samples", file)
        expected = [sample["logprobs"] for sample in samples if sample["step"] == step]
        assert [sample["logprobs"] for sample in read_lines(file)] == expected
    assert "exists" in project.run("eval", "run.yaml", *held_out, "--samples", file, status=2)[1]
    pupil = project.train(
        "steps=1", "model.path=out", "teacher.path=out/checkpoints/step_2", output="pupil"
    )
    assert pupil.metrics[0]["teacher/kl"] == 0
