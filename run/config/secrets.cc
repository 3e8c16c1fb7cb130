#include "run/config/secrets.h"

#include <regex>

namespace cohort::run {

nlohmann::json without_secrets(nlohmann::json value, const std::string& name) {
  constexpr size_t kLongestSearched = 4096;  // std::regex recurses for each character
  const auto pattern = [](const char* text) { return std::regex(text, std::regex::icase); };
  static const std::regex sure_name = pattern(
      "secret|passw|credential|authorization|cookie|api.?key|(access|auth|hf|hub).?(key|token)");
  static const std::regex likely_name = pattern("key|token|auth|bearer");
  static const std::regex likely_value(R"((?=\S*\d)[^\s<]{12,})");
  static const std::regex in_text =
      pattern(R"((://(?=[^/\s@]+@)|[?&][\w-]*(?:key|token|secret|password|sig|signature)=)"
              R"(|\bbearer (?=\S{12})|\b(?=(?:sk|hf|gsk|ghp)[-_][\w-]{16}))[^\s&@]+)");

  if (value.is_structured()) {
    for (const auto& [inner, item] : value.items())
      item = without_secrets(item, value.is_object() ? inner : name);
  }
  if (!value.is_string()) return value;
  const std::string text = value;
  if (name.size() <= kLongestSearched && std::regex_search(name, sure_name)) return "[hidden]";
  if (text.size() > kLongestSearched) return value;
  if (std::regex_search(name, likely_name) && std::regex_match(text, likely_value))
    return "[hidden]";
  return std::regex_replace(text, in_text, "$1[hidden]");
}

}  // namespace cohort::run
