#pragma once

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "base/errors.h"
#include "base/json_file.h"

namespace cohort::policy {

/// One JSON object of a model's folder, read with errors that name the file and the key.
struct Settings {
  std::filesystem::path path;
  nlohmann::json values;

  /// Throws BadInput with the message "FILE: KEY is VALUE, but REASON."
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const {
    const std::string value = values.contains(key) ? values[key].dump() : "missing";
    throw BadInput(fmt::format("{}: {} is {:.200}, but {}.", path.string(), key, value, reason));
  }

  [[nodiscard]] bool has(const std::string& key) const {
    return values.contains(key) && !values[key].is_null();
  }

  /// Adds the keys that are missing. One that is null stays so.
  void add_defaults(const nlohmann::json::object_t& defaults) {
    for (const auto& [key, value] : defaults) values.emplace(key, value);
  }

  /// The object under a key, which is empty if the key is missing.
  [[nodiscard]] Settings section(const std::string& key) const {
    return {path, get<nlohmann::json::object_t>(key, nlohmann::json::object_t{})};
  }

  template <typename T>
  [[nodiscard]] T get(const std::string& key, std::optional<T> fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, int32_t> ||
                  std::is_same_v<T, std::vector<int32_t>>) {
      const auto overflows = [](const auto& item) {
        return item.is_number() && std::abs(item.template get<double>()) >= 0x1p31;
      };
      if (has(key) && std::ranges::any_of(values[key], overflows)) refuse(key, "that is too large");
    }
    try {
      return values.at(key).get<T>();
    } catch (const nlohmann::json::exception&) {
      refuse(key, has(key) ? "that is the wrong type of value" : "the model needs it");
    }
  }

  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const {
    const auto value = get<double>(key, fallback);
    if (value <= 0) refuse(key, "it must be above 0");
    return value;
  }

  /// Reads a whole number from 1 to `limit`.
  [[nodiscard]] int64_t size(const std::string& key, int64_t limit,
                             std::optional<int64_t> fallback = {}) const {
    const auto value = get<int64_t>(key, fallback);
    if (value < 1 || value > limit) refuse(key, fmt::format("it must be from 1 to {}", limit));
    return value;
  }

  /// Refuses a setting that is present with any value but the one that the decoder implements.
  void expect(const std::string& key, const nlohmann::json& supported) const {
    if (has(key) && values[key] != supported) {
      refuse(key, supported.is_null() ? "cohort does not support that setting"
                                      : "cohort supports only " + supported.dump());
    }
  }
};

inline Settings read_model_json(const std::filesystem::path& path) {
  return {path, read_json_object(path)};
}

}  // namespace cohort::policy
