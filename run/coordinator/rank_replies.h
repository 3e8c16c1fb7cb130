#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "comm/protocol/message.h"
#include "comm/protocol/peer_names.h"

namespace cohort::run {

/// Collects the learner ranks' replies to one request.
class RankReplies {
 public:
  /// Starts to wait for the ranks from 0 to before `count`.
  explicit RankReplies(int64_t count = 0) {
    for (int64_t rank = 0; rank < count; ++rank) awaiting_reply_.insert(comm::rank_name(rank));
  }

  /// Returns false if no reply is expected from that sender.
  bool add(const std::string& sender, comm::Message reply) {
    if (awaiting_reply_.erase(sender) == 0) return false;
    replies_[comm::index_in(sender)] = std::move(reply);
    return true;
  }

  [[nodiscard]] bool is_complete() const { return awaiting_reply_.empty(); }
  [[nodiscard]] const std::set<std::string>& awaiting_reply() const { return awaiting_reply_; }

  /// In the order of the ranks, so that sums over them do not depend on the order of arrival.
  template <typename Reply>
  [[nodiscard]] std::vector<Reply> all() const {
    std::vector<Reply> ordered;
    ordered.reserve(replies_.size());
    for (const auto& [rank, reply] : replies_) ordered.push_back(std::get<Reply>(reply));
    return ordered;
  }

 private:
  std::set<std::string> awaiting_reply_;
  std::map<int64_t, comm::Message> replies_;  // by rank
};

}  // namespace cohort::run
