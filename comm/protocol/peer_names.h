#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// The names by which peers are addressed, logged and blamed. A name is never reused in a run.
namespace cohort::comm {

constexpr const char* kTextWorker = "text-worker";
inline std::string rank_name(int64_t rank) { return "rank-" + std::to_string(rank); }
inline std::string worker_name(int64_t index) { return "worker-" + std::to_string(index); }
inline std::string joiner_name(int64_t index) { return "joiner-" + std::to_string(index); }
inline std::string machine_name(int64_t index) { return "machine-" + std::to_string(index); }

/// The number in a name: 3 for "rank-3".
inline int64_t index_in(const std::string& name) {
  return std::stoll(name.substr(name.find('-') + 1));
}

inline bool is_rank(std::string_view name) { return name.starts_with("rank-"); }
inline bool is_machine(std::string_view name) { return name.starts_with("machine-"); }

/// A rollout worker that a user added. The run did not start it, and does not replace it.
inline bool is_joiner(std::string_view name) { return name.starts_with("joiner-"); }
inline bool is_worker(std::string_view name) {
  return name.starts_with("worker-") || is_joiner(name);
}

}  // namespace cohort::comm
