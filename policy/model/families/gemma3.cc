// Gemma 3 has a norm on both sides of each branch, and a window in five of every six layers.
#include "policy/model/families/family.h"

namespace cohort::policy::families {

ModelConfig gemma3(Settings settings) {
  // The larger models' files leave out every key that has its default.
  settings.add_defaults({{"vocab_size", 262208},
                         {"pad_token_id", 0},
                         {"hidden_size", 2304},
                         {"intermediate_size", 9216},
                         {"num_hidden_layers", 26},
                         {"num_attention_heads", 8},
                         {"num_key_value_heads", 4},
                         {"head_dim", 256},
                         {"max_position_embeddings", 131072},
                         {"sliding_window", 4096},
                         {"rope_theta", 1e6},
                         {"tie_word_embeddings", true}});
  settings.expect("use_bidirectional_attention", false);
  settings.expect("attn_logit_softcapping", nullptr);
  settings.expect("final_logit_softcapping", nullptr);
  settings.expect("hidden_activation", "gelu_pytorch_tanh");
  settings.values["hidden_act"] = "gelu_pytorch_tanh";

  ModelConfig model = read_decoder(settings);
  model.norms_add_one = true;
  model.embedding_scale = std::sqrt(model.hidden_size);
  model.rounds_embedding_scale = true;
  read_attention_bias(settings, model);
  const int64_t period = settings.size("sliding_window_pattern", kMaxCount, 6);
  read_windows(settings, model, [&](int64_t layer) { return (layer + 1) % period != 0; });
  read_rope_by_layer_type(settings, model, settings.positive("rope_local_base_freq", 10000));
  for (LayerConfig& layer : model.layers) {
    layer.attention().score_divisor = std::sqrt(settings.positive("query_pre_attn_scalar", 256));
    layer.attention().sees_whole_images = true;
    use_sandwich_norms(layer);
  }
  return model;
}

}  // namespace cohort::policy::families
