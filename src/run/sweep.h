#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace cohort::run {

/// `cohort sweep`: trains what is missing of plan_sweep's runs, one by one, and compares them.
void sweep(const std::filesystem::path& config, const std::vector<std::string>& settings,
           int64_t seeds, const std::filesystem::path& output);

}  // namespace cohort::run
