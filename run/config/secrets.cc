#include "run/config/secrets.h"

#include <regex>

namespace cohort::run {

nlohmann::json without_secrets(nlohmann::json value, const std::string& name) {
  constexpr size_t kShortestKey = 8;
  constexpr size_t kLongestSearched = 4096;  // std::regex recurses for each character
  const auto pattern = [](const char* text) { return std::regex(text, std::regex::icase); };
  static const std::regex password = pattern("secret|passw|credential|authorization|cookie");
  static const std::regex key = pattern("(key|token|auth|bearer)s?$");
  static const std::regex in_text = pattern(
      R"((://[^/\s:@]*:|[?&][\w-]*(?:key|token|secret|password|sig|signature)=|\bbearer |\b(?=(?:sk|hf|gsk|ghp)[-_][\w-]{16}))[^\s&@]{8,})");

  if (value.is_structured()) {
    for (const auto& [inner, item] : value.items())
      item = without_secrets(item, value.is_object() ? inner : name);
  }
  if (!value.is_string()) return value;
  const std::string text = value;
  const bool may_be_key = text.size() >= kShortestKey && !text.starts_with('<');
  if (std::regex_search(name, password) || (may_be_key && std::regex_search(name, key)))
    return "[hidden]";
  return text.size() > kLongestSearched ? text : std::regex_replace(text, in_text, "$1[hidden]");
}

}  // namespace cohort::run
