"""A tiny random model of each family that cohort trains. The tests use this table too."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
WINDOW = {"sliding_window": 5}  # shorter than any completion's limit
MIXED_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
YARN = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 4}
GEMMA3 = MIXED_WINDOWS | {
    "model_type": "gemma3_text",
    "hidden_size": 40,
    "query_pre_attn_scalar": 9,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    },
}
MINISTRAL3 = {
    "model_type": "ministral3",
    "rope_parameters": YARN | {"rope_theta": 100.0, "llama_4_scaling_beta": 0.3},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW | {"model_type": "mistral", "tie_word_embeddings": False},
    "ministral": MIXED_WINDOWS | {"model_type": "ministral"},
    "ministral3": MINISTRAL3 | WINDOW,
    "qwen2": {"model_type": "qwen2"},
    "qwen2 with a window": WINDOW
    | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": MIXED_WINDOWS | {"model_type": "qwen3", "use_sliding_window": True},
    "gemma3": GEMMA3,
    "granite": MULTIPLIERS | {"model_type": "granite"},
    "granite4": MULTIPLIERS
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 80,
    },
    "phi3": WINDOW | {"model_type": "phi3", "tie_word_embeddings": False},
    "phi4": {
        "model_type": "phi3",
        "original_max_position_embeddings": 400,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
            "long_factor": [2.0, 4.0, 6.0, 8.0, 10.0, 12.0],
        },
    },
    "olmo2": {"model_type": "olmo2", "tie_word_embeddings": False},
    "olmo3": MIXED_WINDOWS
    | {
        "model_type": "olmo3",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": YARN | {"rope_theta": 100.0},
        },
    },
    "smollm3": WINDOW
    | {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True},
    "wrapped gemma3": {"model_type": "gemma3", "text_config": GEMMA3, "mm_tokens_per_image": 4},
    "wrapped ministral3": {
        "model_type": "mistral3",
        "text_config": MINISTRAL3 | {"tie_word_embeddings": False},
        "tie_word_embeddings": False,
    },
}


def make(family: str, settings: Mapping[str, Any]) -> Any:
    """Returns a random model in fp32. The family's own settings replace `settings`."""
    import torch  # not at the top, since the rewards' processes may load this file
    from transformers import AutoConfig

    own = copy.deepcopy(FAMILIES[family])  # transformers fills in the nested ones
    common = {"max_position_embeddings": 512, "tie_word_embeddings": True, "pad_token_id": None}
    text = common | SHAPE | dict(settings) | own.get("text_config", own)
    if "text_config" in own:
        own |= {"text_config": text, "vision_config": dict(VISION)}
    config = AutoConfig.for_model(**(own if "text_config" in own else text))
    torch.manual_seed(0)
    model = _class_for(config).from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # ones and zeros would hide a norm or a bias that is left out
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def load(folder: Path) -> Any:
    """Loads a model in fp32, and fails if any of its tensors is missing or left over."""
    import torch
    from transformers import AutoConfig

    model, report = _class_for(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{folder} does not load whole: {report}")
    return model


def name_in_checkpoint(name: str) -> str:
    """cohort names a wrapped text model's parameters as if it stood alone."""
    return name.replace("model.language_model.", "model.")


def _class_for(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
