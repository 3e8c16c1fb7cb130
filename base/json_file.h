#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace cohort {

/// Reads a file that holds one JSON object. Throws BadInput, naming the file.
nlohmann::json read_json_object(const std::filesystem::path& path);

void write_json(const std::filesystem::path& path, const nlohmann::json& value);

}  // namespace cohort
