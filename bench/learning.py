"""Times cohort and TRL from the command to a held-out score, on the quickstart's task.

The score is of sampled completions. That of greedy ones jumps to about the target in one step and
then hovers, so chance would decide when it gets there.

Usage: learning.py [FOLDER RATE PRECISION]; with arguments, it is TRL's side.
"""

import itertools
import json
import math
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import limit
import workload
from measure import COHORT, HERE, SHARED_VARIABLES, TUNED_MALLOC, line, read_lines

TARGET, SCORE = 0.8, "eval/rewards/exact/mean"
RATES = [4e-5, 8e-5, 2e-5]  # the likeliest first, since slower runs are stopped
HELD_OUT, EVAL_EVERY, MAX_STEPS, LENGTH = 32, 2, 60, 32
TIMEOUT_S = 1800
ORDERS = runpy.run_path(str(HERE.parent / "examples/orders.py"))


def write_rows(folder: Path) -> None:
    random.seed(0)
    rows = list({row["prompt"]: row for row in ORDERS["rows"]()}.values())
    for name, part in {"held_out": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def train_in_trl(folder: Path, rate: float, precision: str) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOTrainer
    from trl_trainer import tuned_config

    train, held_out = (
        [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read_lines(file)]
        for file in (folder / "train.jsonl", folder / "held_out.jsonl")
    )

    class Evaluation(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, _args: Any, state: Any, _control: Any, **parts: Any) -> None:
            if state.global_step % EVAL_EVERY:
                return
            tokenizer, model = parts["processing_class"], parts["model"]
            inputs = tokenizer.apply_chat_template(
                [row["prompt"] for row in held_out],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            )
            ids = model.generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=LENGTH, use_cache=True
            )
            texts = tokenizer.batch_decode(
                ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
            scores = ORDERS["exact"](
                [[{"content": text}] for text in texts], [row["order"] for row in held_out]
            )
            with (folder / "run/metrics.jsonl").open("a") as file:
                score = sum(scores) / len(scores)
                print(json.dumps({"step": state.global_step, SCORE: score}), file=file)

    def as_reward(name: str) -> Any:
        return lambda completions, order, **_: ORDERS[name](completions, order)

    config = tuned_config(
        folder / "run",
        precision,
        max_steps=MAX_STEPS,
        max_completion_length=LENGTH,
        learning_rate=rate,
        lr_scheduler_type="constant",
    )
    GRPOTrainer(
        workload.MODEL,
        reward_funcs=[as_reward("exact"), as_reward("part_marks")],
        args=config,
        train_dataset=Dataset.from_list(train),
        callbacks=[Evaluation()],
    ).train()


def command_of(trainer: str, folder: Path, rate: float) -> list[str | Path]:
    if trainer != "cohort":
        return [sys.executable, __file__, folder, str(rate), trainer.split()[-1]]
    return [
        *(COHORT, "train", HERE.parent / "configs/quickstart.yaml", f"output={folder}/run"),
        *(f"data.train={folder}/train.jsonl", f"data.eval={folder}/held_out.jsonl"),
        *(f"steps={MAX_STEPS}", f"eval.every={EVAL_EVERY}", f"optimizer.learning_rate={rate}"),
        *("eval.temperature=1", "data.shuffle=false"),
    ]


def time_to_target(trainer: str, rate: float, seconds: float) -> tuple[float, int]:
    """Returns the seconds, which are infinite if the given ones pass first, and the steps."""
    variables = os.environ | SHARED_VARIABLES | ({} if trainer == "cohort" else TUNED_MALLOC)
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(folder := Path(scratch))
        file, scores, began = folder / "run/metrics.jsonl", [{"step": 0}], time.monotonic()
        command = command_of(trainer, folder, rate)
        with subprocess.Popen(command, env=variables, stdout=sys.stderr) as process:
            try:
                while process.poll() is None and time.monotonic() - began < seconds:
                    time.sleep(0.1)
                    scores = (read_lines(file) if file.exists() else []) or scores
                    if scores[-1].get(SCORE, 0) >= TARGET:
                        return time.monotonic() - began, scores[-1]["step"]
                if process.returncode:
                    sys.exit(f"{trainer} failed with status {process.returncode}.")
                return math.inf, scores[-1]["step"]
            finally:
                process.kill()


def main() -> None:
    """A run is stopped once it is slower than its trainer's best so far."""
    workload.model_folder()
    trainers = ["cohort", *(f"TRL in {precision}" for precision in reversed(limit.precisions()))]
    best = {"cohort": TIMEOUT_S, "TRL": float(TIMEOUT_S)}
    print(limit.cpu_name(), "", line("Trainer", "Rate", "Seconds", "Steps"), sep="\n")
    print("|---" * 4 + "|")
    for rate, trainer in itertools.product(RATES, trainers):
        name = trainer.split()[0]
        seconds, steps = time_to_target(trainer, rate, best[name])
        best[name] = min(best[name], seconds)
        shown = f"{seconds:.1f}" if math.isfinite(seconds) else "stopped"
        print(line(trainer, rate, shown, steps), flush=True)
    if max(best.values()) < TIMEOUT_S:
        print(f"\ncohort is {best['TRL'] / best['cohort']:.1f} times sooner.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train_in_trl(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
    else:
        main()
