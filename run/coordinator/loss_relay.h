#pragma once

#include <map>
#include <string>
#include <vector>

#include "comm/protocol/message.h"

namespace cohort::run {

/// Passes the ranks' requests for a loss in Python to the text worker, and its answers back. A rank
/// has one at a time, and waits for it.
class LossRelay {
 public:
  explicit LossRelay(std::vector<comm::Envelope>& outbox) : outbox_(outbox) {}

  /// Both return false if the message is unexpected or malformed.
  bool on(const std::string& rank, comm::ComputeLoss request, int64_t step);
  bool on(const comm::LossComputed& computed);

  /// Repeats the unanswered requests for a new text worker.
  void ask_again();

  /// Answers all requests with zeros from now on. The gradient is then of no use, but no rank is
  /// left waiting for the text worker, or for a rank that is, and so all can save.
  void give_up();

  [[nodiscard]] bool has_given_up() const { return has_given_up_; }
  [[nodiscard]] bool awaits_text_worker() const { return !waiting_.empty(); }

 private:
  std::vector<comm::Envelope>& outbox_;
  std::map<std::string, comm::ComputeLoss> waiting_;  // by rank
  bool has_given_up_ = false;
};

}  // namespace cohort::run
