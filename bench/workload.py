"""The workload that cohort and TRL both run: its sizes, its prompts and its reward."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 4
NUM_GENERATIONS = 8
MAX_COMPLETION_LENGTH = 128
LEARNING_RATE = 1e-6
LONG_PROMPT_PROBLEMS = 10  # about 512 tokens
LONG_PROMPT_COMPLETION_LENGTH = 32
LONG_TAIL_COMPLETION_LENGTH = 256
CUT_PROMPTS_PER_STEP, CUT_COMPLETION_LENGTH = 4, 64  # for CUT_SHAPES
HUGE_PROMPT_TOKENS = 4096
HUGE_PROMPT_COMPLETION_LENGTH = 200
# MODEL answers most of these in a sentence, and one in paragraphs.
LONG_TAIL_QUESTIONS = [
    "Answer in a few words: what is the capital of France?",
    "Answer in a few words: what is the capital of Italy?",
    "Explain in detail why the sky is blue.",
    "Answer in a few words: what is the capital of Japan?",
]


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs inside every group, so that no trainer can skip any work."""
    return [float(sum(ids) % 1009) for ids in completion_ids]


def write_rows(file: Path, count: int, questions_file: Path | None) -> None:
    if questions_file is None:
        questions = [word_problem(seed) for seed in range(count)]
    else:
        with questions_file.open(encoding="utf-8") as lines:
            questions = [json.loads(line)["question"] for line in itertools.islice(lines, count)]
    write_questions(file, questions)


def write_long_rows(file: Path, count: int) -> None:
    seeds = (range(n * LONG_PROMPT_PROBLEMS, (n + 1) * LONG_PROMPT_PROBLEMS) for n in range(count))
    write_questions(file, [" ".join(map(word_problem, some)) for some in seeds])


def write_rows_of_lengths(file: Path, lengths: list[int]) -> None:
    """Each prompt has about so many tokens: word problems, and a request for a long answer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    problems = tokenizer.encode(" ".join(map(word_problem, range(max(lengths) // 40)))).ids
    request = "\n\nWrite a long story about these shops."
    around = 30 + len(
        tokenizer.encode(request).ids
    )  # the chat template's tokens, and the request's
    write_questions(file, [tokenizer.decode(problems[: n - around]) + request for n in lengths])


def write_questions(file: Path, questions: list[str]) -> None:
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def word_problem(seed: int) -> str:
    """About as long as a question of GSM8K."""
    chance = random.Random(seed)
    goods = chance.choice(["apples", "bricks", "tickets", "stamps"])
    start, bought, days, sold = (chance.randint(3, 60) for _ in range(4))
    return (
        f"A shop starts the month with {10 * start} {goods}. Every morning it buys {bought + sold} "
        f"more, and every afternoon it sells {sold} of them to its customers. "
        f"How many {goods} does the shop have after {days} days?"
    )


def model_folder() -> Path:
    from huggingface_hub import hf_hub_download  # here, since the rewards load this file

    names = ["config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"]
    for name in (*(f"{name}.json" for name in names), "model.safetensors"):
        file = hf_hub_download(MODEL, name)
    return Path(file).parent


def write_random_model(folder: Path, words: int, family: str = "qwen2", **settings: Any) -> Path:
    """A random model with MODEL's tokenizer, whose vocabulary fillers bring to so many `words`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model_folder()).save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"<filler{token}>": token for token in range(len(vocabulary), words)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = AutoConfig.for_model(
        family, **{"vocab_size": words, "tie_word_embeddings": True} | settings
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


# Real shapes, cut to eight layers and to MODEL's vocabulary.
CUT_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5": {"family": "qwen3_5_text", "intermediate_size": 3584},
    "granite_moe": {
        "family": "granitemoe",
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "attention_multiplier": 0.125,
        "max_position_embeddings": 32768,
    },
}


def write_cut_model(folder: Path, shape: str) -> Path:
    settings: dict[str, Any] = {"hidden_size": 1024, "num_hidden_layers": 8} | CUT_SHAPES[shape]
    return write_random_model(folder, 49_152, **settings)


def write_qwen(folder: Path) -> Path:
    """A random model of Qwen2.5-0.5B's shape."""
    return write_random_model(
        folder,
        words=151_665,
        vocab_size=151_936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
    )
