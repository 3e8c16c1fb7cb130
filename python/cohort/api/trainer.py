"""GRPOTrainer, which takes TRL's arguments and makes an ordinary run of them."""

import collections
import contextlib
import json
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import (
    DefaultFlowCallback,
    PrinterCallback,
    ProgressCallback,
    TrainerControl,
    TrainerState,
    set_seed,
    trainer_pt_utils,
)
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput, speed_metrics

from cohort import publishing
from cohort.api import functions, images, launch, link, refusals
from cohort.api.arguments import TRAINER_ATTRIBUTES, Conversion
from cohort.api.config import GRPOConfig
from cohort.api.inputs import Inputs
from cohort.api.loop import Loop
from cohort.api.rows import ServedRows
from cohort.api.runs import Run, overrides_of
from cohort.api.script import Script
from cohort.api.training import Training, finder_of
from cohort.api.weights import Weights


class BaseTrainer:
    """What GRPOTrainer inherits. A subclass may skip that class, by `super(GRPOTrainer, self)`."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Any] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        compute_loss_func: Any = None,
    ) -> None:
        model = str(model) if isinstance(model, Path) else model
        name: str = model if isinstance(model, str) else model.name_or_path
        if isinstance(model, str) and Path(model, "config.yaml").exists():  # a run or a checkpoint
            model = link.run(["model", Path(model).absolute()])
        self.args = args = args or GRPOConfig(f"{name.rpartition('/')[2]}-GRPO")
        if not hasattr(args, "num_generations"):
            raise ValueError("args must be a GRPOConfig.")
        set_seed(args.seed)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.reward_funcs = _as_list(reward_funcs)
        self.reward_processing_classes = _as_list(reward_processing_classes)
        self.tools, self.environment_factory = list(tools or []), environment_factory
        self.optimizer, self.lr_scheduler = optimizers
        self.rollout_func, self.compute_loss_func = rollout_func, compute_loss_func
        self.run = Run(Path(args.output_dir).absolute())
        self.hub_model_id: str | None = args.hub_model_id
        self.accelerator = launch.Copies()
        self.state = TrainerState(
            is_local_process_zero=self.is_local_process_zero(),
            is_world_process_zero=self.is_world_process_zero(),
        )
        self.control = TrainerControl()
        self._metrics: dict[str, dict[str, list[float]]] = {
            mode: collections.defaultdict(list) for mode in ("train", "eval")
        }
        self._training: Training | None = None
        self._is_evaluating = False
        loading = args.model_init_kwargs or {}
        if quantization_config and "quantization_config" in loading:
            raise ValueError("quantization_config is in model_init_kwargs too. Give it once.")
        loading = {"quantization_config": quantization_config} | loading
        self._weights = Weights(model, processing_class, loading, args.use_cpu)
        lora_refusals = refusals.of_lora_config(peft_config) if peft_config else []
        if peft_config and not lora_refusals:
            self._weights.add_adapter(peft_config)
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback], self.model, self.processing_class, None, None
        )
        if launch.rank() == 0:
            loggers = get_reporting_integration_callbacks(args.report_to)
            progress = PrinterCallback if args.disable_tqdm else ProgressCallback
            for callback in [*loggers, *(callbacks or []), progress]:
                self.add_callback(callback)

        if ignored := self._convert(lora_refusals).ignored:
            names = ", ".join(ignored)
            self.accelerator.print(
                f"cohort has its own back end, and ignores {names}.", file=sys.stderr
            )
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.control = self.callback_handler.on_init_end(args, self.state, self.control)

    def __getattr__(self, name: str) -> Any:
        """TRL copies some arguments to its trainer, such as `beta`. Here they stay in `args`."""
        if name not in TRAINER_ATTRIBUTES:
            raise AttributeError(f"cohort's GRPOTrainer has no attribute {name!r}")
        return getattr(self.args, TRAINER_ATTRIBUTES[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TRAINER_ATTRIBUTES and hasattr(self, "callback_handler"):
            setattr(self.args, TRAINER_ATTRIBUTES[name], value)
        else:
            super().__setattr__(name, value)

    @property
    def model(self) -> Any:
        return self._weights.model

    @model.setter
    def model(self, model: Any) -> None:
        if model is not self.model:
            self._weights.replace(model)
            self.callback_handler.model = model

    @property
    def processing_class(self) -> Any:
        return self._weights.processing_class

    @processing_class.setter
    def processing_class(self, tokenizer: Any) -> None:
        self._weights.processing_class = self.callback_handler.processing_class = tokenizer

    def add_callback(self, callback: Any) -> None:
        if launch.rank() == 0:
            self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.pop_callback(callback)

    def is_world_process_zero(self) -> bool:
        return launch.rank() == 0

    def is_local_process_zero(self) -> bool:
        return launch.local_rank() == 0

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> Any:
        """Trains, and returns a TrainOutput. An interrupt saves the last finished step. Without
        `resume_from_checkpoint`, a run that is in `args.output_dir` is set aside."""
        with self._weights.off_the_gpu():
            result = launch.on_first(lambda: self._train(resume_from_checkpoint))
            if launch.rank() > 0:
                self._weights.take(finder_of(Path(result["model"])))
                self.state.global_step = result["step"]
        if self.args.push_to_hub:
            self.push_to_hub()
        return TrainOutput(result["step"], result["metrics"]["train_loss"], result["metrics"])

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Scores the model as it is now on `eval_dataset`, or else on the trainer's own."""
        own, name = self.eval_dataset, eval_dataset if isinstance(eval_dataset, str) else None
        dataset = own[name] if name else own if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError("An evaluation needs an eval_dataset.")
        metrics: dict[str, Any] = {}
        if isinstance(dataset, Mapping):
            for key, rows in dataset.items():
                part = key if eval_dataset is None else rows
                metrics |= self.evaluate(part, metric_key_prefix=f"{metric_key_prefix}_{key}")
            return metrics
        rows, began = ServedRows(dataset, is_held_out=True, source=name), time.time()
        with self._evaluating():
            if self._loop:
                scores = self._loop.evaluate(rows, is_recorded=bool(name) or dataset is own)
            else:
                with self._weights.off_the_gpu():
                    scores = launch.on_first(lambda: self._evaluate_alone(rows))
            for key, value in scores.items():
                if (
                    key.startswith("eval/")
                    and value is not None
                    and not key.startswith(f"eval/{name}/")
                ):
                    metrics[f"{metric_key_prefix}_{key[5:]}"] = value
                    self._metrics["eval"][key[5:]].append(value)  # which TRL logs under eval_ alone
            size = self._convert().eval_prompts_per_call
            calls = math.ceil(scores["eval/rows"] / size)
            for _ in range(calls):
                self.control = self.callback_handler.on_prediction_step(
                    self.args, self.state, self.control
                )
            metrics |= speed_metrics(metric_key_prefix, began, scores["eval/rows"], calls)
            self.log(metrics)
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, metrics
            )
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def save_model(
        self, output_dir: str | Path | None = None, _internal_call: bool = False
    ) -> None:
        """Writes the model or the adapter, with its tokenizer, for transformers or PEFT."""
        if launch.rank() == 0:
            self._weights.save(Path(output_dir or self.args.output_dir))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._loop:
            raise RuntimeError(
                "Only a run that is training has a checkpoint to save. Use save_model."
            )
        self.create_model_card()
        self._loop.save()
        if type(self).save_model is not GRPOTrainer.save_model:  # which may add files of its own
            self.save_model(f"{self.args.output_dir}/checkpoint-{self.state.global_step}", True)
        if self.args.push_to_hub and self.args.hub_strategy == "every_save":
            self.push_to_hub(f"Training in progress, step {self.state.global_step}")

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        if launch.rank() == 0:
            name = model_name or self._hub_name.rpartition("/")[2]
            card = publishing.model_card(name, self._weights.name, dataset_name, _as_list(tags))
            (self.run.path / "README.md").write_text(card)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model and a card to `args.hub_model_id`, and nothing else of the run. Without
        `blocking` it waits all the same, and returns a finished Future."""
        if launch.rank() > 0:
            return None
        args = self.args
        self.callback_handler.on_push_begin(args, self.state, self.control)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.run.path) as folder:
            self.save_model(folder, _internal_call=True)
            self.create_model_card(**card)
            shutil.copy(self.run.path / "README.md", folder)
            self.hub_model_id, commit = publishing.upload(
                Path(folder),
                self._hub_name,
                commit_message,
                args.hub_private_repo if private is None else private,
                token or args.hub_token,
                revision or args.hub_revision,
            )
        finished: Future[Any] = Future()
        finished.set_result(commit)
        return commit if blocking else finished

    log_metrics = trainer_pt_utils.log_metrics
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state

    def end(self) -> None:
        """There is nothing to end, as the run's processes have gone when `train` returns."""

    @property
    def _hub_name(self) -> str:
        return str(self.args.hub_model_id or self.run.path.name)

    @property
    def _loop(self) -> Loop | None:
        return self._training.loop if self._training else None

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False

    def _convert(self, more_refusals: Sequence[str] = ()) -> Conversion:
        """Reads the arguments as they are now, since scripts change them between calls."""
        data = self.train_dataset
        if isinstance(data, Mapping):
            raise ValueError('train_dataset must be one split, such as dataset["train"].')
        conversion = Conversion(self.args, len(data) if hasattr(data, "__len__") else None)
        conversion.add_balancing_loss(self._weights.base.config.get_text_config())
        if self.tools or self.environment_factory:
            conversion.add_tools()
        weights = self._weights
        has_images = any(images.reads_images(weights, each) for each in (data, self.eval_dataset))
        if has_images or self.tools or self.environment_factory:
            conversion.settings |= images.processor_settings(weights)
        if template := getattr(weights.processing_class, "chat_template", None):
            weights.tokenizer.chat_template = template  # a processor has one of its own
        lines = [*conversion.refusals, *more_refusals, *refusals.of_trainer(self, GRPOTrainer)]
        if lines := lines + refusals.of_model(self._weights, conversion):
            raise ValueError("\n  ".join(["cohort cannot honour these arguments:", *lines]))
        return conversion

    def _command(self, name: str, conversion: Conversion, settings: dict[str, Any]) -> list[str]:
        own = getattr(self.args, "cohort", None) or {}
        return [name, *overrides_of(conversion.settings, {"output": self.run.path}, settings, own)]

    def _train(self, checkpoint: str | Path | bool | None) -> dict[str, Any]:
        args = self.args
        if images.reads_images(self._weights, self.train_dataset):
            images.refuse_trained_tower(self._weights)
        self._training = Training(self, self._weights, checkpoint)
        if args.push_to_hub:  # a bad token must not wait for the end of training
            publishing.open_repository(self._hub_name, args.hub_private_repo, args.hub_token)
        return self._training.run()

    def _evaluate_alone(self, rows: ServedRows) -> dict[str, Any]:
        conversion, script = self._convert(), Script(is_trls=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.run.path) as scratch:
            settings = {"model": Inputs(self._weights, Path(scratch)).new_model()}
            settings |= functions.settings_of(self, script)
            settings["data"] = {"eval": script.add_rows("eval_rows", rows)}
            command = self._command("eval", conversion, settings)
            output = link.run(
                command, script=script, options=conversion.caller_options(leads=False)
            )
        return dict(json.loads(output))


class GRPOTrainer(BaseTrainer):
    """TRL's GRPOTrainer, on cohort. `args.output_dir` becomes the run's folder, which `run` reads.

    The training is in other processes. Rewards, tools, environments, rows, callbacks and any
    `compute_loss_func` run here, and `model` fetches the trained weights when something uses them.
    """

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        mode, prefix = ("eval", "eval_") if self._is_evaluating else ("train", "")
        logs |= {prefix + name: sum(v) / len(v) for name, v in self._metrics[mode].items() if v}
        self._metrics[mode].clear()
        super().log(logs, start_time)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]
