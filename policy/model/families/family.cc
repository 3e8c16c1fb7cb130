#include "policy/model/families/family.h"

namespace cohort::policy::families {
namespace {

Activation read_activation(const Settings& settings) {
  const auto name = settings.get<std::string>("hidden_act", "silu");
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh") return Activation::kGeluTanh;
  settings.refuse("hidden_act", "cohort supports only silu and gelu_pytorch_tanh");
}

AttentionConfig read_attention(const Settings& settings, const ModelConfig& model, RopeOn rope_on) {
  const int64_t heads = settings.size("num_attention_heads", kMaxCount);
  AttentionConfig attention{
      .heads = heads,
      .kv_heads = settings.size("num_key_value_heads", kMaxCount, heads),
      .head_dim = settings.size("head_dim", kMaxCount, model.hidden_size / heads)};
  if (heads % attention.kv_heads != 0)
    settings.refuse("num_key_value_heads", "it must divide num_attention_heads");
  if (attention.head_dim % 2 != 0) settings.refuse("head_dim", "RoPE needs an even head size");

  Settings rope = rope_section(settings);
  // Older files have these keys at the top level.
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (settings.has(key) && !rope.has(key)) rope.values[key] = settings.values[key];
  }
  if (const char* key = "original_max_position_embeddings"; settings.has(key))
    rope.values[key] = settings.values[key];
  if (rope_on == RopeOn::kWholeHeads) rope.expect("partial_rotary_factor", 1);
  settings.expect("rope_interleaved", false);
  attention.rope = read_rope(rope, attention.head_dim, model.max_positions);
  return attention;
}

}  // namespace

ModelConfig read_decoder(const Settings& settings, RopeOn rope_on) {
  ModelConfig model{.vocab_size = settings.size("vocab_size", 4 * kMaxWidth),
                    .hidden_size = settings.size("hidden_size", kMaxWidth),
                    .rms_norm_eps = settings.positive("rms_norm_eps", 1e-6),
                    .tied_head = settings.get<bool>("tie_word_embeddings", false),
                    .has_dropout = settings.get<double>("attention_dropout", 0) != 0,
                    .max_positions = settings.size("max_position_embeddings", kMaxPositions, 2048)};
  if (settings.has("pad_token_id")) {
    const auto id = settings.get<int64_t>("pad_token_id");
    model.padding_id = id < 0 ? id + model.vocab_size : id;
  }
  const LayerConfig layer{
      Attention(read_attention(settings, model, rope_on)),
      {settings.size("intermediate_size", kMaxWidth), read_activation(settings)}};
  model.layers.assign(settings.size("num_hidden_layers", kMaxCount), layer);
  return model;
}

Settings rope_section(const Settings& settings) {
  return settings.section(settings.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

void read_axes(const Settings& settings, ModelConfig& model, Axes order,
               const std::vector<int32_t>& by_default) {
  const Settings rope = rope_section(settings);
  const auto counts = rope.get<std::vector<int32_t>>("mrope_section", by_default);
  if (counts.size() != 3) rope.refuse("mrope_section", "it must hold three numbers");
  for (LayerConfig& layer : model.layers) {
    RopeConfig& own = layer.attention().rope;
    for (int64_t pair = 0; pair < own.width(layer.attention().head_dim) / 2; ++pair) {
      const auto turn = static_cast<int32_t>(pair % 3);
      const int32_t section = pair < counts[0] ? 0 : pair - counts[0] < counts[1] ? 1 : 2;
      own.axes.push_back(order == Axes::kInSections ? section : pair / 3 < counts[turn] ? turn : 0);
    }
  }
}

void read_attention_bias(const Settings& settings, ModelConfig& model) {
  for (LayerConfig& layer : model.layers) {
    layer.attention().qkv_bias = layer.attention().output_bias =
        settings.get<bool>("attention_bias", false);
  }
}

ExpertsConfig read_experts(const Settings& settings, int64_t count, int64_t active, int64_t size) {
  constexpr int64_t kMaxExperts = 256;  // a token's choice of one travels as a byte
  count = settings.size(settings.has("num_experts") ? "num_experts" : "num_local_experts",
                        kMaxExperts, count);
  return {count, settings.size("num_experts_per_tok", count, active), size};
}

void use_sandwich_norms(LayerConfig& layer) {
  layer.attention().qk_norm = QkNorm::kEachHead;
  layer.modules.mixer_output_norm = "post_attention_layernorm";
  layer.modules.mlp_norm = "pre_feedforward_layernorm";
  layer.modules.mlp_output_norm = "post_feedforward_layernorm";
}

void read_windows(const Settings& settings, ModelConfig& model,
                  const std::function<bool(int64_t)>& by_default) {
  if (!settings.has("sliding_window")) return;
  std::vector<std::string> types;
  if (settings.has("layer_types"))
    types = read_by_layer<std::string>(settings, "layer_types", model);
  for (const std::string& type : types) {
    if (type != "full_attention" && type != "sliding_attention")
      settings.refuse("layer_types", "cohort supports only full_attention and sliding_attention");
  }
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    if (types.empty() ? !by_default(i) : types[i] != "sliding_attention") continue;
    model.layers[i].attention().window =
        static_cast<int32_t>(settings.size("sliding_window", kMaxPositions));
  }
}

void read_rope_by_layer_type(const Settings& settings, ModelConfig& model, double windowed_theta) {
  if (!settings.has("sliding_window")) settings.refuse("sliding_window", "the model needs it");
  const Settings by_type = settings.section("rope_parameters");
  if (by_type.has("rope_type"))
    settings.refuse("rope_parameters", "it must have a part for each of the layer_types");
  Settings windowed = by_type.section("sliding_attention");
  windowed.add_defaults({{"rope_theta", windowed_theta}});
  Settings full = by_type.section("full_attention");
  full.values.update(settings.section("rope_scaling").values);
  full.add_defaults({{"rope_theta", settings.positive("rope_theta")}});
  for (LayerConfig& layer : model.layers) {
    const Settings& rope = layer.attention().window > 0 ? windowed : full;
    rope.expect("partial_rotary_factor", 1);
    layer.attention().rope = read_rope(rope, layer.attention().head_dim, model.max_positions);
  }
}

}  // namespace cohort::policy::families
