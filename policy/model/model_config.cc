#include "policy/model/model_config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <functional>
#include <map>
#include <ranges>

#include "policy/model/families/family.h"
#include "policy/model/quantization_config.h"
#include "policy/model/wrapper.h"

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
    {"qwen2_5_vl_text", {families::qwen2_5_vl, "Qwen2_5_VLForConditionalGeneration"}},
    {"qwen3", {families::qwen3, "Qwen3ForCausalLM"}},
    {"qwen3_5_moe_text", {families::qwen3_5_moe, "Qwen3_5MoeForCausalLM"}},
    {"qwen3_5_text", {families::qwen3_5, "Qwen3_5ForCausalLM"}},
    {"qwen3_moe", {families::qwen3_moe, "Qwen3MoeForCausalLM"}},
    {"qwen3_vl_text", {families::qwen3_vl, "Qwen3VLForConditionalGeneration"}},
    {"smollm3", {families::smollm3, "SmolLM3ForCausalLM"}}};

/// A model_type that wraps a text model. Its first three fields are transformers' defaults.
struct Wrapper {
  std::string text_type;
  std::optional<int32_t> placeholder;  // none if cohort cannot give it images
  std::optional<bool> tied_head;       // none if that is as the text model says
  std::string module = "language_model";
};

const std::map<std::string, Wrapper> kWrappers = {
    {"gemma3", {"gemma3_text", 262144, true}},
    {"gemma4", {"gemma4_text", 258880, true}},
    {"gemma4_unified", {"gemma4_unified_text", {}, true}},
    {"idefics3", {"llama", 128257, false, "text_model"}},
    {"mistral3", {"mistral", {}, true}},
    {"qwen2_5_vl", {"qwen2_5_vl_text", 151655}},
    {"qwen3_5", {"qwen3_5_text", 248056, false}},
    {"qwen3_5_moe", {"qwen3_5_moe_text", 248056, false}},
    {"qwen3_vl", {"qwen3_vl_text", 151655, false}},
    {"smolvlm", {"llama", 128257, false, "text_model"}}};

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
  const auto found = kWrappers.find(settings.get<std::string>("model_type", ""));
  if (found == kWrappers.end()) return text_model_of(settings);
  const Wrapper& wrapper = found->second;
  Settings text = settings.section("text_config");
  if (found->first == "qwen2_5_vl" && text.values.empty()) {  // as it is published
    text.values = settings.values;
    text.values.erase("model_type");
  }
  text.add_defaults({{"model_type", wrapper.text_type}});
  ModelConfig model = text_model_of(text);
  model.wrapped_as = wrapper.module;
  if (wrapper.placeholder) {
    const char* key = settings.has("image_token_index") ? "image_token_index" : "image_token_id";
    model.placeholder = settings.get<int32_t>(key, wrapper.placeholder);
  }
  model.quantization = read_quantization(settings);
  model.tied_head =
      settings.get<bool>("tie_word_embeddings", wrapper.tied_head.value_or(model.tied_head));
  add_eos_ids(settings, model.eos_ids);
  return model;
}

}  // namespace

bool ModelConfig::is_written_beside_original() const {
  return is_wrapped() || !frozen.empty() ||
         std::ranges::any_of(layers, [](const LayerConfig& layer) {
           return layer.experts || !layer.modules.output_scale.empty();
         });
}

std::string ModelConfig::loaded_name(std::string_view name) const {
  return is_wrapped() ? wrapped_name(name, wrapped_as) : std::string(name);
}

bool ModelConfig::sees_whole_images() const {
  return std::ranges::any_of(attentions_of(*this), &Attention::sees_whole_images);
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
