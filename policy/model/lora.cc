#include "policy/model/lora.h"

#include <fmt/ranges.h>
#include <cmath>
#include <regex>

#include "base/errors.h"
#include "policy/model/layout.h"
#include "policy/model/settings.h"

namespace cohort::policy {
namespace {

constexpr int64_t kMaxRank = 1 << 12;

/// PEFT gains variants with every version, so only settings known to be harmless may be on.
void refuse_variants(const Settings& settings) {
  static const std::set<std::string> understood = {"alpha_pattern",
                                                   "auto_mapping",
                                                   "base_model_name_or_path",
                                                   "bias",
                                                   "ensure_weight_tying",
                                                   "eva_config",
                                                   "exclude_modules",
                                                   "fan_in_fan_out",
                                                   "inference_mode",
                                                   "init_lora_weights",
                                                   "layers_pattern",
                                                   "layers_to_transform",
                                                   "lora_alpha",
                                                   "lora_dropout",
                                                   "megatron_core",
                                                   "peft_type",
                                                   "peft_version",
                                                   "qalora_group_size",
                                                   "r",
                                                   "rank_pattern",
                                                   "revision",
                                                   "runtime_config",
                                                   "target_modules",
                                                   "target_parameters",
                                                   "task_type",
                                                   "use_rslora"};
  const std::string reason = fmt::format("cohort computes only plain LoRA. {}", kMergeRemedy);
  for (const auto& [key, value] : settings.values.items()) {
    if (!understood.contains(key) && !value.empty() && value != false) settings.refuse(key, reason);
  }
  const auto require = [&](const std::string& key, const std::vector<nlohmann::json>& harmless) {
    if (settings.has(key) && std::ranges::count(harmless, settings.values[key]) == 0)
      settings.refuse(key, reason);
  };
  require("peft_type", {"LORA"});
  require("bias", {"none"});
  // PiSSA and similar methods change the base weights as the adapter loads.
  require("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
}

/// The full names of the modules that LoRA can adapt, layer by layer, under their target.
std::map<std::string, std::vector<std::string>, std::less<>> modules_by_target(
    const ModelConfig& model) {
  std::map<std::string, std::vector<std::string>, std::less<>> all;
  for (const Parameter& matrix : block_matrices_of(model)) {
    const std::string module =
        matrix.role.use == Use::kExperts ? matrix.name : module_of(matrix.name);
    all[target_of(module)].push_back(module);
  }
  return all;
}

bool is_of_experts(std::string_view target) { return target.starts_with("experts."); }

/// Whether PEFT adapts it as a parameter, since it is no nn.Linear.
bool is_parameter(std::string_view target) { return is_of_experts(target) || target == "router"; }

/// Reads rank_pattern or alpha_pattern, by target. PEFT itself writes them for fused experts.
template <typename Number>
std::map<std::string, Number> read_pattern(const Settings& settings, const std::string& key,
                                           const ModelConfig& model) {
  static const std::regex of_experts(
      R"((\.\*\\\.)?((mlp\\?\.)?experts\\?\.(gate_up|down)_proj|gate_up_proj))");
  std::map<std::string, Number> by_target;
  const Settings pattern = settings.section(key);
  for (const auto& [name, value] : pattern.values.items()) {
    if (model.experts_per_token() == 0 || name.size() > 100 || !std::regex_match(name, of_experts))
      settings.refuse(key, fmt::format("only the experts may have their own. {}", kMergeRemedy));
    by_target[name.ends_with("down_proj") ? "experts.down_proj" : "experts.gate_up_proj"] =
        std::is_integral_v<Number> ? static_cast<Number>(pattern.size(name, kMaxRank))
                                   : static_cast<Number>(pattern.positive(name));
  }
  return by_target;
}

/// On a model with experts, PEFT takes short names such as up_proj to mean the experts too.
void write_full_names(nlohmann::json& settings, const ModelConfig& model) {
  settings["target_modules"] = nlohmann::json::array();
  for (const auto& [target, modules] : modules_by_target(model)) {
    for (const std::string& module : modules) {
      if (!model.lora.adapts(module)) continue;
      settings[is_parameter(target) ? "target_parameters" : "target_modules"].push_back(
          model.loaded_name(module) + (target == "router" ? ".weight" : ""));
    }
  }
  if (!model.lora.ranks.empty()) settings["rank_pattern"] = model.lora.ranks;
  if (!model.lora.alphas.empty()) settings["alpha_pattern"] = model.lora.alphas;
}

}  // namespace

std::string target_of(std::string_view module) {
  const std::string name(module.substr(module.rfind('.') + 1));
  if (module.ends_with(".experts." + name)) return "experts." + name;
  return name == "gate" ? "router" : name;
}

bool LoraConfig::adapts(std::string_view module) const {
  return rank > 0 && std::ranges::count(targets, target_of(module)) > 0 &&
         std::ranges::count(excluded, module) == 0;
}

int64_t LoraConfig::rank_of(std::string_view module) const {
  const auto own = ranks.find(target_of(module));
  return own == ranks.end() ? rank : own->second;
}

double LoraConfig::scale_of(std::string_view module) const {
  const auto own = alphas.find(target_of(module));
  const auto divisor = static_cast<double>(rank_of(module));
  return (own == alphas.end() ? alpha : own->second) / (rslora ? std::sqrt(divisor) : divisor);
}

LoraConfig resolve_targets(LoraConfig config, const ModelConfig& model) {
  if (config.rank == 0) return config;
  const auto modules = modules_by_target(model);
  std::vector<std::string> all;
  for (const std::string_view name : kProjections) {
    if (modules.contains(name)) all.emplace_back(name);
  }
  const auto has = [&](const std::string& target) { return std::ranges::count(all, target) > 0; };
  const bool lacks_llamas =
      config.targets == LoraConfig().targets && !std::ranges::all_of(config.targets, has);
  if (lacks_llamas || config.targets.front() == kAllLinear) {
    config.targets = all;
    std::erase_if(config.targets, is_parameter);
  }
  for (const std::string& target : config.targets) {
    if (has(target)) continue;
    throw BadInput(fmt::format("model.lora.targets has {}, but this model's projections are {}.",
                               target, fmt::join(all, ", ")));
  }
  return config;
}

LoraConfig read_adapter_config(const std::filesystem::path& folder,
                               const std::set<std::string>& factors, const ModelConfig& model) {
  const Settings settings = read_model_json(folder / kAdapterConfig);
  refuse_variants(settings);
  LoraConfig config{.rank = settings.size("r", kMaxRank),
                    .alpha = settings.positive("lora_alpha"),
                    .targets = {},
                    .rslora = settings.get<bool>("use_rslora", false),
                    .ranks = read_pattern<int64_t>(settings, "rank_pattern", model),
                    .alphas = read_pattern<double>(settings, "alpha_pattern", model)};
  // The names of experts' factors do not tell which of the two matrices they adapt.
  const auto parameters =
      settings.get<std::vector<std::string>>("target_parameters", std::vector<std::string>());
  const auto is_targeted = [&](const std::string& module) {
    const std::string name = "." + model.loaded_name(module);
    return std::ranges::any_of(parameters, [&](auto& end) { return name.ends_with("." + end); });
  };
  auto modules = modules_by_target(model);
  for (const std::string_view name : kProjections) {
    std::vector<std::string>& absent = modules[std::string(name)];
    const auto has_factors = [&](const std::string& module) {
      return is_of_experts(name) ? is_targeted(module)
                                 : factors.contains(factor_name(module, Use::kFactorA));
    };
    if (std::erase_if(absent, has_factors) == 0) continue;
    config.targets.emplace_back(name);
    std::ranges::copy(absent, std::back_inserter(config.excluded));
  }
  if (config.targets.empty()) {
    throw BadInput(
        fmt::format("The adapter in {} holds no factor of a block's projection.", folder.string()));
  }
  return config;
}

void write_adapter_config(const std::filesystem::path& folder, const ModelConfig& model,
                          const std::string& base, const std::string& revision) {
  const LoraConfig& config = model.lora;
  nlohmann::json settings = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base},
      {"revision", revision.empty() ? nlohmann::json() : nlohmann::json(revision)},
      {"r", config.rank},
      {"lora_alpha", config.alpha},
      {"lora_dropout", 0.0},
      {"target_modules", config.targets}};
  if (config.rslora) settings["use_rslora"] = true;
  if (model.is_wrapped()) {  // whose vision tower has modules of the same names
    settings["target_modules"] =
        fmt::format(R"(.*{}\..*\.({}))", model.wrapped_as, fmt::join(config.targets, "|"));
  }
  for (const std::string& module : config.excluded)
    settings["exclude_modules"].push_back(model.loaded_name(module));
  if (model.experts_per_token() > 0) {
    settings.erase("exclude_modules");
    write_full_names(settings, model);
  }
  write_json(folder / kAdapterConfig, settings);
}

}  // namespace cohort::policy
