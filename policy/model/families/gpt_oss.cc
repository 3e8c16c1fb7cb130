// gpt-oss has a window in every other layer, and a sink in each head. All its MLPs are experts,
// which have biases and a clamped activation.

#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig gpt_oss(Settings settings) {
  settings.add_defaults({{"attention_bias", true},
                         {"head_dim", 64},
                         {"max_position_embeddings", 131072},
                         {"num_key_value_heads", 8},
                         {"rms_norm_eps", 1e-5},
                         {"rope_theta", 150000},
                         {"sliding_window", 128}});
  if (rope_section(settings).values.empty()) {
    settings.values["rope_scaling"] = {{"rope_type", "yarn"},
                                       {"factor", 32},
                                       {"truncate", false},
                                       {"original_max_position_embeddings", 4096}};
  }
  settings.values["hidden_act"] = "silu";  // transformers does not read it
  ModelConfig model = read_decoder(settings);
  read_attention_bias(settings, model);
  read_windows(settings, model, [](int64_t layer) { return layer % 2 == 0; });

  ExpertsConfig experts = read_experts(settings, 128, 4, model.layers[0].mlp.size);
  experts.bias = experts.are_transposed = true;
  experts.clamped = {settings.positive("swiglu_alpha", 1.702),
                     settings.positive("swiglu_limit", 7)};
  for (LayerConfig& layer : model.layers) {
    layer.attention().sinks = "self_attn.sinks";
    layer.modules.router = "mlp.router";
    layer.mlp.size = 0;
    layer.experts = experts;
  }
  return model;
}

}  // namespace cohort::policy::families
