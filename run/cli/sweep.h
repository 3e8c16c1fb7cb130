#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace cohort::run {

/// `cohort sweep`: trains each combination of the `key=a,b` settings with `seeds` seeds, one run at
/// a time, and compares the runs. Runs that have already finished are skipped.
void sweep(const std::filesystem::path& config, const std::vector<std::string>& settings,
           int64_t seeds, const std::filesystem::path& output);

}  // namespace cohort::run
