"""Curricula, mixes of sources, and the state of users' objects across a resume or a branch."""

import json
import random
import signal

import pytest

from oracles import of_step
from runs import Run, finish, long_but_for, read_lines, wait_until

STATEFUL = """
import collections, random

class Levels:
    '''It makes its own rows, and follows every reward that it is told of.'''

    def __init__(self, rows, start=0):
        self.rows, self.made, self.sums = rows, start, collections.Counter()

    def next(self, count, step):
        self.made += count
        level = int(sum(total * key for key, total in self.sums.items())) % 50
        made = [{"prompt": f"{level}+{random.randrange(9)}*{self.made}=", "level": step % 2}
                for _ in range(count)]
        return [random.randrange(len(self.rows)), *made[1:]]

    def update(self, rows, rewards):
        for row, group in zip(rows, rewards, strict=True):
            self.sums[row if isinstance(row, int) else row["level"] + 1] += 10 * sum(group)

    def state_dict(self):
        return {"made": self.made, "sums": self.sums}

    def load_state_dict(self, state):
        self.made, self.sums = state["made"], collections.Counter(state["sums"])

class Novelty:
    '''Its scores depend on all that it has seen, and on their order.'''

    def __init__(self):
        self.mean, self.lowest = 0.0, float("inf")

    def __call__(self, completion_ids):
        scores = [sum(ids) % 17 / 17 - self.mean for ids in completion_ids]
        self.mean += 0.3 * scores[0]
        return scores

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)

class Tally:
    def __init__(self, start=0):
        self.calls = start

    def __call__(self, completions):
        self.calls += 1
        return [self.calls] * len(completions)

    def state_dict(self):
        return self.calls

    def load_state_dict(self, calls):
        self.calls = calls

class Counting:
    begun = 0  # by all of them

    def __init__(self):
        self.played = 0

    def reset(self, **row):
        self.played += 1
        self.number = Counting.begun = Counting.begun + 1

    def get_reward(self):
        return self.number + self.played / 100

    def state_dict(self):
        return [self.played, Counting.begun]

    def load_state_dict(self, state):
        self.played, Counting.begun = state

def advantages(rewards, logprobs):
    return [[[r * (1 + p) for p in own] for r, own in zip(*g)] for g in zip(rewards, logprobs)]

def loss(logprobs, old_logprobs, advantages, ref_logprobs, level):
    import torch
    weights = torch.tensor([1 + (each or 0) for each in level])[:, None] + torch.rand(1)
    return -(logprobs - old_logprobs).exp() * advantages * weights + (logprobs - ref_logprobs) ** 2
"""
WITH_STATE = (
    "data.curriculum=own.py:Levels",
    "rewards.0.function=own.py:Novelty",
    "reward_workers=2",
)
EVERYTHING = (
    *WITH_STATE,
    "warmup={data: 'rewards.py:demonstrations', steps: 6, rows_per_step: 3}",
    "grpo={loss_type: 'own.py:loss', advantage: 'own.py:advantages', num_iterations: 2}",
    "grpo={sync_ref_model: true, ref_model_sync_steps: 3, top_entropy_quantile: 0.8}",
    *("rollout={workers: 2, max_staleness: 1}", "learner.ranks=2", "steps=8", "checkpoint.every=2"),
)


@pytest.fixture(autouse=True)
def own_code(project):
    project.write("own.py", STATEFUL)


def assert_repeats(run, calm):
    def timeless(line):
        return {
            k: v
            for k, v in line.items()
            if "time" not in k and "second" not in k and k != "sync/bytes"
        }

    assert run.samples == calm.samples
    assert [*map(timeless, run.metrics)] == [*map(timeless, calm.metrics)]
    last = f"checkpoints/step_{calm.checkpoints[-1]}"
    for name in "model/model.safetensors", f"{last}/user_state.json", f"{last}/shard_0.safetensors":
        assert (run.folder / name).read_bytes() == (calm.folder / name).read_bytes(), name


