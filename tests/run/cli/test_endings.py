"""Whatever ends a run, its last finite weights are saved, and the advice in its message works."""

import json
import random
import re
import resource
import signal
import time

import psutil
import pytest
import torch

from runs import Run, children_of, finish, read_lines, sample_of, wait_until
from tiny_models import load_model, make_model

REWARD = """
import os, pathlib, time
def spread(completion_ids, trainer_state, held_out=None):
    phase = "evaluating" if held_out else "scoring"
    while (phase, trainer_state.global_step) == (os.environ.get("GATE"), 2):
        if pathlib.Path("gate").exists() or (held_out and held_out[0] < 3):
            break
        pathlib.Path("at-gate").touch()
        time.sleep(0.01)
    return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


def write_rows(project, name, prompts, **columns):
    project.write(name, "".join(json.dumps({"prompt": p, **columns}) + "\n" for p in prompts))


def start_gated(project, *options, phase="scoring"):
    """The run waits in its third step, or in the evaluation before it, for the file `gate`."""
    project.write("rewards.py", REWARD)
    project.environment["GATE"] = phase
    for name in ("gate", "at-gate"):
        (project.folder / name).unlink(missing_ok=True)
    process = project.start_training(*options)
    wait_until((project.folder / "at-gate").exists)
    return process


@pytest.mark.long
@pytest.mark.parametrize(
    ("phase", "placement"),
    sample_of(
        [
            (phase, placement)
            for phase in ("sampling", "evaluating")
            for placement in ("learner.ranks=1", "learner.ranks=2", "rollout.workers=1")
        ],
        0,
        always=[("sampling", "learner.ranks=2")],
    ),
)
def test_a_sampler_without_room(project, phase, placement):
    make_model(project.folder / "m", max_position_embeddings=5000)
    long = "a" * 4000
    write_rows(project, "rows.jsonl", ["a", "b", long if phase == "sampling" else "c"])
    options = ["model.path=m", "data.shuffle=false", "rollout.prompts_per_step=1", placement]
    if phase == "evaluating":  # which a resume does not begin with
        project.train(*options, "steps=1")
        write_rows(project, "eval.jsonl", [long])
        options += ["data.eval=eval.jsonl", "eval.every=2"]
    fraction = 1000 * 128 / psutil.virtual_memory().available  # a token's keys take 128 bytes
    run = project.train(*options, "steps=3", f"rollout.memory_fraction={fraction:.15f}", status=1)
    assert "Step 2 is saved" in run.stderr and "Raise rollout.memory_fraction" in run.stderr
    assert run.checkpoints[-1] == 2
    assert project.train(*options, "steps=3").column("step") == [1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 1])
def test_a_rank_out_of_memory_in_training(project, ranks):
    make_model(project.folder / "m", intermediate_size=8192)
    write_rows(project, "rows.jsonl", ["a"] * 16 + ["b" * 400] * 8)
    options = ["model.path=m", "steps=3", "data.shuffle=false", f"learner.ranks={ranks}"]
    options.append("rollout={workers: 1, prompts_per_step: 8, max_completion_length: 2}")

    def train_in_little_memory(advice, status):
        process = start_gated(project, *options, advice)
        rank = children_of(process)[f"rank-{ranks - 1}"]
        rank.rlimit(resource.RLIMIT_DATA, (rank.memory_info().data + (160 << 20),) * 2)
        project.write("gate", "")
        return finish(process, status)[1]

    stderr = train_in_little_memory("learner.micro_batch_tokens=8192", 1)
    assert "Step 2 is saved" in stderr and "lower learner.micro_batch_tokens" in stderr
    assert "after step 2" in train_in_little_memory("learner.micro_batch_tokens=420", 0)


@pytest.mark.parametrize(
    ("phase", "delay_s"),
    sample_of(
        [("scoring", 0), ("evaluating", 0), *(("scoring", n / 100) for n in range(1, 9))],
        0,
        always=[("evaluating", 0)],
    ),
)
def test_a_lost_text_worker_is_replaced_by_one_with_the_same_code(project, phase, delay_s):
    project.write("eval.jsonl", "".join(f'{{"prompt": "a", "held_out": {n}}}\n' for n in (1, 2, 3)))
    options = ["data.eval=eval.jsonl", "eval.every=2", "checkpoint.every=3", "learner.ranks=2"]
    options.append(f"steps={60 if delay_s else 3}")
    process = start_gated(project, *options, phase=phase)
    text_worker = children_of(process)["text-worker"]
    project.write("rewards.py", "broken(")
    if delay_s:  # to meet any phase
        project.write("gate", "")
    time.sleep(delay_s * random.Random(delay_s).uniform(1, 5) or 0.3)
    text_worker.kill()
    project.write("gate", "")
    assert "A new one takes its place" in finish(process)[1]

    project.write("rewards.py", REWARD)
    run, whole = Run(project.folder / "out"), project.train(*options, output="whole")
    assert run.samples == whole.samples
    ours, theirs = (read_lines(each.folder / "eval_samples.jsonl") for each in (run, whole))
    assert ours == theirs
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.long
def test_a_text_worker_that_cannot_be_replaced_ends_the_run_with_a_save(project):
    project.write(
        "dying.py",
        "import os\ndef advantage(rewards, step):\n    return rewards if step < 2 else os._exit(3)",
    )
    run = project.train("grpo.advantage=dying.py:advantage", status=1)
    assert run.stderr.count("A new one takes its place") == 2 and "Step 1 is saved" in run.stderr


@pytest.mark.long
def test_a_new_text_worker_does_not_go_on_with_other_rows(project):
    process = start_gated(project, "steps=3")
    write_rows(project, "rows.jsonl", ["other"])
    children_of(process)["text-worker"].kill()
    stderr = finish(process, 1)[1]
    assert "finds other data" in stderr and "Step 2 is saved" in stderr


UNSTABLE = [
    "precision={mode: fp16-mixed, loss_scale: 1}",
    "optimizer={learning_rate: 1}",
    "checkpoint.keep=1",
]


@pytest.mark.parametrize(
    ("every", "placement"),
    sample_of(
        [
            (every, placement)
            for every in (1, 2)
            for placement in (
                "learner.ranks=2",
                "rollout.workers=1",
                "rollout={workers: 1, max_staleness: 2}",
            )
        ],
        0,
        always=[(1, "rollout.workers=1")],
    ),
)
def test_weights_that_are_not_finite(project, every, placement):
    # Past 2 / learning_rate, decay makes the weights grow even once the gradients have died out.
    options = [*UNSTABLE, "optimizer.warmup_steps=40", "optimizer.weight_decay=3", placement]
    run = project.train(*options, "steps=100", f"checkpoint.every={every}", status=1)
    version = int(re.search(r"not finite.* They are those of step (\d+)\.", run.stderr)[1])
    assert run.checkpoints[-1] == (version - 1) // every * every
    assert "resumes" not in run.stderr and not (run.folder / "model").exists()

    finite = re.search(r"The last checkpoint with finite weights is (\S+)\. ", run.stderr)[1]
    project.run("export", finite, "finite")
    assert load_model(project.folder / "finite")(torch.arange(20)[None]).logits.isfinite().all()
    project.train("model.path=finite", "optimizer.learning_rate=1e-6", "--fresh")


def test_a_last_step_that_is_not_finite_is_no_finished_model(project):
    make_model(
        project.folder / "m", hidden_size=256, intermediate_size=1024, initializer_range=0.02
    )
    run = project.train(*UNSTABLE, "model.path=m", "steps=1", status=1)
    assert "They are those of step 1. A new run needs a lower optimizer" in run.stderr
    assert not run.checkpoints and not (run.folder / "model").exists()


@pytest.mark.long
def test_a_second_ctrl_c_gives_up_a_save_that_hangs(project):
    process = start_gated(project, "steps=9")
    children_of(process)["rank-0"].suspend()
    for _ in range(2):
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        time.sleep(1.2)
    finish(process, 130, timeout_s=5)


@pytest.mark.long
@pytest.mark.processes
def test_a_stop_of_the_whole_job_is_no_fault(project):
    options = ["steps=4", "timeout_s=4", "heartbeat_timeout_s=2", "rewards.0.timeout_s=3"]
    process = start_gated(project, *options, "rollout.workers=1", "learner.ranks=2")
    job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in reversed(job):
        member.suspend()
    time.sleep(5)
    project.write("gate", "")
    for member in job:
        member.resume()
    assert "takes its place" not in finish(process)[1]
    assert Run(project.folder / "out").column("reward_failures") == [0] * 4
