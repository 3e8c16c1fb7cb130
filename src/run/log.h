#pragma once

#include <filesystem>

namespace cohort::run {

/// Sends this process's spdlog lines to the end of a file. Until then they go nowhere.
void open_log(const std::filesystem::path& file);
void silence_log();

}  // namespace cohort::run
