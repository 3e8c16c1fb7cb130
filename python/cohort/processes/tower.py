"""Runs a model's processor and its frozen vision tower with transformers, for a TowerJob."""

import base64
import functools
import inspect
import itertools
import json
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from cohort.processes.jobs import TowerSetup

TEXT_MODELS = "language_model", "text_model"


def layout_of(setup: TowerSetup, size: tuple[int, int], placeholder: int) -> dict[str, Any]:
    """The fields of a Layout, or a `refusal`. They depend on nothing of an image but its size."""
    processor = _processor_of(setup)
    try:
        inputs = _process(setup, Image.new("RGB", size, "white"))
    except ValueError as error:
        return {"refusal": str(error)[:300]}
    ids = inputs["input_ids"][0].tolist()
    columns = 0
    if (grid := inputs.get("image_grid_thw")) is not None:
        columns = int(grid[0, 2]) // processor.image_processor.merge_size
    return {
        "marker": processor.image_token,
        "text": processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
        "lengths": [len([*run]) for id, run in itertools.groupby(ids) if id == placeholder],
        "columns": columns,
    }


def features_of(setup: TowerSetup, image: Image.Image, lengths: list[int]) -> list[str]:
    """For each run of placeholders, its features in base64. An image is encoded alone, so that its
    bits depend on no other."""
    tower = _tower_of(setup)
    inputs = _process(setup, image).to(tower.device, tower.dtype)
    names = inspect.signature(tower.get_image_features).parameters
    output = tower.get_image_features(**{n: v for n, v in inputs.items() if n in names})
    depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    # Some are one tensor, and some have one for each image.
    features = torch.stack([torch.vstack([*each]).flatten(0, -2) for each in depths], 1)
    if not features.isfinite().all():
        raise ValueError("its features are not finite")
    runs = features.float().cpu().split(lengths)
    return [base64.b64encode(run.numpy().tobytes()).decode() for run in runs]


def _process(setup: TowerSetup, image: Image.Image) -> Any:
    processor = _processor_of(setup)
    return processor(
        text=[processor.image_token],
        images=[[image]],
        add_special_tokens=False,
        return_tensors="pt",
        **json.loads(setup.processor_kwargs),  # which a processor's own defaults would hide
    )


@functools.cache
def _processor_of(setup: TowerSetup) -> Any:
    """Without its parts for video and audio, which would need further packages."""
    kind = PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(setup.folder))]
    kwargs = json.loads(setup.processor_kwargs)
    image_processor = transformers.AutoImageProcessor.from_pretrained(setup.folder, **kwargs)
    known = image_processor.valid_kwargs.__annotations__
    if unknown := kwargs.keys() - known:
        raise ValueError(
            f"data.processor_kwargs has {min(unknown)}, but it takes only {', '.join(known)}"
        )
    names = inspect.signature(kind).parameters.keys() - {"chat_template"}
    stored = {n: v for n, v in kind.get_processor_dict(setup.folder)[0].items() if n in names}
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": image_processor,
        "tokenizer": transformers.AutoTokenizer.from_pretrained(setup.folder),
    }
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**stored | parts)


@functools.cache
def _tower_of(setup: TowerSetup) -> Any:
    """The model without its text model, whose weights are never read."""
    transformers.logging.disable_progress_bar()
    whole = MODEL_MAPPING[type(transformers.AutoConfig.from_pretrained(setup.folder))]

    def post_init(model: Any) -> None:
        for name in filter(functools.partial(hasattr, model), TEXT_MODELS):
            setattr(model, name, None)
        whole.post_init(model)

    # transformers knows how to rename a class's tensors by its name and its module.
    kind: Any = type(
        whole.__name__, (whole,), {"post_init": post_init, "__module__": whole.__module__}
    )
    on_gpu = setup.may_use_gpu and torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and not setup.is_fp32 else torch.float32
    tower, report = kind.from_pretrained(setup.folder, dtype=dtype, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise ValueError(f"{setup.folder} lacks {min(missing)}")
    return tower.requires_grad_(False).to("cuda" if on_gpu else "cpu")
