// Mistral and Ministral: Llama with a window. Ministral 3 also scales its queries by position.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig mistral(Settings settings) {
  settings.add_defaults(
      {{"max_position_embeddings", 131072}, {"num_key_value_heads", 8}, {"sliding_window", 4096}});
  ModelConfig model = read_decoder(settings);
  read_windows(settings, model, [](int64_t /*layer*/) { return true; });
  return model;
}

ModelConfig ministral3(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 262144},
                         {"head_dim", 128},
                         {"pad_token_id", 11},
                         {"rms_norm_eps", 1e-5},
                         {"sliding_window", nullptr}});
  settings.values.erase("layer_types");  // its window, if it has one, is in every layer
  ModelConfig model = mistral(settings);
  const Settings rope = rope_section(settings);
  for (LayerConfig& layer : model.layers) {
    layer.attention().rope.query_growth = rope.get<double>("llama_4_scaling_beta");
    layer.attention().rope.original_positions = rope.positive("original_max_position_embeddings");
  }
  return model;
}

}  // namespace cohort::policy::families
