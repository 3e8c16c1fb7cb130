"""What a trainer must mind if its rows have images."""

import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from cohort.api.rows import ServedRows
from cohort.api.weights import Weights
from cohort.data.chats import is_chat
from cohort.images.parts import image_column_of, image_parts

ROWS_TRIED = 32
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def reads_images(weights: Weights, dataset: Any) -> bool:
    """It goes by the columns, and by the first rows if reading those changes nothing."""
    if not weights.has_tower or dataset is None:
        return False
    if isinstance(dataset, Mapping):
        return any(reads_images(weights, each) for each in dataset.values())
    if image_column_of(dict.fromkeys(getattr(dataset, "column_names", None) or [], True), None):
        return True
    return any(
        image_column_of(row, None) or (is_chat(row.get("prompt")) and image_parts(row["prompt"]))
        for row in itertools.islice(dataset if ServedRows(dataset).is_stored else [], ROWS_TRIED)
    )


def refuse_trained_tower(weights: Weights) -> None:
    own = {id(each) for each in weights.learners().values()}
    named = weights.model.named_parameters()
    if name := next((n for n, each in named if each.requires_grad and id(each) not in own), None):
        text = weights.text_module
        raise ValueError(
            f"model: {name} would train, but cohort trains no vision tower. Either freeze it:\n"
            "  for name, parameter in trainer.model.named_parameters():\n"
            f'      parameter.requires_grad &= "{text}." in name or "lm_head." in name\n'
            f'or adapt the text model alone: LoraConfig(target_modules=".*{text}.*_proj").'
        )


def processor_settings(weights: Weights) -> dict[str, Any]:
    """What the script's own processor has otherwise than that of a model which goes by its name."""
    processor = getattr(weights.processing_class, "image_processor", None)
    if processor is None or not weights.has_named_weights:
        return {}
    named = type(processor).from_pretrained(weights.base_name, revision=weights.base_revision)
    own, usual = (json.loads(each.to_json_string()) for each in (processor, named))
    known = own.keys() & processor.valid_kwargs.__annotations__
    changed = {name: own[name] for name in sorted(known) if own[name] != usual.get(name)}
    return {"data.processor_kwargs": changed} if changed else {}


def save_processor(weights: Weights, folder: Path) -> None:
    """Beside a copy of the model, which transformers saves without it."""
    if hasattr(weights.processing_class, "image_processor"):
        weights.processing_class.save_pretrained(folder)
        return
    for name in PROCESSOR_FILES if weights.has_tower and weights.base_name else []:
        options = {
            "revision": weights.base_revision,
            "_raise_exceptions_for_missing_entries": False,
        }
        if not (folder / name).exists() and (
            file := cached_file(weights.base_name, name, **options)
        ):
            shutil.copyfile(file, folder / name)
