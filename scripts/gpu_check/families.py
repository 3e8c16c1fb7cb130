"""A tiny random model of each family that cohort trains. The tests use this table too."""

import copy
import re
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
# Of so many experts, some get no token.
EXPERTS = {"num_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
# With the usual eps, norms of small vectors make these two families chaotic: transformers itself
# then strays by 0.01 in five steps, from weights that differ by one rounding.
LARGE_EPS = {"rms_norm_eps": 0.02}
QWEN3_5 = LARGE_EPS | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 12,
}
QWEN3_5_MOE = (
    QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24}
)
GEMMA4 = (
    LARGE_EPS
    | WINDOW
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 5,
        "layer_types": [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        "global_head_dim": 32,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 128,
        "final_logit_softcapping": 3.0,
    }
)
GEMMA4_UNIFIED = (
    LARGE_EPS | MIXED_WINDOWS | {"model_type": "gemma4_unified_text", "global_head_dim": 32}
)
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
MROPE = {"rope_type": "default", "rope_theta": 20.0}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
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
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    "gemma4 with values from keys": MIXED_WINDOWS
    | {
        "model_type": "gemma4_text",
        "global_head_dim": 264,  # more than flash attention takes
        "attention_k_eq_v": True,
        "attention_bias": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "qwen3_5": QWEN3_5 | {"attention_bias": True},
    "qwen3_moe": EXPERTS | {"model_type": "qwen3_moe"},
    "qwen3_5_moe": QWEN3_5_MOE,
    "gpt_oss": WINDOW
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,  # which these small activations reach
        "tie_word_embeddings": False,
        "rope_parameters": YARN | {"rope_theta": 100.0, "truncate": False},
    },
    "granite_moe": MULTIPLIERS
    | {"model_type": "granitemoe", "num_local_experts": 6, "intermediate_size": 24},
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
    "wrapped gemma4": {
        "model_type": "gemma4",
        "text_config": GEMMA4 | {"pad_token_id": 1},
        "vision_config": VISION
        | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 4},
    },
    "wrapped gemma4_unified": {
        "model_type": "gemma4_unified",
        "text_config": GEMMA4_UNIFIED | {"pad_token_id": 1},
        "vision_config": {
            "patch_size": 2,
            "mm_embed_dim": 8,
            "mm_posemb_size": 4,
            "output_proj_dims": 8,
        },
    },
    "wrapped qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": QWEN3_5,
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "wrapped qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": QWEN3_5_MOE | {"tie_word_embeddings": False},
        "vision_config": QWEN_VISION,
    },
    "wrapped idefics3": {
        "model_type": "idefics3",
        "text_config": {"model_type": "llama", "tie_word_embeddings": False},
        "scale_factor": 1,
    },
    "wrapped smolvlm": {
        "model_type": "smolvlm",
        "text_config": {"model_type": "llama", "tie_word_embeddings": False},
        "scale_factor": 1,
    },
    "wrapped qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [2, 3, 3]}},
        "vision_config": QWEN_VISION | {"window_size": 8, "fullatt_block_indexes": [0]},
        "tie_word_embeddings": True,
    },
    "wrapped qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": {"rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": QWEN_VISION | {"depth": 2, "deepstack_visual_indexes": [0, 1]},
        "tie_word_embeddings": True,
    },
    "wrapped ministral3": {
        "model_type": "mistral3",
        "text_config": MINISTRAL3 | {"tie_word_embeddings": False},
        "tie_word_embeddings": False,
    },
}


def make(
    family: str, settings: Mapping[str, Any], takes_all_experts: bool = False, **wrapper: Any
) -> Any:
    """Returns a random model in fp32. The family's own settings replace `settings`. In 16 bits a
    router may choose other experts than it does in fp32, and an expert may clamp other
    activations. Neither happens if it `takes_all_experts`."""
    import torch  # not at the top, since the rewards' processes may load this file
    from transformers import AutoConfig

    own = copy.deepcopy(FAMILIES[family] | wrapper)  # transformers fills in the nested ones
    common = {"max_position_embeddings": 512, "tie_word_embeddings": True, "pad_token_id": None}
    text = common | SHAPE | dict(settings) | own.get("text_config", own)
    if takes_all_experts and (experts := text.get("num_experts") or text.get("num_local_experts")):
        text["num_experts_per_tok"] = experts
        if "swiglu_limit" in text:
            text["swiglu_limit"] = 100.0
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    if "text_config" in own:
        own = {"vision_config": dict(VISION)} | own | {"text_config": text}
    config = AutoConfig.for_model(**(own if "text_config" in own else text))
    torch.manual_seed(0)
    model = _class_for(config).from_config(config)
    scales = {name: value for name, value in model.named_buffers() if "layer_scalar" in name}
    for name, parameter in (dict(model.named_parameters()) | scales).items():
        if parameter.dim() == 1 or name.endswith("_bias"):  # ones and zeros would hide their lack
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("q_norm.weight") and "gemma4" in config.model_type:
            parameter.data /= len(parameter) ** 0.5  # its scores have no other scale
        if name.endswith("A_log"):  # so that some heads remember far back
            parameter.data = torch.linspace(-5, 1, len(parameter))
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
    return re.sub(r"model\.(language|text)_model\.", "model.", name)


def _class_for(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
