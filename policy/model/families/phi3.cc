// Phi-3 and Phi-4 fuse their projections, and may rotate only a part of each head.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig phi3(Settings settings) {
  settings.add_defaults({{"max_position_embeddings", 4096},
                         {"original_max_position_embeddings", 4096},
                         {"pad_token_id", 32000},
                         {"rms_norm_eps", 1e-5}});
  settings.values.erase("layer_types");  // its window, if it has one, is in every layer
  if (const auto type = settings.section("rope_scaling").get<std::string>("type", "");
      type == "su" || type == "yarn") {
    settings.values["rope_scaling"]["rope_type"] = "longrope";  // which had these names at first
  }

  ModelConfig model = read_decoder(settings, RopeOn::kPartsOfHeads);
  for (const char* key : {"resid_pdrop", "embd_pdrop"})
    model.has_dropout |= settings.get<double>(key, 0) != 0;
  read_windows(settings, model, [](int64_t /*layer*/) { return true; });
  for (LayerConfig& layer : model.layers) {
    layer.attention().qkv = {"self_attn.qkv_proj"};
    layer.modules.gate_up = {"mlp.gate_up_proj"};
  }
  return model;
}

}  // namespace cohort::policy::families
