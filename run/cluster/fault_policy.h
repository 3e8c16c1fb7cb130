#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "comm/protocol/control.h"
#include "run/cluster/placement.h"

namespace cohort::run {

/// A peer that the run cannot do without reported a failure, died, or fell silent.
struct PeerFailure : ExitError {
  PeerFailure(const std::string& text, bool can_save, int exit_status = kFailed)
      : ExitError(exit_status, text), ranks_can_save(can_save) {}
  bool ranks_can_save;  // those that are left may try to save the last step
  bool is_loss_of_text_worker = false;
  std::optional<int64_t> non_finite_version;  // a version whose logits are not finite
};

/// Says what happened to a process, such as "rank-1 was killed by signal 9", with no full stop.
std::string describe_loss(const comm::Lost& lost);

/// The error for peers that have not answered within the config's timeout_s.
PeerFailure timeout_failure(const std::vector<std::string>& awaited, double timeout_s);

/// Decides what a fault means. A lost rollout worker is replaced. Any other fault becomes a
/// PeerFailure, which blames one peer. It holds no process, socket or clock: Peers carries out its
/// decisions.
class FaultPolicy {
 public:
  /// The place of a process that the run starts. A replacement takes over its predecessor's slot.
  struct ProcessSlot {
    int64_t machine = 0;
    int64_t local_index = 0;  // among the machine's ranks and workers
    int64_t losses = 0;  // consecutive workers that died in this slot without finishing a group
  };

  struct Dismissal {
    std::string message;                     // for the user
    std::optional<std::string> replacement;  // the name of the worker to start
  };

  /// The error with which a run is to end. A rank's death reaches the other ranks as a broken
  /// connection, so the first report may name the wrong peer, and later ones may correct it.
  struct Blame {
    std::string suspect;
    PeerFailure failure;
    bool is_certain = false;  // no later report could say more
  };

  /// Gives a slot to the text worker, and to each rank and rollout worker. The run ends when one
  /// slot has lost `max_losses` workers in a row.
  explicit FaultPolicy(const Placement& placement, int64_t max_losses = 10);

  /// By the name of the process that is in each now.
  [[nodiscard]] const std::map<std::string, ProcessSlot>& slots() const { return slots_; }

  /// Notes that a worker has finished a group, and so that its slot is healthy.
  void note_group_from(const std::string& worker);

  /// Gives a lost worker's slot to a new name. A worker that a user added has no slot, and is not
  /// replaced. Returns nothing for a worker that is already dismissed, since its process and its
  /// connection both report its end. Throws PeerFailure at `max_losses`.
  std::optional<Dismissal> dismiss(const comm::Lost& worker);

  [[nodiscard]] static Blame blame(const comm::Lost& lost);
  [[nodiscard]] static Blame blame(const std::string& peer, const comm::Failure& failure);

  /// Weighs a loss that was reported after `earlier`.
  void revise(Blame& earlier, const comm::Lost& lost) const;

  /// Whether the peer is a rank, or the supervisor of a machine that has one.
  [[nodiscard]] bool holds_rank(const std::string& peer) const { return !ranks_in(peer).empty(); }
  [[nodiscard]] std::vector<std::string> ranks_in(const std::string& peer) const;

 private:
  Placement placement_;
  int64_t max_losses_;
  std::map<std::string, ProcessSlot> slots_;
  int64_t next_worker_;  // names are never reused
};

}  // namespace cohort::run
