"""Checkpoints: what a resume repeats, what it refuses, and what a failure leaves."""

import os
import random
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from oracles import assert_close
from runs import HYBRID, REWARDS, Run, finish, wait_until
from tiny_models import edit_json, make_model


@pytest.mark.long
def test_a_resume_at_an_epochs_end_keeps_the_earlier_model_and_prunes(project):
    whole = project.train("steps=7", "checkpoint={every: 2, keep: all}", output="whole")
    assert whole.checkpoints == [2, 4, 6, 7]
    first = project.train("steps=4", "checkpoint.every=2")
    assert first.metrics[-1]["epoch"] == 1
    fourth = (first.folder / "model" / "model.safetensors").read_bytes()
    run = project.train("steps=7", "checkpoint.every=2")
    run.assert_repeats(whole)
    assert sorted(os.listdir(run.folder / "checkpoints")) == ["step_6", "step_7"]
    assert (run.folder / "model.old-1" / "model.safetensors").read_bytes() == fourth

    project.run("export", "whole/checkpoints/step_4", "fourth")
    assert (project.folder / "fourth" / "model.safetensors").read_bytes() == fourth
    assert "exists already" in project.run("export", "whole", "fourth", status=2)[1]
    shutil.rmtree(run.folder / "checkpoints" / "step_7")  # model/ must follow such a step back
    project.train("steps=6").assert_repeats(project.train("steps=6", output="six"))
    project.run("export", "whole", "exact", "--merge")
    for name, value in load_file(project.folder / "exact" / "model.safetensors").items():
        assert torch.equal(value.flatten(), whole.state(7)[f"master/{name}"])


def test_a_checkpoint_moves_between_meshes(project):
    options = ["precision.mode=fp32", "optimizer.eps=1e-4"]  # which does not magnify rounding
    whole = project.train(*options, "steps=5", output="whole")
    for step, mesh in enumerate([HYBRID, "learner.ranks=1", HYBRID, "learner.ranks=3", HYBRID], 1):
        run = project.train(*options, mesh, f"steps={step}")
    assert run.column("reward") == whole.column("reward")
    assert_close(run.state(5), whole.state(5), atol=1e-5)  # the weights move by 3e-3


def test_a_resume_with_auto_keeps_activation_checkpointing(project):
    def recomputes(steps, asked):
        run = project.train(f"steps={steps}", f"learner.activation_checkpointing={asked}")
        config = yaml.safe_load((run.folder / "config.yaml").read_text())
        return config["learner"]["activation_checkpointing"]

    asked = "auto", "true", "auto", "false"
    assert [recomputes(*each) for each in enumerate(asked, 1)] == [False, True, True, False]


def test_what_a_resume_cannot_honour_is_refused_by_name(project):
    run = project.train()
    before = run.metrics
    make_model(project.folder / "other", initializer_range=0.1)
    make_model(project.folder / "retuned", rms_norm_eps=0.1)
    (make_model(project.folder / "reworded") / "chat_template.jinja").write_text("other")
    project.write("other.jsonl", '{"prompt": "a"}')
    for override, cause in [
        ("optimizer.learning_rate=0.5", "optimizer.learning_rate is 0.5, but the run in"),
        ("precision.mode=fp32", "precision.mode"),
        ("rewards.0.function=rewards.py:constant", "rewards.0.function"),
        ("rewards.1.function=rewards.py:constant", "number of rewards"),
        ("steps=1", "steps is 1"),
        ("model.path=other", "model.path holds other weights"),
        ("model.path=retuned", "other settings"),
        ("model.path=reworded", "another tokenizer"),
        ("data.train=other.jsonl", "data.train holds or yields other rows"),
    ]:
        assert cause in project.train(override, status=2).stderr
    assert "has finished its 2 steps" in project.train().stderr
    assert run.metrics == before

    project.write("rewards.py", REWARDS + "# edited")
    shutil.move(project.folder / "rows.jsonl", project.folder / "moved.jsonl")
    assert "has changed since step 2" in project.train("steps=3", "data.train=moved.jsonl").stderr
    shutil.rmtree(run.folder / "checkpoints")
    assert "without checkpoints" in project.train("steps=3", status=2).stderr


