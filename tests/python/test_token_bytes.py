"""The tokens' bytes add up to the text that rewards get."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders
from transformers import PreTrainedTokenizerFast

from cohort.token_bytes import token_bytes
from python.test_tokenizer import TURN, make_backend

LAYOUTS = ["bytes", "bytes, split", "bytes, spaced", "pieces", "pieces, legacy"]
WORDS = [
    "the",
    " cat",
    "\n\n",
    "  ",
    "été",
    "答案",
    "🙂",
    "\ufffd",
    " 's",
    "12345",
    TURN,
    "</answer>",
]


def make_tokenizer(layout):
    backend = make_backend(layout, adds_bos=True)
    if layout.startswith("pieces"):
        settings = json.loads(backend.to_str())
        vocabulary = settings["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        backend = Tokenizer.from_str(json.dumps(settings))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), backend.decoder])
    backend.add_tokens(["</answer>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_text_is_the_bytes_of_its_tokens(layout):
    tokenizer, rng = make_tokenizer(layout), random.Random(0)
    table = token_bytes(tokenizer, ["\n"])
    for _ in range(100):
        ids = tokenizer.encode("a" + "".join(rng.choices(WORDS, k=8)), add_special_tokens=False)
        text = b"".join(table[index] for index in ids).decode()
        assert text.lstrip() == tokenizer.decode(ids, skip_special_tokens=True).lstrip()


def test_a_special_token_has_bytes_only_if_a_stop_string_spells_it():
    tokenizer = make_tokenizer("bytes")
    turn = tokenizer.convert_tokens_to_ids(TURN)
    assert token_bytes(tokenizer, ["turn"])[turn] == b""
    assert token_bytes(tokenizer, [f"{TURN}user"])[turn] == TURN.encode()
