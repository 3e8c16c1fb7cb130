"""The state of one of the user's objects, as the text that a checkpoint keeps."""

from __future__ import annotations

import json
from typing import Any

METHODS = "state_dict", "load_state_dict"
INTEGER_KEYS = "__integer_keys__"  # JSON would turn them into text, and lose a row's index


def has_state(owner: object) -> bool:
    """A module of PyTorch has these methods for its weights, which a run does not change."""
    return all(hasattr(owner, name) for name in METHODS) and not hasattr(owner, "named_parameters")


def to_text(state: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # of NumPy or PyTorch
            return value.tolist()
        if isinstance(value, (list, tuple)):
            return [*map(plain, value)]
        if not isinstance(value, dict):
            return value
        items = [(plain(key), plain(item)) for key, item in value.items()]
        return {INTEGER_KEYS: items} if any(isinstance(k, int) for k, _ in items) else dict(items)

    return json.dumps(plain(state))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=lambda value: dict(value.get(INTEGER_KEYS, value)))
