"""Runs the workload in TRL, and writes each step's speed as cohort's metrics.jsonl does.

Usage: trl_trainer.py ROWS OUTPUT STEPS bf16|fp32
"""

import json
import sys
from pathlib import Path
from time import monotonic
from typing import Any

import workload
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

COMPLETIONS = workload.PROMPTS_PER_STEP * workload.NUM_GENERATIONS
MICRO_BATCH = 8


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path) -> None:
        self._file = file
        self._began = self._seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds = monotonic() - self._began

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if length := logs.get("completions/mean_length"):
            speed = length * COMPLETIONS / self._seconds
            with self._file.open("a") as file:
                print(json.dumps({"tokens_per_second": speed}), file=file)


def main(rows: str, output: str, steps: str, precision: str) -> None:
    config = GRPOConfig(
        output_dir=output,
        max_steps=int(steps),
        model_init_kwargs={"dtype": "float32"},
        bf16=precision == "bf16",
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=COMPLETIONS // MICRO_BATCH,
        num_generations=workload.NUM_GENERATIONS,
        max_completion_length=workload.MAX_COMPLETION_LENGTH,
        learning_rate=workload.LEARNING_RATE,
        shuffle_dataset=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        workload.MODEL,
        reward_funcs=workload.reward,
        args=config,
        train_dataset=Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines()))),
        callbacks=[Stopwatch(Path(output) / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
