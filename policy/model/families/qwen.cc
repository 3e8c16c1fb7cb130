// Qwen2 and Qwen2.5 have a bias on the queries, keys and values. Qwen3 normalises the first two.
// Qwen3-MoE has experts in place of the MLP, in all layers or in some. The text models of
// Qwen2.5-VL and Qwen3-VL differ only in the positions of an image.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

namespace {

ModelConfig read_qwen(Settings settings) {
  settings.add_defaults(
      {{"max_position_embeddings", 32768}, {"num_key_value_heads", 32}, {"sliding_window", 4096}});
  ModelConfig model = read_decoder(settings);
  if (settings.get<bool>("use_sliding_window", false)) {
    const auto first = settings.get<int64_t>("max_window_layers", 28);
    read_windows(settings, model, [&](int64_t layer) { return layer >= first; });
  }
  return model;
}

}  // namespace

ModelConfig qwen2(Settings settings) {
  ModelConfig model = read_qwen(std::move(settings));
  for (LayerConfig& layer : model.layers) layer.attention().qkv_bias = true;
  return model;
}

ModelConfig qwen3(Settings settings) {
  settings.add_defaults({{"head_dim", 128}});
  ModelConfig model = read_qwen(settings);
  read_attention_bias(settings, model);
  for (LayerConfig& layer : model.layers) layer.attention().qk_norm = QkNorm::kEachHead;
  return model;
}

ModelConfig qwen2_5_vl(Settings settings) {
  settings.add_defaults({{"num_key_value_heads", 8}, {"rms_norm_eps", 1e-5}, {"rope_theta", 1e6}});
  ModelConfig model = qwen2(settings);
  read_axes(settings, model, Axes::kInSections, {16, 24, 24});
  return model;
}

ModelConfig qwen3_vl(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 128000}, {"rope_theta", 5e5}});
  ModelConfig model = qwen3(settings);
  read_axes(settings, model, Axes::kInterleaved, {24, 20, 20});
  return model;
}

ModelConfig qwen3_moe(Settings settings) {
  settings.add_defaults({{"num_key_value_heads", 4}, {"intermediate_size", 6144}});
  const int64_t heads = settings.size("num_attention_heads", kMaxCount);
  settings.add_defaults({{"head_dim", settings.size("hidden_size", kMaxWidth) / heads}});
  settings.values.erase("layer_types");  // its window, if it has one, is in every layer
  settings.values["max_window_layers"] = 0;
  ModelConfig model = qwen3(settings);
  ExpertsConfig experts =
      read_experts(settings, 128, 8, settings.size("moe_intermediate_size", kMaxWidth, 768));
  experts.renormalizes = settings.get<bool>("norm_topk_prob", false);
  const auto dense = settings.get<std::vector<int32_t>>("mlp_only_layers", std::vector<int32_t>());
  const int64_t period = settings.size("decoder_sparse_step", kMaxCount, 1);
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    if (std::ranges::count(dense, i) > 0 || (i + 1) % period != 0) continue;
    model.layers[i].experts = experts;
    model.layers[i].mlp.size = 0;
  }
  return model;
}

}  // namespace cohort::policy::families
