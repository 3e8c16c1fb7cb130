// OLMo 2 normalises only what a branch gives. OLMo 3 has a window in three of every four layers.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig olmo2(Settings settings) {
  settings.add_defaults({{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}});
  ModelConfig model = read_decoder(settings);
  read_attention_bias(settings, model);
  for (LayerConfig& layer : model.layers) {
    layer.attention().qk_norm = QkNorm::kAllHeads;
    layer.modules.mixer_norm = layer.modules.mlp_norm = "";
    layer.modules.mixer_output_norm = "post_attention_layernorm";
    layer.modules.mlp_output_norm = "post_feedforward_layernorm";
  }
  return model;
}

ModelConfig olmo3(Settings settings) {
  constexpr double kTheta = 500'000;
  settings.add_defaults({{"sliding_window", 4096}, {"rope_theta", kTheta}});
  ModelConfig model = olmo2(settings);
  read_windows(settings, model, [](int64_t layer) { return (layer + 1) % 4 != 0; });
  read_rope_by_layer_type(settings, model, kTheta);
  return model;
}

}  // namespace cohort::policy::families
