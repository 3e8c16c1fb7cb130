"""The bytes that each token adds to a text, with which samplers find stop strings by themselves."""

import re
from typing import Any

REPLACEMENT = "\ufffd"  # what decoding gives for a part of a character

# Byte-level tokenizers spell a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def token_bytes(tokenizer: Any, stop: list[str]) -> list[bytes]:
    """Returns the bytes of each id, as in the text that rewards get. That text leaves out special
    tokens, so they have no bytes either, unless a stop string spells one out."""
    spellings = {index: token for token, index in tokenizer.get_vocab().items()}
    # Each token is decoded after an ordinary one, since a text's first token may lose its space.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(anchor, skip_special_tokens=True))
    table = [b""] * (max(spellings) + 1)
    for index, spelling in spellings.items():
        text = tokenizer.decode([*anchor, index], skip_special_tokens=True)[skipped:]
        if not text and any(spelling in string for string in stop):
            text = spelling
        table[index] = _partial_characters(spelling) if REPLACEMENT in text else text.encode()
    return table


def _partial_characters(spelling: str) -> bytes:
    if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):  # SentencePiece's byte fallback
        return bytes.fromhex(match[1])
    if all(letter in _BYTE_OF_LETTER for letter in spelling):
        return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
    return spelling.replace("▁", " ").encode()  # it holds the replacement character itself
