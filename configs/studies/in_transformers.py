"""Scores in transformers what the export study trained, as it is and after each way to bf16.

Usage: in_transformers.py FOLDER
"""

import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from cohort.user_code import load_function, seed_user_code

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = Path(__file__).resolve().parents[2] / "examples/orders.py"
ROWS, ROWS_PER_BATCH = 128, 32
SEED = 1000  # no run trained on this seed's rows


def exact_matches(model: Any) -> float:
    seed_user_code(SEED)
    torch.manual_seed(SEED)
    rows, exact = load_function(f"{TASK}:rows")(), load_function(f"{TASK}:exact")
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    scores = []
    for _ in range(ROWS // ROWS_PER_BATCH):
        batch = list(islice(rows, ROWS_PER_BATCH))
        chats = [[{"role": "user", "content": row["prompt"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=32, do_sample=True, top_k=0)
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.size(1) :], skip_special_tokens=True)
        scores += exact([[{"content": text}] for text in texts], [row["order"] for row in batch])
    return float(sum(scores) / ROWS)


def main(folder: Path) -> None:
    def load(path: str | Path, dtype: torch.dtype = torch.bfloat16) -> Any:
        return AutoModelForCausalLM.from_pretrained(path, dtype=dtype)

    def adapted(dtype: torch.dtype) -> Any:
        return PeftModel.from_pretrained(load(BASE, dtype), folder / "lora/seed=0/model")

    models: dict[str, Callable[[], Any]] = {
        "Untrained": lambda: load(BASE),
        "All weights, in fp32": lambda: load(folder / "whole/seed=0/model", torch.float32),
        "All weights, cast to bf16": lambda: load(folder / "whole/seed=0/model"),
        "All weights, exported in bf16": lambda: load(folder / "whole-bf16"),
        "LoRA, unmerged in fp32": lambda: adapted(torch.float32),
        "LoRA, merged into bf16 by PEFT": lambda: adapted(torch.bfloat16).merge_and_unload(),
        "LoRA, exported in bf16": lambda: load(folder / "lora-bf16"),
    }
    for name, model in models.items():
        print(f"{name}: {exact_matches(model()):.0%} exact matches", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
