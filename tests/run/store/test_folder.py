"""What people do to a run's folder, before the run and during it."""

import shutil
import signal

import pytest

from runs import GATED_REWARD, Run, finish, wait_until


def disturb_second_step(project, disturb, status=0):
    project.write("rewards.py", GATED_REWARD)
    process = project.start_training("steps=3", "checkpoint.every=1", "log.to=[tensorboard]")
    wait_until(
        lambda: Run(project.folder / "out").checkpoints and (project.folder / "at-gate").exists()
    )
    disturb(project.folder / "out")
    project.write("gate", "")
    return finish(process, status)


def test_it_is_renamed_without_its_checkpoints_and_another_takes_its_name(project):
    def disturb(folder):
        shutil.rmtree(folder / "checkpoints")
        folder.rename(project.folder / "renamed")
        (folder / "checkpoints/.partial").mkdir(parents=True)

    stdout, stderr = disturb_second_step(project, disturb)
    run = Run(project.folder / "renamed")
    assert f"The model is in {run.folder}/model" in stdout and "Warning" not in stderr
    assert run.checkpoints == [2, 3] and run.column("step") == [1, 2, 3]
    assert [path.name for path in (project.folder / "out").rglob("*")] == [
        "checkpoints",
        ".partial",
    ]


def test_a_signal_saves_a_step_again_whose_checkpoint_was_deleted(project):
    def disturb(folder):
        shutil.rmtree(folder / "checkpoints")
        project.processes[-1].send_signal(signal.SIGTERM)
        wait_until(lambda: project.processes[-1].poll())

    assert "Step 1 is saved" in disturb_second_step(project, disturb, 143)[1]
    assert Run(project.folder / "out").checkpoints == [1]


@pytest.mark.long
def test_it_is_deleted_and_another_takes_its_name(project):
    def disturb(folder):
        shutil.rmtree(folder)
        folder.mkdir()

    assert "has been deleted" in disturb_second_step(project, disturb, 1)[1].splitlines()[-1]
    assert not list((project.folder / "out").iterdir())


def test_a_jobs_files_stay_and_checkpoints_alone_resume(project):
    log = project.write("out/job.log", "starting")
    project.write("out/logs/slurm.out", "")
    run = project.train()
    for path in run.folder.iterdir():
        if path.name not in ("checkpoints", "job.log"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "after step 2" in project.train("steps=3").stderr
    assert project.train("steps=1", "--fresh").checkpoints == [1]
    assert Run(project.folder / "out.old-1").checkpoints == [2, 3]
    assert log.read_text() == "starting"
