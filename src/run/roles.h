#pragma once

#include <cstdint>
#include <string>

namespace cohort::run {

// The names by which peers are addressed, logged and blamed.
constexpr const char* kTextWorker = "text-worker";
inline std::string rank_name(int64_t rank) { return "rank-" + std::to_string(rank); }

}  // namespace cohort::run
