#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>

/// An unset value is null. Before 3.12, the library does not convert std::optional.
template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& text, const std::optional<T>& value) {
    text = value ? json(*value) : json();
  }
  static void from_json(const json& text, std::optional<T>& value) {
    value = text.is_null() ? std::nullopt : std::optional(text.get<T>());
  }
};

namespace cohort {

/// Reads a file that holds one JSON object. Throws BadInput, naming the file.
nlohmann::json read_json_object(const std::filesystem::path& path);

void write_json(const std::filesystem::path& path, const nlohmann::json& value);

}  // namespace cohort
