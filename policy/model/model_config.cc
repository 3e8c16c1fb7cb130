#include "policy/model/model_config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <functional>
#include <map>
#include <ranges>

#include "policy/model/families/family.h"
#include "policy/model/quantization_config.h"

namespace cohort::policy {
namespace {

using nlohmann::json;

struct Family {
  std::function<ModelConfig(Settings)> read;
  std::string architecture;
};

/// By model_type.
const std::map<std::string, Family> kFamilies = {
    {"gemma3_text", {families::gemma3, "Gemma3ForCausalLM"}},
    {"gemma4_text", {families::gemma4, "Gemma4ForCausalLM"}},
    {"gemma4_unified_text", {families::gemma4_unified, "Gemma4UnifiedForCausalLM"}},
    {"gpt_oss", {families::gpt_oss, "GptOssForCausalLM"}},
    {"granite", {families::granite, "GraniteForCausalLM"}},
    {"granitemoe", {families::granite_moe, "GraniteMoeForCausalLM"}},
    {"granitemoehybrid", {families::granite4, "GraniteMoeHybridForCausalLM"}},
    {"llama", {families::llama, "LlamaForCausalLM"}},
    {"ministral", {families::mistral, "MinistralForCausalLM"}},
    {"ministral3", {families::ministral3, "Ministral3ForCausalLM"}},
    {"mistral", {families::mistral, "MistralForCausalLM"}},
    {"olmo2", {families::olmo2, "Olmo2ForCausalLM"}},
    {"olmo3", {families::olmo3, "Olmo3ForCausalLM"}},
    {"phi3", {families::phi3, "Phi3ForCausalLM"}},
    {"qwen2", {families::qwen2, "Qwen2ForCausalLM"}},
    {"qwen3", {families::qwen3, "Qwen3ForCausalLM"}},
    {"qwen3_5_moe_text", {families::qwen3_5_moe, "Qwen3_5MoeForCausalLM"}},
    {"qwen3_5_text", {families::qwen3_5, "Qwen3_5ForCausalLM"}},
    {"qwen3_moe", {families::qwen3_moe, "Qwen3MoeForCausalLM"}},
    {"smollm3", {families::smollm3, "SmolLM3ForCausalLM"}}};

/// The model_types that wrap a text model, each with the one that its text_config has by default.
const std::map<std::string, std::string> kWrappers = {{"gemma3", "gemma3_text"},
                                                      {"gemma4", "gemma4_text"},
                                                      {"gemma4_unified", "gemma4_unified_text"},
                                                      {"mistral3", "mistral"},
                                                      {"qwen3_5", "qwen3_5_text"},
                                                      {"qwen3_5_moe", "qwen3_5_moe_text"}};

void add_eos_ids(const Settings& settings, std::vector<int32_t>& ids) {
  const std::string key = "eos_token_id";
  if (!settings.has(key)) return;
  if (settings.values[key].is_array()) {
    std::ranges::copy(settings.get<std::vector<int32_t>>(key), std::back_inserter(ids));
  } else {
    ids.push_back(settings.get<int32_t>(key));
  }
}

/// The attention of each layer that has it.
auto attentions_of(auto& model) {
  return model.layers | std::views::transform([](auto& layer) {
           return std::any_cast<Attention>(&layer.mixer.value);
         }) |
         std::views::filter([](const Attention* attention) { return attention != nullptr; });
}

/// YaRN may reach past max_position_embeddings, and a window that spans the context is none.
void settle_context(ModelConfig& model) {
  for (const Attention* attention : attentions_of(model)) {
    const RopeConfig& rope = attention->rope;
    if (rope.type != RopeType::kYarn) continue;
    const double stretched = std::min<double>(rope.factor * rope.original_positions, kMaxPositions);
    model.max_positions = std::max(model.max_positions, static_cast<int64_t>(stretched));
  }
  for (Attention* attention : attentions_of(model)) {
    if (attention->window >= model.max_positions) attention->window = 0;
  }
}

ModelConfig text_model_of(const Settings& settings) {
  const auto found = kFamilies.find(settings.get<std::string>("model_type", ""));
  if (found == kFamilies.end()) {
    settings.refuse("model_type", fmt::format("cohort supports only {}, and the text models in {}",
                                              fmt::join(std::views::keys(kFamilies), ", "),
                                              fmt::join(std::views::keys(kWrappers), ", ")));
  }
  // Without code of its own, a model is what its model_type says, as in transformers.
  if (settings.has("auto_map"))
    settings.expect("architectures", json::array({found->second.architecture}));
  ModelConfig model = found->second.read(settings);
  model.quantization = read_quantization(settings);
  settle_context(model);
  add_eos_ids(settings, model.eos_ids);
  return model;
}

ModelConfig model_config_of(const Settings& settings) {
  const auto wrapper = kWrappers.find(settings.get<std::string>("model_type", ""));
  if (wrapper == kWrappers.end()) return text_model_of(settings);
  Settings text = settings.section("text_config");
  text.add_defaults({{"model_type", wrapper->second}});
  ModelConfig model = text_model_of(text);
  model.is_wrapped = true;
  model.quantization = read_quantization(settings);
  model.tied_head = settings.get<bool>("tie_word_embeddings", !wrapper->first.starts_with("qwen"));
  add_eos_ids(settings, model.eos_ids);
  return model;
}

}  // namespace

bool ModelConfig::is_written_beside_original() const {
  return is_wrapped || !frozen.empty() || std::ranges::any_of(layers, [](const LayerConfig& layer) {
           return layer.experts || !layer.modules.output_scale.empty();
         });
}

int64_t ModelConfig::experts_per_token() const {
  int64_t sum = 0;
  for (const LayerConfig& layer : layers) sum += layer.experts ? layer.experts->active : 0;
  return sum;
}

int32_t ModelConfig::window() const {
  int32_t widest = 0;
  for (const LayerConfig& layer : layers) widest = std::max(widest, layer.mixer->needs().window);
  return widest;
}

int64_t ModelConfig::short_context() const {
  for (const Attention* attention : attentions_of(*this)) {
    const RopeConfig& rope = attention->rope;
    if (rope.type == RopeType::kLong) return static_cast<int64_t>(rope.original_positions);
  }
  return 0;
}

void ModelConfig::use_long_rope() {
  for (Attention* attention : attentions_of(*this)) attention->rope.is_long = true;
}

ModelConfig parse_model_config(std::string_view text) {
  return model_config_of({"config.json", json::parse(text)});
}

ModelConfig read_model_config(const std::filesystem::path& folder) {
  ModelConfig config = model_config_of(read_model_json(folder / "config.json"));
  std::ranges::copy(read_generation_config(folder).eos_ids, std::back_inserter(config.eos_ids));
  return config;
}

GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const auto path = folder / "generation_config.json";
  if (!std::filesystem::exists(path)) return {};
  const Settings settings = read_model_json(path);
  GenerationConfig config{.suppressed_ids = settings.get<std::vector<int32_t>>(
                              "suppress_tokens", std::vector<int32_t>())};
  add_eos_ids(settings, config.eos_ids);
  return config;
}

}  // namespace cohort::policy
