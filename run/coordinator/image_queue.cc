#include "run/coordinator/image_queue.h"

#include <algorithm>
#include <utility>

#include "comm/protocol/peer_names.h"

namespace cohort::run {

void ImageQueue::add(const std::vector<comm::Prompt>& prompts) {
  for (const comm::Prompt& prompt : prompts) {
    prompts_.push_back(prompt);
    if (prompt.images.empty()) continue;
    awaited_.insert(prompt.group);
    outbox_.push_back({comm::kTextWorker, comm::EncodeImages{prompt}});
  }
}

bool ImageQueue::on(const comm::ImagesEncoded& encoded) {
  if (awaited_.erase(encoded.group) == 0) return false;
  comm::Images& own = std::ranges::find(prompts_, encoded.group, &comm::Prompt::group)->images;
  return std::exchange(own, encoded.images) == encoded.images;
}

std::vector<comm::Prompt> ImageQueue::take() {
  return is_waiting() ? std::vector<comm::Prompt>() : std::exchange(prompts_, {});
}

void ImageQueue::ask_again() {
  for (const comm::Prompt& prompt : prompts_) {
    if (awaited_.contains(prompt.group))
      outbox_.push_back({comm::kTextWorker, comm::EncodeImages{prompt}});
  }
}

void ImageQueue::clear() {
  prompts_.clear();
  awaited_.clear();
}

}  // namespace cohort::run
