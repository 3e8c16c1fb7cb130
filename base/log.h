#pragma once

#include <filesystem>

namespace cohort {

/// Sets up spdlog at the start of a process. Log lines are discarded until open_log() is called.
void init_log();

/// Appends this process's spdlog lines to a file from now on.
void open_log(const std::filesystem::path& file);

}  // namespace cohort
