#include "run/cluster/fault_policy.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "comm/protocol/peer_names.h"

namespace cohort::run {

std::string describe_loss(const comm::Lost& lost) {
  return fmt::format("{} {}", lost.name,
                     lost.how.empty() ? "has gone, is frozen or is cut off" : lost.how);
}

PeerFailure timeout_failure(const std::vector<std::string>& awaited, double timeout_s) {
  const std::string names = fmt::format("{}", fmt::join(awaited, " and "));
  return {fmt::format("{:.200} gave no answer for {} seconds. If it is only slow, raise timeout_s.",
                      awaited.empty() ? "A new worker" : names, timeout_s),
          /*can_save=*/std::ranges::none_of(awaited, comm::is_rank)};
}

FaultPolicy::FaultPolicy(const Placement& placement, int64_t max_losses)
    : placement_(placement), max_losses_(max_losses), next_worker_(placement.workers()) {
  slots_[comm::kTextWorker] = {};
  const int64_t ranks = placement.ranks();
  for (int64_t process = 0; process < ranks + placement.workers(); ++process) {
    const auto name =
        process < ranks ? comm::rank_name(process) : comm::worker_name(process - ranks);
    slots_[name] = {placement.machine_of(process), placement.local_index_of(process)};
  }
}

void FaultPolicy::note_group_from(const std::string& worker) {
  if (const auto slot = slots_.find(worker); slot != slots_.end()) slot->second.losses = 0;
}

std::optional<FaultPolicy::Dismissal> FaultPolicy::dismiss(const comm::Lost& worker) {
  const std::string message = describe_loss(worker);
  if (comm::is_joiner(worker.name)) return Dismissal{message + "."};
  auto slot = slots_.extract(worker.name);
  if (!slot) return {};
  if (++slot.mapped().losses >= max_losses_) {
    throw PeerFailure(fmt::format("{}. That makes {} workers in a row that were lost before they "
                                  "finished a group.",
                                  message, max_losses_),
                      /*can_save=*/true);
  }
  const std::string replacement = comm::worker_name(next_worker_++);
  slots_[replacement] = slot.mapped();
  return Dismissal{fmt::format("{}. {} takes its place.", message, replacement), replacement};
}

FaultPolicy::Blame FaultPolicy::blame(const comm::Lost& lost) {
  PeerFailure failure(describe_loss(lost) + ".", /*can_save=*/true);
  failure.is_loss_of_text_worker = lost.name == comm::kTextWorker;
  // When only a connection has ended, the process's own supervisor may yet say why.
  return {lost.name, failure, !lost.how.empty() || comm::is_machine(lost.name)};
}

FaultPolicy::Blame FaultPolicy::blame(const std::string& peer, const comm::Failure& failure) {
  if (failure.non_finite_version) {
    PeerFailure error(failure.text, /*can_save=*/false);
    error.non_finite_version = failure.non_finite_version;
    return {peer, error, /*is_certain=*/true};
  }
  if (failure.bad_input || peer == comm::kTextWorker) {
    const int status = failure.bad_input ? kBadInput : kFailed;
    return {peer, PeerFailure(failure.text, /*can_save=*/true, status), /*is_certain=*/true};
  }
  return {peer, PeerFailure(fmt::format("{} failed: {}", peer, failure.text), /*can_save=*/true)};
}

void FaultPolicy::revise(Blame& earlier, const comm::Lost& lost) const {
  if (!holds_rank(lost.name) && !comm::is_machine(lost.name) && lost.name != earlier.suspect)
    return;
  // The loss of a rank explains any other fault, but no other loss explains a rank's.
  if (holds_rank(lost.name) || !holds_rank(earlier.suspect)) earlier = blame(lost);
}

std::vector<std::string> FaultPolicy::ranks_in(const std::string& peer) const {
  if (comm::is_rank(peer)) return {peer};
  std::vector<std::string> ranks;
  for (int64_t rank = 0; comm::is_machine(peer) && rank < placement_.ranks(); ++rank) {
    if (placement_.machine_of(rank) == comm::index_in(peer)) ranks.push_back(comm::rank_name(rank));
  }
  return ranks;
}

}  // namespace cohort::run
