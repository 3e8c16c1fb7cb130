"""Random models of published shapes, and the batches that they are timed on."""

from dataclasses import dataclass
from typing import Any

QWEN = {"vocab_size": 151_936, "max_position_embeddings": 32_768, "tie_word_embeddings": True}


def _shape(
    model_type: str, hidden: int, mlp: int, layers: int, heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {"model_type": model_type} | QWEN | sizes | dict(zip(names, heads, strict=True)) | more


SHAPES = {
    "tiny": _shape("qwen2", 64, 96, 2, (4, 2, 16), vocab_size=1024),
    "0.5B": _shape("qwen2", 896, 4864, 24, (14, 2, 64)),
    "1.5B": _shape("qwen2", 1536, 8960, 28, (12, 2, 128)),
    "7B": _shape("qwen2", 3584, 18_944, 28, (28, 4, 128), tie_word_embeddings=False),
    "14B": _shape("qwen2", 5120, 13_824, 48, (40, 8, 128), tie_word_embeddings=False),
    "70B": _shape(
        "llama", 8192, 28_672, 80, (64, 8, 128), tie_word_embeddings=False, vocab_size=128_256
    ),
    "qwen3.5-0.8B": _shape(
        *("qwen3_5_text", 1024, 3584, 24, (8, 2, 256)),
        vocab_size=248_320,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    # Four of the 48 layers of Qwen3-30B-A3B.
    "experts": _shape(
        *("qwen3_moe", 2048, 6144, 4, (32, 4, 128)),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        tie_word_embeddings=False,
    ),
}


@dataclass(frozen=True)
class Batch:
    prompts: int
    generations: int  # of each prompt
    prompt_tokens: int
    max_completion_tokens: int
    mean_completion_tokens: int | None = None  # without it, nearly all reach the limit


BATCHES = {
    "tiny": Batch(2, 4, 9, 6, 4),
    "short": Batch(32, 8, 128, 512),
    "prompt": Batch(16, 16, 2048, 128),
    "long": Batch(8, 8, 128, 4096),
    "tail": Batch(32, 8, 128, 2048, 400),
}


@dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    batch: Batch
    lora_rank: int

    @classmethod
    def named(cls, name: str) -> "Workload":
        """A name is SHAPE/BATCH, or SHAPE/BATCH/lora."""
        shape, batch, *lora = name.split("/")
        return cls(SHAPES[shape], BATCHES[batch], 16 * len(lora))

    def model_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**self.shape, bos_token_id=None, eos_token_id=0)

    def stop_ids(self) -> list[int]:
        """A random model draws its tokens almost evenly, so this many give the mean length."""
        mean = self.batch.mean_completion_tokens
        return [0, *range(100, 100 + (self.shape["vocab_size"] // mean if mean else 0))]

    def settings(self) -> dict[str, Any]:
        """cohort's."""
        return {
            "model.lora.rank": self.lora_rank,
            "rollout.prompts_per_step": self.batch.prompts,
            "rollout.num_generations": self.batch.generations,
            "rollout.max_completion_length": self.batch.max_completion_tokens,
            "checkpoint.every": 0,
        }


# In the order of what a short visit needs most.
TIMED = [
    "1.5B/short",
    "qwen3.5-0.8B/short",
    "1.5B/prompt",
    "experts/short/lora",
    "0.5B/short",
    "1.5B/tail",
    "7B/short/lora",
    "1.5B/long",
]
REHEARSED = ["tiny/tiny", "tiny/tiny/lora"]
