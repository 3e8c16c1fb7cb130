"""The decoder against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import families
from runs import run_in_one_process
from tiny_models import TOKENS, edit_json, load_model, make_family, make_model

IDS = torch.randint(len(TOKENS), (300,), generator=torch.Generator().manual_seed(0))


def probe(folder, kernels="tuned", precision="fp32"):
    command = "probe", "decoder", kernels, folder / "probe", precision, folder
    return run_in_one_process(*command, *IDS.tolist())


def distribution(folder, *options):
    result = probe(folder, *options)
    assert result.returncode == 0, result.stderr
    return {name: tensor.clone() for name, tensor in load_file(folder / "probe").items()}


@torch.no_grad()
def expected_logprobs(model):
    return model(IDS[None]).logits[0].float().log_softmax(-1)


def assert_matches_transformers(folder, kernels="tuned"):
    expected = expected_logprobs(families.load(folder))
    actual = distribution(folder, kernels)
    torch.testing.assert_close(actual["logprobs"], expected, rtol=0, atol=1e-4)
    entropy = -(expected.exp() * expected).sum(-1)
    torch.testing.assert_close(actual["entropy"], entropy, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family(tmp_path, family):
    make_family(tmp_path, family)
    assert_matches_transformers(tmp_path, "tuned")
    assert_matches_transformers(tmp_path, "reference")


# The keys that hub models' files have in place of those that transformers now writes. None removes.
OLDER_FORMS = {
    "gemma3": {
        "layer_types": None,
        "sliding_window_pattern": 2,
        "rope_parameters": None,
        "rope_theta": 900.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "query_pre_attn_scalar": None,
        "tie_word_embeddings": None,
    },
    "gemma4": {"per_layer_config": None, "global_head_dim": 32, "rope_parameters": None},
    "qwen3_5": {"layer_types": None, "full_attention_interval": 2, "rope_parameters": None},
    "qwen3_moe": {"num_local_experts": None, "num_experts": 24, "norm_topk_prob": True},
    "gpt_oss": {"layer_types": None, "rope_parameters": None, "swiglu_alpha": None},
    "olmo3": {"layer_types": None, "rope_parameters": None, "rms_norm_eps": None},
    "granite4": {"position_embedding_type": "nope"},
    "ministral": {"model_type": "mistral"},
    "smollm3": {"layer_types": None, "no_rope_layers": None, "rope_parameters": None},
    "phi4": {
        "rope_parameters": None,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "su", "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]},
    },
}


@pytest.mark.parametrize("family", OLDER_FORMS)
def test_older_keys_and_defaults_are_read_as_transformers_reads_them(tmp_path, family):
    changes = OLDER_FORMS[family]
    kept = {key: value for key, value in changes.items() if value is not None}
    edit_json(make_family(tmp_path, family) / "config.json", *changes, **kept)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite4", {"layer_types": ["attention", "mamba"]}, "no Mamba layers"),
        ("granite4", {"num_local_experts": 4}, "0 experts"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma4", {"enable_moe_block": True}, "without experts"),
        ("qwen3_moe", {"num_local_experts": 512}, "from 1 to 256"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "each layer needs an entry"),
        ("wrapped ministral3", {"quantization_config": {"bits": 8}}, "16-bit original"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"model_type": "gemma"}, "smollm3, and the text models in"),
    ],
)
def test_what_a_family_cannot_compute_is_refused(tmp_path, family, changes, cause):
    edit_json(make_family(tmp_path, family) / "config.json", **changes)
    assert cause in probe(tmp_path).stderr


MODELS = {
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 20},
    "llama in several bf16 files": {"dtype": torch.bfloat16, "shard_size": "10KB"},
    "mistral": {"tie_word_embeddings": False, "sliding_window": 300},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3_moe with a dense layer": families.EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_moe with experts in every other layer": families.EXPERTS | {"decoder_sparse_step": 2},
    "qwen3": {"head_dim": 12, "tie_word_embeddings": False, "dtype": torch.float16},
}


@pytest.mark.parametrize("name", MODELS)
def test_other_shapes_and_files(tmp_path, name):
    make_model(tmp_path, name.split()[0], **MODELS[name])
    assert_matches_transformers(tmp_path, "tuned")
    assert_matches_transformers(tmp_path, "reference")


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 128}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", **ORIGINAL},
    {"rope_type": "yarn", "beta_fast": 8.0, "truncate": False, "attention_factor": 1.1, **ORIGINAL},
]


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_in_the_forms_of_transformers_5_and_4(tmp_path, rope):
    make_model(tmp_path, head_dim=16, rope_parameters=rope | {"rope_theta": 500.0})
    assert_matches_transformers(tmp_path)
    new = distribution(tmp_path)["logprobs"]
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    old = {"rope_theta": 500.0, "rope_scaling": rope, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", "rope_parameters", "dtype", **old)
    assert torch.equal(distribution(tmp_path)["logprobs"], new)


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_bf16_is_no_further_from_fp32_than_autocast_is(tmp_path, kernels):
    model = load_model(make_model(tmp_path))
    exact = expected_logprobs(model)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_error = (expected_logprobs(model) - exact).abs().mean()
    error = (distribution(tmp_path, kernels, "bf16")["logprobs"] - exact).abs().mean()
    assert 0.1 * autocast_error < error < 1.1 * autocast_error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "yarn and longrope"),
        ({"quantization_config": {"bits": 4}}, "in model.base"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"intermediate_size": 64}, "the shape"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_an_unknown_setting_is_refused(tmp_path, changes, cause):
    edit_json(make_model(tmp_path) / "config.json", **changes)
    assert cause in probe(tmp_path).stderr


def test_settings_that_change_no_arithmetic_are_accepted(tmp_path):
    changes = {
        "architectures": ["LLaMAForCausalLM"],
        "hidden_act": "swish",
        "attention_dropout": 0.1,
    }
    edit_json(make_model(tmp_path) / "config.json", **changes)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("head", ["trained", "repeated", "alone"])
def test_a_stored_head_under_a_config_that_says_tied(tmp_path, head):
    file = make_model(tmp_path) / "model.safetensors"
    weights = load_file(file)
    embedding = (weights.pop if head == "alone" else weights.get)("model.embed_tokens.weight")
    weights["lm_head.weight"] = embedding.clone()
    weights["lm_head.weight"][-1] += head == "trained"
    save_file(weights, file, {"format": "pt"})
    assert_matches_transformers(tmp_path)


def test_weights_in_a_bin_file_get_a_remedy(tmp_path):
    (make_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "call save_pretrained" in probe(tmp_path).stderr


def test_integer_weights_are_refused(tmp_path):
    file = make_model(tmp_path) / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}, file)
    assert "as I8" in probe(tmp_path).stderr
