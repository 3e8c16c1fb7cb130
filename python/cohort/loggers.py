"""A process that tails a run's metrics.jsonl and samples.jsonl, and sends each step to one logger:
TensorBoard, W&B or MLflow. If the logger fails, training goes on without it."""

import contextlib
import importlib.util
import json
import os
import re
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cohort.errors import InputError, describe, how_to_install
from cohort.lifetime import ProcessGroupGuard, leave_signals_to_the_supervisor
from cohort.secrets import without_secrets

COLUMNS = ["step", "prompt", "completion", "reward", "advantage"]
MAX_FAILURES_IN_A_ROW = 20

Line = dict[str, Any]


@dataclass
class Run:
    """The run to log. `first_step` is the first step of this launch, which may be a resume."""

    folder: Path
    first_step: int
    project: str
    name: str

    def settings(self) -> Any:
        import yaml

        return without_secrets(yaml.safe_load((self.folder / "config.yaml").read_text()))

    def saved_id(self, logger: str) -> str | None:
        """Returns the id that `logger` gave this run in an earlier launch, if any."""
        file = self.folder / "logs" / f"{logger}.id"
        return file.read_text().strip() or None if file.exists() else None

    def save_id(self, logger: str, run_id: str) -> None:
        (self.folder / "logs" / f"{logger}.id").write_text(run_id)


class TensorBoard:
    def __init__(self, run: Run) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(run.folder / "tensorboard"))
        # This hides the steps that an earlier launch took after its last checkpoint.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(
            self._event(wall_time=time.time(), step=run.first_step, session_log=start)
        )

    def log(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: Run) -> None:
        import wandb

        self._table = wandb.Table
        self._run = wandb.init(
            project=run.project,
            name=run.name,
            id=run.saved_id("wandb"),
            resume="allow",
            dir=os.environ.get("WANDB_DIR", run.folder.resolve()),
        )
        run.save_id("wandb", self._run.id)
        self._run.config.update(run.settings(), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back on a resume

    def log(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        rows = [[sample[column] for column in COLUMNS] for sample in samples]
        table = {"completions": self._table(columns=COLUMNS, data=rows)} if rows else {}
        self._run.log({"step": step, **metrics, **table})

    def close(self) -> None:
        self._run.finish()


class MLflow:
    def __init__(self, run: Run) -> None:
        import mlflow

        self._mlflow = mlflow
        mlflow.set_experiment(run.project)
        earlier = run.saved_id("mlflow")
        run.save_id("mlflow", mlflow.start_run(earlier, run_name=run.name).info.run_id)
        if earlier is None:  # a parameter cannot change
            mlflow.log_params(_flatten(run.settings()))

    def log(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        self._mlflow.log_metrics({_mlflow_name(n): value for n, value in metrics.items()}, step)
        if samples:
            # Writes the same file as log_table, which would also list it in a tag that soon
            # overflows.
            rows = [[sample[column] for column in COLUMNS] for sample in samples]
            self._mlflow.log_dict(
                {"columns": COLUMNS, "data": rows}, f"completions/step_{step}.json"
            )

    def close(self) -> None:
        self._mlflow.end_run()


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:250]


def _flatten(value: Any, name: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {_mlflow_name(name): str(value)[:5000]}
    parts = (_flatten(item, f"{name}.{key}".lstrip(".")) for key, item in value.items())
    return {key: text for part in parts for key, text in part.items()}


class JsonlTail:
    """Reads a growing JSONL file whose lines are ordered by step."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self, first_step: int, last_step: float = float("inf")) -> list[Line]:
        """Returns the unread, complete lines from `first_step` to `last_step`, inclusive."""
        lines = []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while (text := file.readline()).endswith(b"\n"):
                line = json.loads(text)
                if line["step"] > last_step:
                    break
                self._offset += len(text)
                if line["step"] >= first_step:
                    lines.append(line)
        return lines


def require_packages(loggers: list[str]) -> None:
    """Before a run starts, which would otherwise go on without them."""
    for name in loggers:
        if not importlib.util.find_spec(name):
            raise InputError(f"log.to has {name}, which is not installed; {how_to_install(name)}.")


def follow(name: str, run: Run, end_file: Path) -> None:
    """Sends new steps to the logger `name` until the run creates `end_file`."""
    kinds = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
    logger: Any = kinds[name](run)
    metrics, samples = (JsonlTail(run.folder / f"{file}.jsonl") for file in ("metrics", "samples"))
    failures = 0
    has_ended = False
    while not has_ended:  # the supervisor bounds this wait: the process dies with it
        time.sleep(0.1)
        has_ended = end_file.exists()
        for line in metrics.read_new(run.first_step):
            step = line.pop("step")
            numbers = {key: value for key, value in line.items() if value is not None}
            try:
                logger.log(step, numbers, samples.read_new(step, step))
                failures = 0
            except Exception:
                traceback.print_exc()
                if (failures := failures + 1) == MAX_FAILURES_IN_A_ROW or has_ended:
                    raise
    logger.close()


def main() -> None:
    _, name, folder, first_step, project, run_name, end_file = sys.argv
    del sys.argv[1:]
    leave_signals_to_the_supervisor()
    ProcessGroupGuard(os.getpid())
    with open(os.dup(2), "w") as terminal, open(f"{folder}/logs/{name}.log", "a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        print(f"Logging from step {first_step}")
        try:
            follow(name, Run(Path(folder), int(first_step), project, run_name), Path(end_file))
        except Exception as error:
            traceback.print_exc()
            with contextlib.suppress(OSError):
                terminal.write(
                    f"Warning: the run goes on without its {name} logger ({describe(error)}).\n"
                )


if __name__ == "__main__":
    main()
