// Llama 1 to 3, and the many models that take its form.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig llama(const Settings& settings) {
  ModelConfig model = read_decoder(settings);
  read_attention_bias(settings, model);
  for (LayerConfig& layer : model.layers) layer.mlp.bias = settings.get<bool>("mlp_bias", false);
  return model;
}

}  // namespace cohort::policy::families
