// Qwen2 and Qwen2.5 have a bias on the queries, keys and values. Qwen3 normalises the first two.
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
  for (LayerConfig& layer : model.layers) layer.attention.qkv_bias = true;
  return model;
}

ModelConfig qwen3(Settings settings) {
  settings.add_defaults({{"head_dim", 128}});
  ModelConfig model = read_qwen(settings);
  read_attention_bias(settings, model);
  for (LayerConfig& layer : model.layers) layer.attention.qk_norm = QkNorm::kEachHead;
  return model;
}

}  // namespace cohort::policy::families
