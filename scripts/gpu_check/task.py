"""Random models, with prompts and a reward. A prompt is digits, and digit d is token d + 1."""

import json
import os
import random
import string
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import families

TINY = {"initializer_range": 0.1, "vocab_size": 64}  # large, so that a fault shows in the logits
SPARE_ROWS = 5  # of the head, which have no token, as in real models


def spread(completion_ids: list[list[int]]) -> list[float]:
    """It differs inside every group, so that no work can be skipped.

    If GPU_CHECK_GATE names a file, the first call makes that file and waits until it is removed.
    """
    if (gate := os.environ.pop("GPU_CHECK_GATE", None)) is not None:
        Path(gate).touch()
        deadline = time.monotonic() + 30
        while Path(gate).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    return [float(sum(ids) % 1009) for ids in completion_ids]


def make_prompts(tokens: int) -> list[str]:
    chance = random.Random(0)
    return ["".join(chance.choices(string.digits, k=tokens)) for _ in range(256)]


def make_model(family: str, shape: Mapping[str, float], device: str) -> Any:
    """Returns a model in fp32, with weights that bf16 can hold."""
    import torch  # not at the top, since the rewards' processes load this file

    with torch.device(device):
        model = families.make(
            family, {**shape, "bos_token_id": None, "eos_token_id": 0}, takes_all_experts=True
        )
    for parameter in model.parameters():  # but not RoPE's frequencies
        parameter.data = parameter.data.bfloat16().float()
    return model


def write(folder: Path, model: Any, prompt_tokens: int) -> None:
    """Writes the model, its tokenizer and rows.jsonl."""
    from transformers import logging

    logging.disable_progress_bar()
    model.save_pretrained(folder)
    write_tokenizer(folder, model.config.get_text_config().vocab_size)
    write_rows(folder, prompt_tokens)


def write_tokenizer(folder: Path, head_rows: int) -> None:
    from transformers import Qwen2Tokenizer

    words = ["<|endoftext|>", *string.digits]
    words += [f"w{token}" for token in range(len(words), head_rows - SPARE_ROWS)]
    vocabulary = {word: token for token, word in enumerate(words)}
    Qwen2Tokenizer(vocabulary, []).save_pretrained(folder)


def write_rows(folder: Path, prompt_tokens: int) -> None:
    rows = (json.dumps({"prompt": prompt}) + "\n" for prompt in make_prompts(prompt_tokens))
    (folder / "rows.jsonl").write_text("".join(rows))
