"""Each warning, from a real run that earns it."""

import html
import re
import shutil

import pytest

from runs import REWARDS
from tiny_models import load_model, make_endless_model

MORE_REWARDS = """
def collapsing(completion_ids, trainer_state):
    return [9 * (trainer_state.global_step < 2) + sum(ids) % 2 for ids in completion_ids]

def one_token(completion_ids, trainer_state):
    bonus = 99 * (trainer_state.global_step == 0)  # which no later step can reach
    return [bonus + sum(ids) / 999 for ids in completion_ids]

def fragile(completion_ids):
    return [sum(ids) if n % 2 else "no number" for n, ids in enumerate(completion_ids)]

def nothing(rewards):
    return [[0.0] * len(group) for group in rewards]
"""
ENDLESS = "model.path=endless"
SMALL = "rollout={prompts_per_step: 2, max_completion_length: 3}"


def only(name):
    return f"rewards.0.function=rewards.py:{name}"


CASES = {
    "the reward constant has not differed.*check --completion": [
        "steps=11",
        "rewards=[{function: rewards.py:spread}, {function: rewards.py:constant}]",
    ],
    "cut off at 3 tokens.*Raise rollout.max_completion_length": ["steps=11", ENDLESS],
    "keeps failing.*on_error": [only("fragile")],
    "zero variance.*partial credit": [only("constant")],
    "no token has a gradient, as grpo.mask_truncated": [
        "grpo.mask_truncated_completions=true",
        ENDLESS,
    ],
    "no token has a gradient, as every advantage is 0": ["grpo.advantage=rewards.py:nothing"],
    "no weight changes.*Raise optimizer.learning_rate": ["optimizer.learning_rate=0"],
    "underflow in fp16.*bf16-mixed": ["precision={mode: fp16-mixed, loss_scale: 1.0e-6}"],
    "entropy has collapsed.*--from": [
        "steps=10",
        only("one_token"),
        "optimizer.learning_rate=0.3",
    ],
    "held-out reward has collapsed, from 9.*--from": [
        only("collapsing"),
        "data.eval=rows.jsonl",
        "eval.every=1",
    ],
}


@pytest.mark.parametrize("pattern", CASES)
def test_a_run_that_earns_a_warning_gets_it_once_within_ten_steps(project, pattern):
    project.write("rewards.py", REWARDS + MORE_REWARDS)
    if ENDLESS in CASES[pattern]:
        make_endless_model(project.folder / "endless")
    run = project.train("steps=4", SMALL, *CASES[pattern])
    [step] = re.findall(rf"Warning: at step (\d+), .*{pattern}", run.stderr)
    assert int(step) <= 10 and "which the report repeats" in run.stdout


def test_a_sure_model_that_turns_to_noise_gets_a_warning(project, tiny_model):
    """A weight decay this strong shrinks all logits to 0."""
    model = load_model(tiny_model)
    model.model.norm.weight.data *= 8
    shutil.copytree(tiny_model, project.folder / "sure")
    model.save_pretrained(project.folder / "sure")
    project.write("rewards.py", REWARDS + MORE_REWARDS)
    decay = "optimizer={learning_rate: 0.01, weight_decay: 90}"
    run = project.train("steps=8", SMALL, "model.path=sure", only("one_token"), decay)
    assert len(re.findall("Warning: .*entropy has jumped.*--from", run.stderr)) == 1


def test_a_branch_is_judged_against_its_trunk(project):
    project.write("rewards.py", REWARDS + MORE_REWARDS)
    settings = SMALL, only("collapsing"), "data.eval=rows.jsonl", "eval.every=1"
    assert "Warning" not in project.train("steps=1", *settings, output="trunk").stderr
    branch = project.train("steps=2", *settings, "--from", "trunk")
    assert "held-out reward has collapsed" in branch.stderr


def test_a_short_run_that_changes_no_weight_says_so(project):
    seldom = "def spread(completions, trainer_state): return [trainer_state.global_step, 0, 0, 0]"
    project.write("rewards.py", seldom)
    run = project.train(SMALL, "optimizer={learning_rate: 0}", "steps=3")
    assert "ends with the weights that it began with" in run.stderr


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-mixed"])
def test_a_sound_run_gets_none(project, mode):
    assert "Warning" not in project.train("steps=4", SMALL, f"precision.mode={mode}").stderr


def test_the_report_has_the_warnings_and_the_error_that_ended_the_run(project):
    project.environment["REPORT"] = "1"
    failing = """
def spread(completion_ids, trainer_state):
    return [sum(ids) / (3 - trainer_state.global_step) for ids in completion_ids]
"""
    project.write("rewards.py", failing)
    run = project.train("steps=5", "optimizer.learning_rate=0", status=1)
    warnings = re.findall('<p class="warning">(.*?)</p>', (run.folder / "report.html").read_text())
    assert "ZeroDivisionError" in warnings[0] and "no weight changes" in html.unescape(warnings[1])
