#pragma once

#include <filesystem>

namespace cohort::run {

/// Writes a run's report.html. A failure is only a warning, and returns false.
bool write_report(const std::filesystem::path& run);

}  // namespace cohort::run
