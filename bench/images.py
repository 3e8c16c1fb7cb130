"""Times a step of configs/images.yaml in cohort, and in a tuned TRL whose tower is frozen too."""

import itertools
import random
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import yaml
from measure import COHORT, HERE, TUNED_MALLOC, line, measure

CONFIG = HERE.parent / "configs/images.yaml"
STEPS = {"cohort": 4, "TRL": 1}


def spread(completion_ids: list[list[int]], **_: object) -> list[float]:
    """It differs within every group, so that no work is skipped."""
    return [float(index) for index in range(len(completion_ids))]


def train_in_trl(output: Path) -> None:
    from datasets import Dataset
    from transformers import AutoProcessor
    from trl import GRPOTrainer
    from trl_trainer import Stopwatch, tuned_config

    config = yaml.safe_load(CONFIG.read_text())
    rollout, model = config["rollout"], config["model"]["path"]
    prompts, size = rollout["prompts_per_step"], rollout["num_generations"]
    random.seed(0)
    rows = runpy.run_path(str(HERE.parent / "examples/shapes.py"))["rows"]()
    chats = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
        for row in itertools.islice(rows, prompts * STEPS["TRL"])
    ]
    settings = {
        "max_steps": STEPS["TRL"],
        "max_completion_length": rollout["max_completion_length"],
    }
    trainer = GRPOTrainer(
        model,
        spread,
        tuned_config(output, "fp32", 8, prompts, size, **settings),
        Dataset.from_list(chats),
        processing_class=AutoProcessor.from_pretrained(model, **config["data"]["processor_kwargs"]),
        callbacks=[Stopwatch(output / "metrics.jsonl", prompts * size)],
    )
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad &= "text_model." in name or "lm_head." in name
    trainer.train()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "cohort"), Path(scratch, "trl")
        settings = (
            f"output={ours}",
            f"steps={STEPS['cohort']}",
            "data.eval=null",
            "eval.max_rows=null",
        )
        reward = f"rewards=[{{function: '{__file__}:spread'}}]"
        results = {
            "cohort": measure([COHORT, "train", CONFIG, *settings, reward], ours),
            "TRL, fp32": measure([sys.executable, __file__, theirs], theirs, **TUNED_MALLOC),
        }
    print(line("Trainer", "Seconds per step", "Peak GiB"), "|---|---|---|", sep="\n")
    for name, result in results.items():
        seconds = statistics.median(step["step_time"] for step in result.metrics)
        print(line(name, f"{seconds:.1f}", f"{result.memory:.2f}"))


if __name__ == "__main__":
    train_in_trl(Path(sys.argv[1])) if sys.argv[1:] else main()
