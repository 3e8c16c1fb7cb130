"""The curves as the real TensorBoard, MLflow and W&B read them."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tensorboard_curve(run):
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    return {event.step: event.value for event in events.Scalars("reward")}


def wandb_history(file):
    from wandb.proto import wandb_internal_pb2
    from wandb.sdk.internal.datastore import DataStore

    store = DataStore()
    store.open_for_scan(str(file))
    for data in iter(store.scan_data, None):
        if items := wandb_internal_pb2.Record.FromString(data).history.item:
            yield {
                "/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items
            }


def test_a_logger_that_fails_stops_neither_the_run_nor_the_others(project):
    project.write("site/wandb.py", "def init(**_): raise OSError('no network')\nTable = None")
    project.write("site/mlflow.py", "import os; os._exit(1)")
    project.environment["PYTHONPATH"] += f":{project.folder}/site"
    run = project.train("log.to=[tensorboard, wandb, mlflow]")
    assert "goes on without its wandb logger (OSError: no network)" in run.stderr
    assert "tensorboard" not in run.stderr
    assert "the mlflow logger exited with status 1" in run.stderr
    assert tensorboard_curve(run) == pytest.approx(dict(enumerate(run.column("reward"), 1)))


@pytest.mark.long
def test_a_logger_that_is_not_installed_is_refused_with_its_extra(project):
    project.write("site/sitecustomize.py", "import sys; sys.modules['wandb'] = None")
    project.environment = {"PYTHONPATH": f"{project.folder}/site"}
    assert "cohort's extra [wandb]" in project.refusal("log.to=[wandb]")


@pytest.mark.long
def test_a_resume_goes_on_in_the_same_run_of_each_logger(project):
    from mlflow import MlflowClient  # here, as it takes seconds

    store = f"file:{project.folder}/mlruns"
    project.environment |= {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": store}
    project.environment |= {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for steps in (2, 4):
        run = project.train(
            f"steps={steps}", "log={to: [tensorboard, wandb, mlflow], project: sums}"
        )
        assert "Warning" not in run.stderr
    rewards = dict(enumerate(run.column("reward"), 1))
    assert tensorboard_curve(run) == pytest.approx(rewards)

    client = MlflowClient(store)
    [only] = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
    assert {
        m.step: m.value for m in client.get_metric_history(only.info.run_id, "reward")
    } == rewards
    assert "mlflow.loggedArtifacts" not in only.data.tags  # which would grow with every step
    [table] = project.folder.glob("mlruns/*/*/artifacts/completions/step_4.json")
    assert json.loads(table.read_text())["data"][-1][2] == run.samples[-1]["completion"]

    files = sorted(run.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert {
        line["step"]: line["reward"] for file in files for line in wandb_history(file)
    } == rewards
    assert len(list(run.folder.glob("wandb/offline-run-*/files/media/table/completions*"))) == 4
