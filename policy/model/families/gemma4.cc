// Gemma 4's full layers have larger heads than its windowed ones. Its last layers may attend to an
// earlier layer's keys and values, and each layer may have an embedding of its own.
#include <map>

#include "policy/model/families/family.h"

namespace cohort::policy::families {
namespace {

/// The settings in which a layer differs from the model's, which older files give for full layers.
Settings overrides_of(const Settings& settings, size_t layer, bool is_full) {
  Settings own{settings.path, nlohmann::json::object()};
  if (settings.values.contains("per_layer_config")) {
    const Settings all = settings.section("per_layer_config");
    for (const auto& [key, value] : all.values.items()) {
      if (key == fmt::format("{:0{}}", layer, key.size())) own = all.section(key);
    }
  } else if (is_full) {
    own.values["head_dim"] = settings.size("global_head_dim", kMaxCount, 512);
    if (settings.get<bool>("attention_k_eq_v", false) && settings.has("num_global_key_value_heads"))
      own.values["num_key_value_heads"] = settings.size("num_global_key_value_heads", kMaxCount);
  }
  for (const auto& [key, value] : own.values.items()) {
    if (key != "head_dim" && key != "num_key_value_heads")
      settings.refuse("per_layer_config",
                      "a layer may differ only in head_dim and num_key_value_heads");
  }
  return own;
}

void read_layer(const Settings& settings, ModelConfig& model, size_t index) {
  LayerConfig& layer = model.layers[index];
  AttentionConfig& attention = layer.attention();
  const bool is_full = attention.window == 0;
  const Settings own = overrides_of(settings, index, is_full);
  attention.head_dim = own.size("head_dim", kMaxCount, attention.head_dim);
  attention.kv_heads = own.size("num_key_value_heads", attention.heads, attention.kv_heads);
  if (attention.heads % attention.kv_heads != 0 || attention.head_dim % 2 != 0)
    settings.refuse("per_layer_config", "heads must have an even size, and share KV heads equally");
  const Settings rope =
      settings.section("rope_parameters").section(is_full ? "full_attention" : "sliding_attention");
  if (rope.get<std::string>("rope_type") != "proportional") rope.expect("partial_rotary_factor", 1);
  attention.rope = read_rope(rope, attention.head_dim, model.max_positions);
  attention.score_divisor = 1;
  attention.norms_values = true;
  attention.values_are_keys = is_full && settings.get<bool>("attention_k_eq_v", false);
  if (attention.values_are_keys) attention.qkv.pop_back();
  use_sandwich_norms(layer);
  layer.modules.output_scale = "layer_scalar";
}

/// Each of the last layers attends to the keys and values of the last other layer of its kind.
void share_keys(const Settings& settings, ModelConfig& model) {
  const auto first = std::ssize(model.layers) - settings.get<int64_t>("num_kv_shared_layers", 0);
  std::map<int32_t, size_t> last_by_window;
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    LayerConfig& layer = model.layers[i];
    if (i < first) {
      last_by_window[layer.attention().window] = i;
      continue;
    }
    const auto source = last_by_window.find(layer.attention().window);
    if (source == last_by_window.end() ||
        model.layers[source->second].attention().head_dim != layer.attention().head_dim) {
      settings.refuse("num_kv_shared_layers", "each such layer needs an earlier one of its kind");
    }
    layer.attention().kv_layer = source->second;
    layer.attention().kv_heads = model.layers[source->second].attention().kv_heads;
    layer.attention().qkv.resize(1);
    if (settings.get<bool>("use_double_wide_mlp", false)) layer.mlp.size *= 2;
    for (const char* unused : {"k_", "v_"})
      model.unused_tensors.push_back(fmt::format("model.layers.{}.self_attn.{}", i, unused));
  }
}

}  // namespace

ModelConfig gemma4(Settings settings) {
  settings.add_defaults({{"num_attention_heads", 8},
                         {"pad_token_id", 0},
                         {"num_key_value_heads", 4},
                         {"head_dim", 256},
                         {"max_position_embeddings", 131072},
                         {"sliding_window", 512},
                         {"hidden_size_per_layer_input", 256},
                         {"tie_word_embeddings", true}});
  if (!settings.has("rope_parameters")) {
    settings.values["rope_parameters"] = {
        {"sliding_attention", {{"rope_type", "default"}}},
        {"full_attention",
         {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
  }
  if (settings.get<bool>("enable_moe_block", false))
    settings.refuse("enable_moe_block", "cohort supports only a Gemma 4 without experts");
  settings.expect("use_bidirectional_attention", "vision");  // which leaves text causal
  settings.expect("hidden_activation", "gelu_pytorch_tanh");
  settings.values["hidden_act"] = "gelu_pytorch_tanh";

  ModelConfig model = read_decoder(settings);
  model.embedding_scale = std::sqrt(model.hidden_size);
  model.rounds_embedding_scale = true;
  if (settings.has("final_logit_softcapping"))
    model.logit_cap = settings.positive("final_logit_softcapping");
  if (settings.get<int64_t>("hidden_size_per_layer_input", 0) != 0) {
    model.layer_input_size = settings.size("hidden_size_per_layer_input", kMaxCount);
    model.layer_input_rows = settings.size("vocab_size_per_layer_input", 4 * kMaxWidth, 262144);
    if (model.layer_input_rows < model.vocab_size)
      settings.refuse("vocab_size_per_layer_input", "it must cover vocab_size");
  }
  read_attention_bias(settings, model);
  if (!settings.has("sliding_window")) settings.refuse("sliding_window", "the model needs it");
  read_windows(settings, model, [](int64_t layer) { return (layer + 1) % 6 != 0; });
  model.layers.back().attention().window = 0;  // whatever layer_types says
  for (size_t layer = 0; layer < model.layers.size(); ++layer) read_layer(settings, model, layer);
  for (LayerConfig& layer : model.layers) {
    layer.attention().sees_whole_images =
        settings.has("use_bidirectional_attention") && layer.attention().window > 0;
  }
  share_keys(settings, model);
  return model;
}

ModelConfig gemma4_unified(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 262144}, {"sliding_window", 1024}});
  settings.values["hidden_size_per_layer_input"] = 0;
  return gemma4(std::move(settings));
}

}  // namespace cohort::policy::families
