"""Follows a run's files, keeps a TrainerState, and calls transformers' callbacks.

Steps here are TRL's: optimizer updates. A run writes one line for each batch, which may have
several, so an event that falls inside a batch comes at its end.
"""

import json
import math
import statistics
from collections.abc import Collection
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from cohort.api.arguments import Conversion
from cohort.api.runs import Run
from cohort.api.weights import Weights

# The weights and the gradients are in other processes.
UNSUPPORTED_EVENTS = "on_pre_optimizer_step", "on_optimizer_step", "on_substep_end"
# Of several steps between two logs, these are the last one's. The others are means.
TOTALS = "epoch num_tokens learning_rate updates skipped_updates dropped_rows".split()


def unsupported_events_of(callback: Any) -> list[str]:
    return [
        event
        for event in UNSUPPORTED_EVENTS
        if getattr(type(callback), event, None) not in (None, getattr(TrainerCallback, event))
    ]


def as_trl_names(metrics: dict[str, Any], prefix: str, datasets: Collection[str]) -> dict[str, Any]:
    """An evaluation's metrics, such as eval_reward, and eval_NAME_reward for each of `datasets`."""
    renamed = {}
    for name, value in metrics.items():
        source, _, rest = name.removeprefix("eval/").partition("/")
        if name.startswith("eval/") and value is not None:
            name = f"{source}_{rest}" if source in datasets else name.removeprefix("eval/")
            renamed[f"{prefix}_{name}"] = value
    return renamed


class Callbacks:
    def __init__(self, args: Any, weights: Weights) -> None:
        self.all: list[Any] = []
        self.state = TrainerState(is_local_process_zero=True, is_world_process_zero=True)
        self.control = TrainerControl()
        self.eval_datasets: Collection[str] = ()
        self._args, self._weights = args, weights
        self._is_replaying = False

    def call(self, event: str, **more: Any) -> None:
        absent = ("model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
        more |= dict.fromkeys(absent) | {"processing_class": self._weights.tokenizer}
        for callback in [] if self._is_replaying else self.all:
            result = getattr(callback, event)(self._args, self.state, self.control, **more)
            self.control = result or self.control

    def begin(self, run: Run, conversion: Conversion, resumed_step: int) -> None:
        """Starts the state anew, with the history of a resumed run's first `resumed_step` steps."""
        args = self._args
        self._run, self._conversion = run, conversion
        self._log_every = conversion.interval(args.logging_strategy, args.logging_steps)
        self.control = TrainerControl()
        self.state = TrainerState(
            max_steps=conversion.updates,
            logging_steps=self._log_every,
            num_train_epochs=math.ceil(conversion.updates / conversion.updates_per_epoch),
            train_batch_size=args.per_device_train_batch_size,
        )
        self._unlogged: list[dict[str, Any]] = []
        self._bytes_read, self._saved_step = 0, resumed_step
        if resumed_step:
            self._is_replaying = True
            self._read_lines(up_to_step=resumed_step)
            self._is_replaying = False
        self.call("on_train_begin")
        self.call("on_epoch_begin")
        self.call("on_step_begin")

    def follow(self) -> bool:
        """Calls the callbacks for what the run has written. Returns whether it should go on."""
        self._read_lines()
        if (saved_step := self._run.saved_step) > self._saved_step:
            self._saved_step = saved_step
            self.control.should_save = False
            self.call("on_save")
        control = self.control
        if control.should_epoch_stop:
            raise ValueError("An epoch cannot end early. A callback can set should_training_stop.")
        return not (control.should_training_stop or control.should_save or control.should_evaluate)

    def log(self, logs: dict[str, Any]) -> None:
        logs = logs | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control.should_log = False
        self.call("on_log", logs=logs)

    def report_evaluation(self, metrics: dict[str, Any]) -> None:
        self.log(metrics)
        if name := self._args.metric_for_best_model:
            value = metrics[name if name.startswith("eval_") else f"eval_{name}"]
            best = min if self._args.greater_is_better is False else max
            is_first = self.state.best_metric is None
            new_best = value if is_first else best(self.state.best_metric, value)
        self.control.should_evaluate = False
        self.call("on_evaluate", metrics=metrics)
        if name:  # only now, since EarlyStoppingCallback compares with the best before
            self.state.best_metric = new_best

    def _read_lines(self, up_to_step: float = math.inf) -> None:
        with (self._run.path / "metrics.jsonl").open("rb") as file:
            file.seek(self._bytes_read)
            for text in file:
                if not text.endswith(b"\n") or (line := json.loads(text))["step"] > up_to_step:
                    return
                self._bytes_read += len(text)
                self._take(line)

    def _take(self, line: dict[str, Any]) -> None:
        state, conversion = self.state, self._conversion
        before = state.global_step
        self._weights.training_step = line["step"]
        state.global_step = line.get("updates", 0) + line.get("skipped_updates", 0)
        state.epoch = state.global_step / conversion.updates_per_epoch

        def has_passed(every: int) -> bool:
            return every > 0 and state.global_step // every > before // every

        if line["step"] > 0:
            state.num_input_tokens_seen = line["num_tokens"]
            self._unlogged.append(line)
            self.call("on_step_end")
            is_first = before == 0 and self._args.logging_first_step
            if has_passed(self._log_every) or is_first or self.control.should_log:
                self._log_steps()
        metrics = as_trl_names(line, "eval", self.eval_datasets)
        if metrics and (line["step"] > 0 or self._args.eval_on_start):
            self.report_evaluation(metrics)
        if line["step"] == 0:
            return
        goes_on = state.global_step < state.max_steps and not self.control.should_training_stop
        if has_passed(conversion.updates_per_epoch) or not goes_on:
            self.call("on_epoch_end")
            if goes_on:
                self.call("on_epoch_begin")
        if goes_on:
            self.call("on_step_begin")

    def _log_steps(self) -> None:
        lines, self._unlogged = self._unlogged, []
        logs = {}
        for name in dict.fromkeys(name for line in lines for name in line):
            values = [line[name] for line in lines if line.get(name) is not None]
            if values and name != "step" and not name.startswith("eval/"):
                logs[name] = values[-1] if name in TOTALS else statistics.fmean(values)
        self.log(logs)
