#pragma once

#include <set>
#include <vector>

#include "comm/protocol/message.h"

namespace cohort::run {

/// Prompts that wait for the text worker to encode their images. They leave together, so that the
/// samplers get whole batches, and need not share a device with the vision tower.
class ImageQueue {
 public:
  explicit ImageQueue(std::vector<comm::Envelope>& outbox) : outbox_(outbox) {}

  void add(const std::vector<comm::Prompt>& prompts);
  /// Returns false if the message is unexpected or malformed.
  bool on(const comm::ImagesEncoded& encoded);

  [[nodiscard]] bool is_waiting() const { return !awaited_.empty(); }
  /// Removes and returns all prompts, or none while it is waiting.
  std::vector<comm::Prompt> take();
  /// Repeats the unanswered requests for a new text worker.
  void ask_again();
  void clear();

 private:
  std::vector<comm::Envelope>& outbox_;
  std::vector<comm::Prompt> prompts_;
  std::set<int64_t> awaited_;  // groups
};

}  // namespace cohort::run