STOPPING_REWARD = """
import os, pathlib, time
def spread(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and "STOP" in os.environ:
        pathlib.Path("reached").touch()
        eval(os.environ["STOP"])
    return [sum(ids) % 17 / 17 for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("stop", "number", "status"),
    [
        ("time.sleep(1000)", signal.SIGINT, 130),
        ("1 / 0", None, 1),
        pytest.param("os._exit(3)", None, 1, marks=pytest.mark.long),
    ],
)
def test_a_signal_or_a_failed_reward_saves_the_last_finished_step(
    project, baseline, stop, number, status
):
    project.write("rewards.py", STOPPING_REWARD)
    whole = baseline("steps=4")
    project.environment["STOP"] = stop
    process = project.start_training("steps=4")
    wait_until((project.folder / "reached").exists)
    if number:
        process.send_signal(number)
    assert "Step 2 is saved" in finish(process, status)[1]
    del project.environment["STOP"]
    project.train("steps=4").assert_repeats(whole)


@pytest.mark.long
@pytest.mark.processes
def test_sigterm_to_every_process_saves_without_waiting_for_the_learner(project):
    project.write("rewards.py", STOPPING_REWARD)
    options = ["learner={ranks: 2, micro_batch_tokens: 1}"]
    options.append("rollout={prompts_per_step: 1, num_generations: 200}")
    whole = project.train(*options, "steps=2", output="whole")
    project.environment["STOP"] = "None"
    process = project.start_training(*options, "steps=9")
    wait_until((project.folder / "reached").exists)
    time.sleep(whole.metrics[1]["time/learn"] / 8)
    supervisor = psutil.Process(process.pid)
    for member in [supervisor, *supervisor.children(recursive=True)]:
        member.terminate()
    finish(process, 143)
    run = Run(project.folder / "out")
    assert run.checkpoints == [2]
    log = run.log("rank-0") + run.log("rank-1")
    assert (log.count("sampled group"), log.count("trained")) == (3, 4)
    assert_close(run.state(2), whole.state(2), atol=0)


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.long)])
def test_kill_9_at_random_moments(project, kills):
    chance = random.Random(kills)
    options = ["checkpoint.every=1", "learner.ranks=2"]
    run = Run(project.folder / "out")

    def is_saving():
        return any(run.folder.glob("checkpoints/.partial/saving_*"))

    def config_written_at():
        try:
            return (run.folder / "config.yaml").stat().st_mtime_ns
        except FileNotFoundError:  # also while a run without a checkpoint is set aside
            return 0

    newest = kills_during_saves = 0
    for kill in range(kills):
        written = config_written_at()
        process = project.start_training(*options, "steps=100000")
        if kill % 3 == 2:  # while it starts, and rolls the folder back
            if kill % 6 == 2:
                wait_until(lambda: config_written_at() > written)  # noqa: B023
            else:
                time.sleep(chance.uniform(0, 2))
        else:
            assert process.stderr.readline().startswith(("Training", "Resuming", "The earlier"))
            time.sleep(chance.uniform(0, 0.2))
        if kill % 6 < 2:
            deadline = time.monotonic() + 60
            while not is_saving():
                assert time.monotonic() < deadline
        newest = max([newest, *run.checkpoints])
        process.kill()
        finish(process, -signal.SIGKILL)
        kills_during_saves += is_saving()
        assert max(run.checkpoints, default=0) >= newest
        assert run.column("step") == list(range(1, len(run.metrics) + 1))
    assert kills_during_saves > 0
    steps = f"steps={newest + 5}"
    project.train(*options, steps).assert_repeats(project.train(*options, steps, output="whole"))


@pytest.mark.long
def test_a_full_disk_harms_no_earlier_checkpoint(project, baseline):
    whole = baseline("steps=4")
    run = project.train("steps=2", "checkpoint.keep=1")
    limit = (run.folder / "checkpoints" / "step_2" / "shard_0.safetensors").stat().st_size // 2
    process = project.start_training(
        "steps=4",
        "checkpoint.keep=1",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    stderr = finish(process, 1)[1]
    assert stderr.count("shard_0.safetensors. Is the disk full?") == 5
    assert stderr.endswith("The checkpoint of step 2 stands.\n")
    assert os.listdir(run.folder / "checkpoints") == ["step_2"]
    project.train("steps=4").assert_repeats(whole)


@pytest.mark.parametrize("damage", ["flip", pytest.param("cut", marks=pytest.mark.long)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_resumes(project, baseline, damage):
    whole = baseline("steps=4")
    run = project.train("steps=3", "checkpoint.every=1")
    newest = run.folder / "checkpoints" / "step_3"
    for file in [path for path in newest.rglob("*") if path.is_file()]:
        good = file.read_bytes()
        at = good.index(b'"cursor": 9') + 10 if file.name == "manifest.json" else len(good) - 2
        flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        file.write_bytes(flipped if damage == "flip" else good[: len(good) // 2])
        assert f"{file} is damaged" in project.train("steps=4", status=2).stderr
        file.write_bytes(good)
    edit_json(newest / "manifest.json", format_version=2)
    assert "format version 2" in project.run("export", newest, "exported", status=2)[1]
    newest.rename(project.folder / "damaged")
    project.train("steps=4").assert_repeats(whole)
