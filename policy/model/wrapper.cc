#include "policy/model/wrapper.h"

namespace cohort::policy {

std::optional<std::string> unwrapped_name(std::string_view name) {
  const auto strip = [&](std::string_view prefix) {
    const bool is_there = name.starts_with(prefix);
    if (is_there) name.remove_prefix(prefix.size());
    return is_there;
  };
  // Versions of transformers differ in which of the two "model." they write.
  strip("model.");
  // Qwen2.5-VL's files have the text model's own names.
  const bool is_text = strip("language_model.") || strip("text_model.") ||
                       name.starts_with("layers.") || name.starts_with("embed_tokens.") ||
                       name.starts_with("norm.");
  strip("model.");
  if (name.starts_with("lm_head.")) return std::string(name);
  return is_text ? std::optional("model." + std::string(name)) : std::nullopt;
}

std::string wrapped_name(std::string_view name, const std::string& module) {
  return "model." + module + std::string(name.substr(name.find('.')));
}

}  // namespace cohort::policy
