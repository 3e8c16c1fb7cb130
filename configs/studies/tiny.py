"""A task for a tiny random model. As a script, it writes that model to the folder it is given."""

import string
import sys
from collections.abc import Iterator

LETTERS = string.ascii_lowercase[:14]
LENGTH = 6


def rows() -> Iterator[dict[str, str]]:
    return (
        {"prompt": f"{first}{second}=", "letter": first} for first in LETTERS for second in LETTERS
    )


def repeats(completions: list[str], letter: list[str]) -> list[float]:
    """The share of the completion that is the prompt's first letter."""
    return [text.count(wanted) / LENGTH for text, wanted in zip(completions, letter, strict=True)]


def write_model(folder: str) -> None:
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    tokens = ["</s>", "=", *LETTERS]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=0,
    )
    set_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1])