def test_a_resume_has_the_state_of_a_curriculum_a_reward_and_a_moving_reference(project):
    """The run that is resumed evaluates after step 3 too, which must leave no trace."""
    options = *EVERYTHING, "warmup.steps=1", "steps=5", "data.eval=rows.jsonl", "eval.max_rows=2"
    calm = project.train(*options, output="calm")
    project.train(*options, "steps=3")
    run = project.train(*options)
    assert "eval/reward" in run.metrics[4]
    assert run.samples == calm.samples
    assert (run.weights["model.norm.weight"] == calm.weights["model.norm.weight"]).all()
    assert {sample["row"] == -1 for sample in of_step(run.samples, 5)} == {True, False}


@pytest.mark.long
@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_with_everything_is_killed_at_random_and_ends_with_a_calm_ones_bits(project, number):
    calm, run = project.train(*EVERYTHING, output="calm"), Run(project.folder / "out")
    moments = random.Random(number)
    for lines in sorted(moments.sample(range(1, 12), 5)):
        process = project.start_training(*EVERYTHING)
        assert any("Open report.html" in line for line in iter(process.stderr.readline, ""))
        wait_until(lambda lines=lines: len(run.metrics) >= lines)
        with pytest.raises(AssertionError):
            wait_until(lambda: False, timeout_s=moments.uniform(0, 0.03))
        process.send_signal(number)
        process.communicate(timeout=60)
    finish(project.start_training(*EVERYTHING))
    assert_repeats(run, calm)


@pytest.mark.long
@pytest.mark.processes
def test_a_signal_between_two_updates_finishes_the_step_with_the_loss(project):
    project.write("slow.py", SIGNALLING)
    options = "grpo={loss_type: 'slow.py:loss', num_iterations: 3}", "learner.ranks=2"
    process = project.start_training(*options)
    wait_until((project.folder / "waiting").exists)
    process.terminate()
    project.write("gate", "")
    assert "Step 1 is saved" in finish(process, 128 + signal.SIGTERM)[1]
    project.train(*options).assert_repeats(project.train(*options, output="calm"))


SIGNALLING = """
import pathlib, time

def loss(logprobs, old_logprobs, advantages):
    while (logprobs != old_logprobs).any() and not pathlib.Path("gate").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.5)
    return -(logprobs - old_logprobs).exp() * advantages
"""


def test_a_resume_has_the_state_of_each_environment_and_of_their_class(project):
    options = "rollout.environment=own.py:Counting", "reward_workers=2", "steps=3"
    project.train(*options, "steps=1")
    run = project.train(*options)
    # A step has 12 episodes, which begin in any order.
    assert run.column("rewards/Counting/mean") == pytest.approx([6.51, 18.52, 30.53])


@pytest.mark.long
def test_a_reward_that_is_ahead_keeps_all_its_calls_through_evaluations(project):
    options = "rewards.0.function=own.py:Tally", "rollout={workers: 1, max_staleness: 3}", "steps=6"
    run = project.train(*options, "data.eval=rows.jsonl", "eval={every: 1, max_rows: 2}")
    assert [sample["reward"] for sample in run.samples[::4]] == [*range(1, 19)]


@pytest.mark.long
def test_a_branch_gives_a_state_only_to_the_object_that_it_came_from(project):
    tallies = "rewards=[{function: 'own.py:Tally', name: a}, {function: 'own.py:Tally', name: b}]"
    project.train(tallies, "steps=1", output="trunk")
    run = project.train(tallies, "rewards.1.kwargs.start=100", "--from", "trunk")
    assert run.column("rewards/a/mean") + run.column("rewards/b/mean") == pytest.approx([5, 102])


@pytest.mark.long
def test_a_branch_with_a_curriculum_names_a_column_that_its_new_loss_lacks(project):
    project.write("more.py", "def loss(logprobs, depth): ...")
    project.train(*WITH_STATE, "steps=1", output="trunk")
    run = project.train(*WITH_STATE, "grpo.loss_type=more.py:loss", "--from", "trunk", status=1)
    assert "needs the argument depth" in run.stderr


