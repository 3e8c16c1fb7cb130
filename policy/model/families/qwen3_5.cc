// Qwen3.5 has Gated DeltaNet in three of every four layers, and gated attention in the fourth. Its
// mixture of experts has a shared one beside them.
#include "policy/mixers/delta_net.h"
#include "policy/model/families/family.h"

namespace cohort::policy::families {
namespace {

DeltaNetConfig read_delta_net(const Settings& settings) {
  constexpr int64_t kMaxTaps = 16;
  const DeltaNetConfig config{.key_heads = settings.size("linear_num_key_heads", kMaxCount, 16),
                              .key_dim = settings.size("linear_key_head_dim", kMaxCount, 128),
                              .value_heads = settings.size("linear_num_value_heads", kMaxCount, 32),
                              .value_dim = settings.size("linear_value_head_dim", kMaxCount, 128),
                              .taps = settings.size("linear_conv_kernel_dim", kMaxTaps, 4)};
  if (config.value_heads % config.key_heads != 0)
    settings.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  if (config.taps == 1) settings.refuse("linear_conv_kernel_dim", "it must be 2 or more");
  return config;
}

std::vector<std::string> read_layer_types(const Settings& settings, const ModelConfig& model) {
  if (settings.has("layer_types"))
    return read_by_layer<std::string>(settings, "layer_types", model);
  const int64_t period = settings.size("full_attention_interval", kMaxCount, 4);
  std::vector<std::string> types;
  for (int64_t i = 1; i <= std::ssize(model.layers); ++i)
    types.emplace_back(i % period == 0 ? "full_attention" : "linear_attention");
  return types;
}

}  // namespace

ModelConfig qwen3_5(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 32768},
                         {"num_key_value_heads", 4},
                         {"head_dim", 256},
                         {"partial_rotary_factor", 0.25}});
  settings.expect("hidden_act", "silu");
  ModelConfig model = read_decoder(settings, RopeOn::kPartsOfHeads);
  model.norms_add_one = true;
  model.unused_tensors = {"mtp.", "model.visual."};  // a draft head, and a vision tower
  read_attention_bias(settings, model);
  read_axes(settings, model, Axes::kInterleaved, {11, 11, 10});
  const std::vector<std::string> types = read_layer_types(settings, model);
  for (size_t i = 0; i < types.size(); ++i) {
    LayerConfig& layer = model.layers[i];
    layer.attention().qk_norm = QkNorm::kEachHead;
    layer.attention().is_gated = true;
    if (types[i] == "full_attention") continue;
    if (types[i] != "linear_attention")
      settings.refuse("layer_types", "cohort supports only full_attention and linear_attention");
    layer.mixer = DeltaNet(read_delta_net(settings));
  }
  return model;
}

ModelConfig qwen3_5_moe(Settings settings) {
  settings.add_defaults({{"num_key_value_heads", 2}});
  settings.values["intermediate_size"] =
      settings.size("shared_expert_intermediate_size", kMaxWidth, 512);
  ModelConfig model = qwen3_5(settings);
  for (LayerConfig& layer : model.layers) {
    layer.experts =
        read_experts(settings, 256, 8, settings.size("moe_intermediate_size", kMaxWidth, 512));
    layer.modules.gate_up = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"};
    layer.modules.down = "mlp.shared_expert.down_proj";
  }
  return model;
}

}  // namespace cohort::policy::families
