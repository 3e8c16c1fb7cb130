// SmolLM3 is Llama with no RoPE in every fourth layer.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig smollm3(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 32768},
                         {"num_key_value_heads", 4},
                         {"rope_theta", 2e6},
                         {"pad_token_id", 128004},
                         {"tie_word_embeddings", true}});
  ModelConfig model = llama(settings);

  std::vector<int64_t> has_rope;
  if (settings.has("no_rope_layers")) {  // despite its name, 1 marks a layer that has RoPE
    has_rope = read_by_layer<int64_t>(settings, "no_rope_layers", model);
  } else {
    const int64_t period = settings.size("no_rope_layer_interval", kMaxCount, 4);
    for (int64_t i = 1; i <= std::ssize(model.layers); ++i) has_rope.push_back(i % period);
  }
  for (size_t i = 0; i < has_rope.size(); ++i) {
    if (has_rope[i] == 0) model.layers[i].attention().rope = {RopeType::kNone};
  }
  const bool slides = settings.get<bool>("use_sliding_window", false);
  read_windows(settings, model, [&](int64_t layer) { return slides && has_rope[layer] == 0; });
  return model;
}

}  // namespace cohort::policy::families
