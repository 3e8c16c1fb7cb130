"""A trainer's model in four bits.

bitsandbytes quantises it in the script, with all of the script's options, and the run reads what
that saves. So the run trains over the very weights that `trainer.model` has.
"""

import json
from pathlib import Path
from typing import Any

from transformers import BitsAndBytesConfig
from transformers.utils import cached_file

NOTE = "quantization_config.json"  # in an adapter whose base was quantised as it loaded
REFUSAL = (
    "quantization_config: cohort trains over BitsAndBytesConfig(load_in_4bit=True, "
    'bnb_4bit_quant_type="nf4"), and over a model in MXFP4 that is given by name. For any other '
    "format, pass the 16-bit model."
)


def settings_of(config: Any) -> dict[str, Any]:
    """A quantization config, which may be a dict or None, as a dict."""
    return dict(config.to_dict() if hasattr(config, "to_dict") else config or {})


def is_nf4(config: Any) -> bool:
    settings = settings_of(config)
    return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"


def check(asked: Any, stored: Any) -> None:
    """Takes the script's config and that of a named model's files. A model in MXFP4 has the same
    values whether or not transformers widens it."""
    kinds = {
        "nf4" if is_nf4(each) else settings_of(each).get("quant_method")
        for each in (asked, stored)
        if each
    }
    if kinds - {"nf4"} and not (stored and kinds == {"mxfp4"}):
        raise ValueError(REFUSAL)


def under_adapter(name: str, revision: str | None) -> Any:
    file = cached_file(name, NOTE, revision=revision, _raise_exceptions_for_missing_entries=False)
    return BitsAndBytesConfig(**json.loads(Path(file).read_bytes())) if file else None
