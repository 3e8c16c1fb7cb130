#include "policy/model/model_config.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "policy/model/settings.h"

namespace cohort::policy {
namespace {

using nlohmann::json;

/// transformers' defaults for keys that a config.json leaves out.
struct Family {
  std::string architecture;
  int64_t max_positions;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_dim;
};

Family read_family(const Settings& settings) {
  static const std::map<std::string, Family> families = {
      {"llama", {"LlamaForCausalLM", 2048, {}, {}}},
      {"mistral", {"MistralForCausalLM", 131072, 8, {}}},
      {"qwen2", {"Qwen2ForCausalLM", 32768, 32, {}}},
      {"qwen3", {"Qwen3ForCausalLM", 32768, 32, 128}}};
  const auto found = families.find(settings.get<std::string>("model_type", ""));
  if (found == families.end()) {
    settings.refuse("model_type", "cohort supports only llama, mistral, qwen2 and qwen3");
  }
  // Without code of its own, a model is what its model_type says, as in transformers.
  if (settings.has("auto_map"))
    settings.expect("architectures", json::array({found->second.architecture}));
  if (settings.get<std::string>("hidden_act", "") != "swish") settings.expect("hidden_act", "silu");
  settings.expect("rope_interleaved", false);
  if (settings.has("quantization_config")) {
    settings.refuse("quantization_config",
                    "cohort trains no quantised model. Name its 16-bit original in model.path, or "
                    "in model.base if it is an adapter's base");
  }
  return found->second;
}

void read_yarn(const Settings& rope, int64_t max_positions, RopeConfig& config) {
  config.original_positions =
      rope.positive("original_max_position_embeddings", static_cast<double>(max_positions));
  config.factor =
      rope.positive("factor", static_cast<double>(max_positions) / config.original_positions);
  config.beta_fast = rope.positive("beta_fast", 32);
  config.beta_slow = rope.positive("beta_slow", 1);
  config.truncate = rope.get<bool>("truncate", true);
  const auto gain = [&](double mscale) {
    return config.factor <= 1 ? 1 : (0.1 * mscale * std::log(config.factor)) + 1;
  };
  const auto mscale = rope.get<double>("mscale", 0);
  const auto mscale_all = rope.get<double>("mscale_all_dim", 0);
  const bool both = mscale != 0 && mscale_all != 0;
  config.attention_factor =
      rope.positive("attention_factor", both ? gain(mscale) / gain(mscale_all) : gain(1));
}

RopeConfig read_rope(const Settings& settings, int64_t max_positions) {
  // transformers 5 moved rope_scaling and rope_theta into rope_parameters.
  const std::string key = settings.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Settings rope{settings.path, settings.get<json::object_t>(key, json::object_t{})};
  settings.expect("partial_rotary_factor", 1);
  rope.expect("partial_rotary_factor", 1);

  RopeConfig config{.theta = rope.positive("rope_theta", settings.positive("rope_theta", 10000))};
  const std::string type_key = rope.has("rope_type") ? "rope_type" : "type";
  const auto type = rope.get<std::string>(type_key, "default");
  if (type == "linear") {
    config.type = RopeType::kLinear;
    config.factor = rope.positive("factor");
  } else if (type == "llama3") {
    config.type = RopeType::kLlama3;
    config.factor = rope.positive("factor");
    config.original_positions =
        rope.positive("original_max_position_embeddings", static_cast<double>(max_positions));
    config.low_freq_factor = rope.positive("low_freq_factor");
    config.high_freq_factor = rope.positive("high_freq_factor");
  } else if (type == "yarn") {
    config.type = RopeType::kYarn;
    read_yarn(rope, max_positions, config);
  } else if (type != "default") {
    rope.refuse(type_key, "cohort supports only default, linear, llama3 and yarn RoPE");
  }
  return config;
}

bool uses_sliding_window(const Settings& settings, const std::string& type, int64_t layers) {
  if (settings.values.contains("sliding_window") && !settings.has("sliding_window")) return false;
  if (type == "mistral") return true;
  if (type == "llama" || !settings.get<bool>("use_sliding_window", false)) return false;
  if (!settings.has("layer_types")) return settings.get<int64_t>("max_window_layers", 28) < layers;
  const auto types = settings.get<std::vector<std::string>>("layer_types");
  return std::ranges::count(types, "sliding_attention") > 0;
}

void add_eos_ids(const Settings& settings, std::vector<int32_t>& ids) {
  const std::string key = "eos_token_id";
  if (!settings.has(key)) return;
  if (settings.values[key].is_array()) {
    std::ranges::copy(settings.get<std::vector<int32_t>>(key), std::back_inserter(ids));
  } else {
    ids.push_back(settings.get<int32_t>(key));
  }
}

ModelConfig model_config_of(const Settings& settings) {
  constexpr int64_t kMaxWidth = 1 << 20;
  constexpr int64_t kMaxCount = 1 << 12;
  constexpr int64_t kMaxPositions = 1 << 24;  // fp32 tells no larger positions apart
  const Family family = read_family(settings);
  const auto type = settings.get<std::string>("model_type");

  ModelConfig config;
  config.vocab_size = settings.size("vocab_size", 4 * kMaxWidth);
  config.hidden_size = settings.size("hidden_size", kMaxWidth);
  config.intermediate_size = settings.size("intermediate_size", kMaxWidth);
  config.layers = settings.size("num_hidden_layers", kMaxCount);
  config.heads = settings.size("num_attention_heads", kMaxCount);
  const bool stated = settings.values.contains("num_key_value_heads");  // null means all heads
  config.kv_heads = settings.size("num_key_value_heads", kMaxCount,
                                  stated ? config.heads : family.kv_heads.value_or(config.heads));
  if (config.heads % config.kv_heads != 0) {
    settings.refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  config.head_dim = settings.size("head_dim", kMaxCount,
                                  family.head_dim.value_or(config.hidden_size / config.heads));
  if (config.head_dim % 2 != 0) settings.refuse("head_dim", "RoPE needs an even head size");
  config.rms_norm_eps = settings.positive("rms_norm_eps", 1e-6);
  config.has_dropout = settings.get<double>("attention_dropout", 0) != 0;
  config.tied_head = settings.get<bool>("tie_word_embeddings", false);
  config.output_bias =
      (type == "llama" || type == "qwen3") && settings.get<bool>("attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.output_bias;
  config.mlp_bias = type == "llama" && settings.get<bool>("mlp_bias", false);
  config.qk_norm = type == "qwen3";

  config.max_positions =
      settings.size("max_position_embeddings", kMaxPositions, family.max_positions);
  config.rope = read_rope(settings, config.max_positions);
  if (config.rope.type == RopeType::kYarn) {
    const double stretched = config.rope.factor * config.rope.original_positions;
    config.max_positions = std::max(
        config.max_positions, static_cast<int64_t>(std::min<double>(stretched, kMaxPositions)));
  }
  if (uses_sliding_window(settings, type, config.layers)) {
    const int64_t window = settings.size("sliding_window", kMaxPositions, 4096);
    if (window < config.max_positions) config.sliding_window = window;
  }

  add_eos_ids(settings, config.eos_ids);
  return config;
}

}  // namespace

ModelConfig parse_model_config(std::string_view text) {
  return model_config_of({"config.json", json::parse(text)});
}

ModelConfig read_model_config(const std::filesystem::path& folder) {
  ModelConfig config = model_config_of(read_model_json(folder / "config.json"));
  if (const auto path = folder / "generation_config.json"; std::filesystem::exists(path)) {
    add_eos_ids(read_model_json(path), config.eos_ids);
  }
  return config;
}

}  // namespace cohort::policy
