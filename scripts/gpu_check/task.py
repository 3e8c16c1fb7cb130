"""A random Qwen2, with prompts and rewards. A prompt is digits, and digit d is token d + 1."""

import json
import random
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

TINY = {
    "initializer_range": 0.08,  # so that a fault in attention shows in the logits
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
SPARE_ROWS = 5  # of the head, which have no token, as in real models


def low_ids(completion_ids: list[list[int]]) -> list[float]:
    """A tiny model learns it in a few steps, from about a quarter."""
    return [sum(0 < token <= 15 for token in ids) / len(ids) for ids in completion_ids]


def spread(completion_ids: list[list[int]]) -> list[float]:
    """It differs inside every group, so that no work can be skipped."""
    return [float(sum(ids) % 1009) for ids in completion_ids]


def make(folder: Path, shape: Mapping[str, float], prompt_tokens: int, device: str) -> Any:
    """Writes the model and rows.jsonl, and returns the model, in fp32."""
    import torch  # not at the top, since the rewards' processes load this file
    from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            Qwen2Config(**shape, tie_word_embeddings=True, eos_token_id=0, pad_token_id=0)
        )
    for parameter in model.parameters():  # but not RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    words = ["<|endoftext|>", *string.digits]
    words += [f"w{token}" for token in range(len(words), model.config.vocab_size - SPARE_ROWS)]
    Qwen2Tokenizer({word: token for token, word in enumerate(words)}, []).save_pretrained(folder)
    chance = random.Random(0)
    rows = ({"prompt": "".join(chance.choices(string.digits, k=prompt_tokens))} for _ in range(64))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model.float()
