#include "run/coordinator/loss_relay.h"

#include <utility>

#include "comm/protocol/peer_names.h"

namespace cohort::run {

bool LossRelay::on(const std::string& rank, comm::ComputeLoss request, int64_t step) {
  if (!comm::is_rank(rank) || !request.values.contains("logprobs")) return false;
  request.step = step;
  request.rank = rank;
  waiting_[rank] = request;
  if (has_given_up_) {
    give_up();
  } else {
    outbox_.push_back({comm::kTextWorker, std::move(request)});
  }
  return true;
}

bool LossRelay::on(const comm::LossComputed& computed) {
  if (waiting_.erase(computed.rank) == 0) return false;
  outbox_.push_back({computed.rank, computed});
  return true;
}

void LossRelay::ask_again() {
  for (const auto& [rank, request] : waiting_) outbox_.push_back({comm::kTextWorker, request});
}

void LossRelay::give_up() {
  has_given_up_ = true;
  for (const auto& [rank, request] : std::exchange(waiting_, {})) {
    const std::vector<double> zeros(request.values.at("logprobs").size());
    outbox_.push_back({rank, comm::LossComputed{rank, zeros, {{"logprobs", zeros}}}});
  }
}

}  // namespace cohort::run
