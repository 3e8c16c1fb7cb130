"""A trainer's model in four bits.

bitsandbytes quantises it in the script, with all of the script's options, and the run reads what
that saves. So the run trains over the very weights that `trainer.model` has.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, Mxfp4Config
from transformers.utils import cached_file

from cohort.api import launch

NOTE = "quantization_config.json"  # in an adapter whose base was quantised as it loaded
NOTED = "load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"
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


def load(loader: Any, name: str, revision: str | None, asked: Any, use_cpu: bool) -> Any:
    """bitsandbytes would put each copy of a launched script on the first GPU."""
    device = launch.local_rank() if torch.cuda.is_available() and not use_cpu else "cpu"
    options = {"quantization_config": asked} if asked else {}
    return loader.from_pretrained(name, revision=revision, device_map={"": device}, **options)


def widening_of(config: Any) -> dict[str, Any]:
    """The options with which transformers loads a model of that config as plain weights."""
    method = settings_of(getattr(config, "quantization_config", None)).get("quant_method")
    return {"quantization_config": Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}


def under_adapter(name: str, revision: str | None) -> Any:
    file = cached_file(name, NOTE, revision=revision, _raise_exceptions_for_missing_entries=False)
    return BitsAndBytesConfig(**json.loads(Path(file).read_bytes())) if file else None


def write_note(base: Any, folder: Path) -> None:
    settings = settings_of(base.config.quantization_config)
    note = {key: settings[key] for key in NOTED}
    if skipped := _unquantized(base):
        note["llm_int8_skip_modules"] = [*skipped, "lm_head"]
    (folder / NOTE).write_text(json.dumps(note))


def check_note(base: Any, noted: Any) -> None:
    if _unquantized(base) and not noted.llm_int8_skip_modules:
        raise ValueError(
            "model: this adapter was trained over experts in NF4, which bitsandbytes cannot make. "
            "Train it with `cohort train`, or pass the model of `cohort export --merge`."
        )


def _unquantized(base: Any) -> list[str]:
    """The blocks' modules that model.quantization would quantise, but bitsandbytes has not."""
    modules = {
        name.replace(".base_layer", "").rpartition(".")[0]
        for name, weight in base.named_parameters()
        if weight.dim() > 1 and not hasattr(weight, "quant_state") and ".lora_" not in name
    }
    return sorted(each for each in modules if re.search(r"layers\.\d.*(_proj|experts)$", each))
