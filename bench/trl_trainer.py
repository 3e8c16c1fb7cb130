"""Runs the workload in TRL, and writes each step's speed as cohort's metrics.jsonl does.

Usage: trl_trainer.py ROWS OUTPUT STEPS bf16|fp32 COMPLETION_LENGTH MICRO_BATCH PROMPTS MODEL RANK
       nf4|none trl|cohort

With `cohort`, it runs under cohort's trainer, with TRL's default of gradient checkpointing.
"""

import importlib
import json
import sys
from pathlib import Path
from time import monotonic, time
from typing import Any

import workload
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, TrainerCallback


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path, completions: int) -> None:
        self._file, self._completions = file, completions
        self._began = self._seconds = self._first_token = 0.0

    def on_forward(self, *_: Any) -> None:
        self._first_token = self._first_token or time()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds = monotonic() - self._began

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if length := logs.get("completions/mean_length"):
            speed = length * self._completions / self._seconds
            with self._file.open("a") as file:
                times = {"step_time": self._seconds, "first_token": self._first_token}
                print(json.dumps({"tokens_per_second": speed} | times), file=file)


def tuned_config(
    output: Path,
    precision: str,
    micro_batch: int = 8,
    prompts: int = workload.PROMPTS_PER_STEP,
    generations: int = workload.NUM_GENERATIONS,
    library: str = "trl",
    **settings: Any,
) -> Any:
    return importlib.import_module(library).GRPOConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": "float32"},
        bf16=precision == "bf16",
        gradient_checkpointing=library != "trl",
        router_aux_loss_coef=0.0,  # as in cohort's configs
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=prompts * generations // micro_batch,
        num_generations=generations,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"shuffle_dataset": False} | settings,
    )


def main(
    rows: str,
    output: str,
    steps: str,
    precision: str,
    length: str,
    micro_batch: str,
    prompts: str,
    model: str,
    lora_rank: str,
    quantization: str,
    library: str,
) -> None:
    completions = int(prompts) * workload.NUM_GENERATIONS
    config = tuned_config(
        Path(output, "run"),
        precision,
        int(micro_batch),
        int(prompts),
        library=library,
        max_steps=int(steps),
        max_completion_length=int(length),
        learning_rate=workload.LEARNING_RATE,
    )
    adapter = LoraConfig(r=int(lora_rank), target_modules="all-linear") if int(lora_rank) else None
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stopwatch = Stopwatch(Path(output) / "metrics.jsonl", completions)
    trainer = importlib.import_module(library).GRPOTrainer(
        model,
        reward_funcs=workload.reward,
        args=config,
        train_dataset=Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines()))),
        callbacks=[stopwatch],
        peft_config=adapter,
        quantization_config=nf4 if quantization == "nf4" else None,
    )
    if library == "trl":
        trainer.model.get_output_embeddings().register_forward_hook(stopwatch.on_forward)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
