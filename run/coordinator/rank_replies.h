#pragma once

#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "comm/protocol/message.h"

namespace cohort::run {

/// Collects the learner ranks' replies to one request.
class RankReplies {
 public:
  /// Starts to wait for a rank, whose reply will have that place among all().
  void expect(const std::string& rank, int64_t place) { awaited_[rank] = place; }

  /// Stops waiting for a rank. Returns its place, if it had yet to reply.
  std::optional<int64_t> give_up(const std::string& rank) {
    const auto entry = awaited_.extract(rank);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  /// Returns false if no reply is expected from that sender.
  bool add(const std::string& sender, comm::Message reply) {
    const std::optional<int64_t> place = give_up(sender);
    if (place) replies_[*place] = std::move(reply);
    return place.has_value();
  }

  [[nodiscard]] bool is_complete() const { return awaited_.empty(); }
  [[nodiscard]] std::vector<std::string> awaited() const {
    const auto ranks = std::views::keys(awaited_);
    return {ranks.begin(), ranks.end()};
  }

  /// In the order of their places, so that sums over them do not depend on the order of arrival.
  template <typename Reply>
  [[nodiscard]] std::vector<Reply> all() const {
    std::vector<Reply> ordered;
    ordered.reserve(replies_.size());
    for (const auto& [place, reply] : replies_) ordered.push_back(std::get<Reply>(reply));
    return ordered;
  }

 private:
  std::map<std::string, int64_t> awaited_;    // each rank's place
  std::map<int64_t, comm::Message> replies_;  // by place
};

}  // namespace cohort::run
