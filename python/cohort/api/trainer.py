"""GRPOTrainer, which takes TRL's arguments and makes an ordinary run of them."""

import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import yaml
from transformers import PrinterCallback, ProgressCallback, set_seed
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput

from cohort import publishing
from cohort.api import launch, program
from cohort.api.arguments import Conversion
from cohort.api.callbacks import Callbacks, as_trl_names, unsupported_events_of
from cohort.api.config import GRPOConfig
from cohort.api.inputs import Inputs, called_as_in_trl, distinct, name_of
from cohort.api.runs import Run, as_yaml
from cohort.api.weights import Weights
from cohort.rewards.function import TRL_ARGUMENTS
from cohort.user_code import parameters_of

# A subclass that defines one of these expects the training loop to call it.
TRL_HOOKS = """compute_loss training_step prediction_step create_optimizer create_scheduler
get_train_dataloader log _compute_loss _prepare_inputs _generate _generate_single_turn
_generate_and_score_completions _calculate_rewards _get_train_sampler _save_checkpoint
_get_per_token_logps_and_entropies""".split()
STEP_LINE = r"step \d+/\d+  .* left"
COMPLETION_LINE = r"  \| .*"


class GRPOTrainer:
    """TRL's GRPOTrainer, on cohort. `args.output_dir` becomes the run's folder, which `run` reads.

    The training is in other processes. So reward functions, tools and environments are copies, and
    a model that is passed as an object gets its trained weights when `train` ends.
    """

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
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        model = str(model) if isinstance(model, Path) else model
        name: str = model if isinstance(model, str) else model.name_or_path
        if isinstance(model, str) and Path(model, "config.yaml").exists():  # a run or a checkpoint
            model = program.run(["model", Path(model).absolute()])
        self.args = args = args or GRPOConfig(f"{name.rpartition('/')[2]}-GRPO")
        if not hasattr(args, "num_generations"):
            raise ValueError("args must be a GRPOConfig.")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.reward_funcs = _as_list(reward_funcs)
        self.run = Run(Path(args.output_dir).absolute())
        self.hub_model_id: str | None = args.hub_model_id
        self.accelerator = SimpleNamespace(
            is_main_process=launch.rank() == 0,
            is_local_main_process=launch.local_rank() == 0,
            num_processes=launch.world_size(),
            process_index=launch.rank(),
            print=print if launch.rank() == 0 else lambda *_, **__: None,
            wait_for_everyone=lambda: launch.on_first(lambda: None),
        )
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        revision = (args.model_init_kwargs or {}).get("revision")
        self._weights = Weights(model, tokenizer, revision, self.run)
        self._reward_tokenizers = _as_list(reward_processing_classes)
        self._peft_config, self._tools = peft_config, list(tools or [])
        self._environment_factory = environment_factory
        self._callbacks = Callbacks(args, self._weights)
        if launch.rank() == 0:
            loggers = get_reporting_integration_callbacks(args.report_to)
            progress = PrinterCallback if args.disable_tqdm else ProgressCallback
            for callback in [*loggers, *(callbacks or []), progress]:
                self.add_callback(callback)

        conversion = self._convert()
        if any(optimizers):
            conversion.refuse("optimizers", "AdamW runs in other processes; set it up in args")
        if quantization_config or getattr(model, "is_quantized", False):
            conversion.refuse("quantization_config", "pass a 16-bit model, with peft_config")
        if rollout_func:
            conversion.refuse(
                "rollout_func", 'write an agent, and name it in cohort={"rollout.agent": ...}'
            )
        _raise_refusals(conversion)
        if conversion.ignored:
            names = ", ".join(conversion.ignored)
            self.accelerator.print(
                f"cohort has its own back end, and ignores {names}.", file=sys.stderr
            )
        set_seed(args.seed)
        self._callbacks.call("on_init_end")

    @property
    def state(self) -> Any:
        return self._callbacks.state

    @property
    def control(self) -> Any:
        return self._callbacks.control

    @property
    def model(self) -> Any:
        """The model as transformers or PEFT has it. One given by name is loaded now, in fp32."""
        return self._weights.load()

    @property
    def processing_class(self) -> Any:
        return self._weights.load_tokenizer()

    def add_callback(self, callback: Any) -> None:
        self._callbacks.all.append(callback() if isinstance(callback, type) else callback)

    def remove_callback(self, callback: Any) -> None:
        self._callbacks.all = [c for c in self._callbacks.all if callback not in (c, type(c))]

    def is_world_process_zero(self) -> bool:
        return launch.rank() == 0

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> Any:
        """Trains, and returns a TrainOutput. An interrupt saves the last finished step.

        With `resume_from_checkpoint`, the run in `args.output_dir` goes on from its newest
        checkpoint. Without it, a run that is there is set aside.
        """
        with self._weights.off_the_gpu():
            result = launch.on_first(lambda: self._train(resume_from_checkpoint))
            self._weights.take(Path(result["model"]), self.args.bf16)
        self.state.global_step = result["step"]
        if self.args.push_to_hub:
            self.push_to_hub()
        return TrainOutput(result["step"], result["metrics"]["train_loss"], result["metrics"])

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Scores the model as it is now on `eval_dataset`, or else on the trainer's own."""
        if self._weights.training_step is not None:  # from a callback, in the first process alone
            return self._evaluate(eval_dataset, metric_key_prefix)
        with self._weights.off_the_gpu():
            return launch.on_first(lambda: self._evaluate(eval_dataset, metric_key_prefix))

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes the model or the adapter, with its tokenizer, for transformers or PEFT."""
        if launch.rank() == 0:
            self._weights.save(Path(output_dir or self.args.output_dir))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        if launch.rank() == 0:
            card = publishing.model_card(
                model_name or self.run.path.name, self._weights.name, dataset_name, _as_list(tags)
            )
            self.run.path.mkdir(parents=True, exist_ok=True)
            (self.run.path / "README.md").write_text(card)

    def push_to_hub(self, commit_message: str = "End of training", **card: Any) -> Any:
        """Uploads the model and a card to `args.hub_model_id`, and nothing else of the run."""
        if launch.rank() > 0:
            return None
        folder = Inputs(self.run.path).new_folder("upload")
        try:
            self.save_model(folder)
            self.create_model_card(**card)
            shutil.copy(self.run.path / "README.md", folder)
            self.hub_model_id, commit = publishing.upload(
                folder,
                self._hub_name,
                commit_message,
                self.args.hub_private_repo,
                self.args.hub_token,
                self.args.hub_revision,
            )
        finally:
            shutil.rmtree(folder)
        return commit

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        lines = (f"  {name} = {value}" for name, value in sorted(metrics.items()))
        self.accelerator.print(f"***** {split} metrics *****", *lines, sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        if launch.rank() == 0:
            (self.run.path / f"{split}_results.json").write_text(json.dumps(metrics, indent=2))

    def save_state(self) -> None:
        if launch.rank() == 0:
            self.state.save_to_json(self.run.path / "trainer_state.json")

    def end(self) -> None:
        """There is nothing to end, as the run's processes have gone when `train` returns."""

    @property
    def _hub_name(self) -> str:
        return str(self.args.hub_model_id or self.run.path.name)

    def _convert(self) -> Conversion:
        """Reads the arguments as they are now, since scripts change them between calls."""
        args, data = self.args, self.train_dataset
        if isinstance(data, Mapping):
            raise ValueError('train_dataset must be one split, such as dataset["train"].')
        conversion = Conversion(args, len(data) if hasattr(data, "__len__") else None)
        for reward in self.reward_funcs:
            if problem := _problem_with(reward, getattr(data, "column_names", None)):
                conversion.refuse("reward_funcs", problem)
        if self._peft_config:
            conversion.add_lora(self._peft_config)
        if self._tools or self._environment_factory:
            conversion.add_tools()
        if isinstance(self._environment_factory, Mapping):
            conversion.refuse("environment_factory", "give one class, whose reset picks the task")
        if args.reward_weights and len(args.reward_weights) != len(self.reward_funcs):
            conversion.refuse("reward_weights", "it needs one weight for each of reward_funcs")
        if conversion.settings["eval.every"] and self.eval_dataset is None:
            conversion.refuse("eval_strategy", "it needs an eval_dataset")
        for hook in TRL_HOOKS:
            if hasattr(type(self), hook):
                conversion.refuse(
                    f"{type(self).__name__}.{hook}",
                    "the training loop is not Python's, so it would never be called",
                )
        for callback in self._callbacks.all:
            for event in unsupported_events_of(callback):
                conversion.refuse(f"{type(callback).__name__}.{event}", "use on_step_end")
        if reason := launch.refusal():
            conversion.refusals.append(reason)
        return conversion

    def _command(
        self,
        name: str,
        inputs: Inputs,
        conversion: Conversion,
        model: dict[str, Any],
        rewards: list[dict[str, Any]],
        data: dict[str, Any],
    ) -> list[str]:
        """Writes the functions and a config, and returns the program's arguments."""
        functions: dict[str, Any] = {f"tool_{i}": tool for i, tool in enumerate(self._tools)}
        if self._environment_factory:
            functions["environment"] = self._environment_factory
        labels = {key: name_of(function) for key, function in functions.items()}
        for index, (item, reward) in enumerate(zip(rewards, self.reward_funcs, strict=True)):
            if "model" not in item:
                functions[f"reward_{index}"] = called_as_in_trl(reward)
                labels[f"reward_{index}"] = item["name"]
        file = inputs.functions(functions, labels)
        for index, item in enumerate(rewards):
            if "model" not in item:
                item["function"] = f"{file}:reward_{index}"
        settings = conversion.settings | {
            "output": self.run.path,
            "rewards": rewards,
            "rollout.tools": [f"{file}:{key}" for key in functions if key.startswith("tool_")],
            "rollout.environment": f"{file}:environment" if self._environment_factory else None,
            **{f"model.{key}": value for key, value in model.items()},
            **{f"data.{key}": value for key, value in data.items()},
        }
        config = inputs.folder / "config.yaml"
        config.write_text(as_yaml(settings), encoding="utf-8")
        own = getattr(self.args, "cohort", None) or {}
        return [name, str(config), *(f"{key}={as_yaml(value)}" for key, value in own.items())]

    def _reward_items(self, inputs: Inputs, stored: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """The config's items for the rewards, but for the functions' references. `stored` are
        those of a run that is resumed."""
        items = []
        for index, reward in enumerate(self.reward_funcs):
            item: dict[str, Any] = {"weight": (self.args.reward_weights or {index: 1})[index]}
            if isinstance(reward, (str, torch.nn.Module)):
                name = reward if isinstance(reward, str) else reward.name_or_path
                tokenizer = dict(enumerate(self._reward_tokenizers)).get(index)
                earlier = stored[index]["model"] if index < len(stored) else None
                on_gpu = torch.cuda.device_count() > 0 and not self.args.use_cpu
                item |= {
                    "model": earlier or inputs.model(reward, tokenizer)["path"],
                    "device": "cuda" if on_gpu else "cpu",
                    "kwargs": {"chat_template_kwargs": self.args.chat_template_kwargs},
                }
                items.append(item | {"name": name.rpartition("/")[2] or "model"})
            else:
                items.append(item | {"name": name_of(reward)})
        names = distinct([item["name"] for item in items])
        return [item | {"name": name} for item, name in zip(items, names, strict=True)]

    def _eval_sources(self, inputs: Inputs, dataset: Any) -> list[str]:
        self._callbacks.eval_datasets = [*dataset] if isinstance(dataset, Mapping) else ()
        if not isinstance(dataset, Mapping):
            return [inputs.rows(dataset)]
        return [
            inputs.rows([{"data_source": name} | row for row in rows])
            for name, rows in dataset.items()
        ]

    def _train(self, resume_from_checkpoint: str | Path | bool | None) -> dict[str, Any]:
        conversion, callbacks, began = self._convert(), self._callbacks, time.monotonic()
        _raise_refusals(conversion)
        if self.args.push_to_hub:  # a bad token must not wait for the end of training
            publishing.open_repository(
                self._hub_name, self.args.hub_private_repo, self.args.hub_token
            )
        inputs = Inputs(self.run.path)
        resumed_step = self._step_to_resume(resume_from_checkpoint)
        if resumed_step:  # the run has its own copies of objects, which may have been trained since
            file = self.run.path / f"checkpoints/step_{resumed_step}/config.yaml"
            stored = yaml.safe_load(file.read_bytes())
            model = {key: stored["model"][key] for key in ("path", "revision", "base")}
            rewards = self._reward_items(inputs, stored.get("rewards", []))
        else:
            model = self._weights.as_settings(inputs, outlives_run=True)
            rewards = self._reward_items(inputs)
        data: dict[str, Any] = {"train": self._train_source(inputs, conversion)}
        if conversion.settings["eval.every"]:
            data["eval"] = self._eval_sources(inputs, self.eval_dataset)
        command = self._command("train", inputs, conversion, model, rewards, data)

        self._weights.training_step = resumed_step
        try:
            callbacks.begin(self.run, conversion, resumed_step)
            self._run_to_the_end(command, is_new=not resumed_step)
            losses = [line["loss"] for line in self.run.metrics if line.get("loss") is not None]
            metrics = {
                "train_runtime": time.monotonic() - began,
                "train_loss": statistics.fmean(losses or [0]),
            }
            callbacks.log(metrics)
            callbacks.call("on_train_end")
        except BaseException:
            if self._weights.training_step and self.run.saved_step:  # for a save_model that follows
                self._weights.take(self._weights.newest_of_run(), self.args.bf16)
            raise
        finally:
            self._weights.training_step = None
        folder = self._weights.newest_of_run()
        return {"model": str(folder), "step": self.state.global_step, "metrics": metrics}

    def _run_to_the_end(self, command: list[str], is_new: bool) -> None:
        """A callback that asks for a save or an evaluation gets it by a stop and a resume."""
        while True:
            arguments = [*command, *["--fresh"] * is_new]
            launch.start_on_other_machines(arguments)
            hidden = STEP_LINE if self.args.log_completions else f"{STEP_LINE}|{COMPLETION_LINE}"
            output = program.run(
                arguments,
                self._callbacks.follow,
                launch.environment(),
                re.compile(hidden).fullmatch,
            )
            is_new, self.control.should_save = False, False
            if self.control.should_evaluate:
                self._evaluate(None, "eval")
            if output is not None or self.control.should_training_stop:
                return

    def _train_source(self, inputs: Inputs, conversion: Conversion) -> str | None:
        data = self.train_dataset
        if data is None:
            return None
        if not hasattr(data, "__len__") and self.args.shuffle_dataset and hasattr(data, "shuffle"):
            data = data.shuffle(seed=self.args.seed)
        steps = -(-conversion.updates // conversion.updates_per_step)
        return inputs.rows(data, steps * conversion.settings["rollout.prompts_per_step"])

    def _step_to_resume(self, checkpoint: str | Path | bool | None) -> int:
        if not checkpoint:
            return 0
        step = self.run.saved_step
        if step == 0:
            raise ValueError(f"There is no checkpoint in {self.run.path} to resume from.")
        newest = self.run.path / f"checkpoints/step_{step}"
        if checkpoint is not True and Path(checkpoint).resolve() not in (
            self.run.path.resolve(),
            newest.resolve(),
        ):
            raise ValueError(
                f"A run resumes from the newest checkpoint in its output_dir, which is {newest}. "
                "To go back to an earlier one, move the later ones away."
            )
        return step

    def _evaluate(self, dataset: Any, prefix: str) -> dict[str, Any]:
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise ValueError("An evaluation needs an eval_dataset.")
        with tempfile.TemporaryDirectory(dir=Inputs(self.run.path).folder) as scratch:
            inputs = Inputs(Path(scratch))
            model, rewards = self._weights.as_settings(inputs), self._reward_items(inputs)
            data = {"eval": self._eval_sources(inputs, dataset)}
            output = program.run(
                self._command("eval", inputs, self._convert(), model, rewards, data)
            )
        metrics = as_trl_names(json.loads(output or ""), prefix, self._callbacks.eval_datasets)
        self._callbacks.report_evaluation(metrics)
        return metrics


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _problem_with(reward: Any, columns: list[str] | None) -> str | None:
    if isinstance(reward, (str, torch.nn.Module)):
        return None
    if not callable(reward):
        return f"{reward!r:.40} is neither a function nor a model"
    for name, parameter in parameters_of(reward).items() if columns else []:
        is_required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        if is_required and name not in (*TRL_ARGUMENTS, "environments", *(columns or [])):
            return f"{name_of(reward)} needs {name}, but the columns are {columns}"
    return None


def _raise_refusals(conversion: Conversion) -> None:
    if conversion.refusals:
        raise ValueError(
            "\n  ".join(["cohort cannot honour these arguments:", *conversion.refusals])
        )
