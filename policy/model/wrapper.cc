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
  const bool is_text = strip("language_model.");
  strip("model.");
  if (name.starts_with("lm_head.")) return std::string(name);
  return is_text ? std::optional("model." + std::string(name)) : std::nullopt;
}

std::string wrapped_name(std::string_view name) {
  return "model.language_model" + std::string(name.substr(name.find('.')));
}

}  // namespace cohort::policy