@pytest.mark.long
def test_a_column_of_ids_gives_only_so_many_sources_their_metrics(project):
    rows = [{"prompt": f"{n}=", "data_source": f"id{n}"} for n in range(120)]
    project.write("ids.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    options = "data.train=ids.jsonl", "rollout.prompts_per_step=60"
    project.train(*options, "steps=1")
    assert (
        sum(n.endswith("/share") for line in project.train(*options).metrics for n in line) == 100
    )


def test_a_curriculum_needs_no_data_and_hears_of_every_group(project):
    project.write("told.py", TOLD)
    run = project.train("data={train: null, curriculum: 'told.py:Told'}", "grpo.dynamic_sampling=1")
    told = read_lines(project.folder / "told.jsonl")
    assert [each["asked"] for each in told] == [[3, 1], [3, 2]]
    for step, each in enumerate(told, 1):
        samples = of_step(run.samples, step)
        assert [f"<s>{row['prompt']}" for row in each["rows"]] == [
            s["prompt"] for s in samples[::4]
        ]
        assert [r for group in each["rewards"] for r in group] == [s["reward"] for s in samples]


TOLD = """
import json

class Told:
    def __init__(self, rows):
        assert len(rows) == 0

    def next(self, count, step):
        self.asked = count, step
        return ({"prompt": f"{step}+{n}="} for n in range(count))

    def update(self, rows, rewards):
        with open("told.jsonl", "a") as file:
            print(json.dumps({"asked": self.asked, "rows": rows, "rewards": rewards}), file=file)

class TooFew(Told):
    def next(self, count, step):
        return super().next(count - (step == 2), step)

class NoPrompt(Told):
    def next(self, count, step):
        return [{"question": "?"}] * count

class Failing(Told):
    def update(self, rows, rewards):
        assert self.asked[1] == 1
"""
FAULTS = {
    "TooFew": (1, "but it must return 3 rows as dicts."),
    "NoPrompt": (2, "told.py:NoPrompt, the row has no prompt column"),
    "Failing": (1, "told.py:Failing failed in update (AssertionError, at line"),
}


@pytest.mark.parametrize("name", long_but_for("Failing", grid=FAULTS))
def test_a_faulty_curriculum_is_named_and_loses_no_step(project, name):
    project.write("told.py", TOLD)
    status, message = FAULTS[name]
    run = project.train(f"data={{train: null, curriculum: 'told.py:{name}'}}", status=status)
    assert message in run.stderr
    assert run.checkpoints == [1] * (status == 1)


def test_sources_are_mixed_by_weight_with_metrics_for_each_and_a_branch_takes_new_data(project):
    rows = [{"prompt": f"{n}*{n}=", "answer": n * n} for n in range(5)]
    project.write("hard.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    options = "rollout.prompts_per_step=4", "data.shuffle=false"
    options += ("rollout={workers: 1, max_staleness: 1}",)
    mix = "data.train=[{path: rows.jsonl, weight: 1}, {path: hard.jsonl, weight: 3}]"
    trunk = project.train(*options, mix, output="trunk")
    assert [s["row"] for s in trunk.samples[::4]] == [12, 0, 13, 14, 15, 1, 16, 12]
    for line in trunk.metrics:
        hard = [s["reward"] for s in of_step(trunk.samples, line["step"]) if "*" in s["prompt"]]
        assert line["sources/hard/reward"] == pytest.approx(sum(hard) / 12)
        assert (line["sources/rows/share"], line["sources/hard/share"]) == (0.25, 0.75)
    other = project.train(*options, mix.replace("3", "2"), output="trunk", status=2)
    assert "data.train is" in other.stderr

    run = project.train(*options, "data.train=hard.jsonl", "steps=3", "--from", "trunk")
    assert [(s["group"], s["row"]) for s in run.samples[::4]] == [(8, 0), (9, 1), (10, 2), (11, 3)]
    assert (run.column("epoch"), run.column("dropped_rows")) == ([0.8], [0])
