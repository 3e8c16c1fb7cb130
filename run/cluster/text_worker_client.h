#pragma once

#include "base/signals.h"
#include "comm/protocol/message.h"
#include "run/cluster/local_processes.h"
#include "run/cluster/peer_router.h"

namespace cohort::run {

/// A text worker by itself, for the commands that need no rank: `check` and `export`.
class TextWorkerClient {
 public:
  /// Starts the process, which dies with this object. `timeout_s` bounds each wait for it.
  explicit TextWorkerClient(double timeout_s);

  void send(comm::Message request);
  /// Throws ExitError if the text worker fails, is lost or times out, and Interrupted on a signal.
  comm::Message receive();
  /// Sends a request, and receives its answer.
  comm::Message ask(comm::Message request);

  /// Lets the process exit by itself, so that users' exit handlers run.
  void stop();

 private:
  double timeout_s_;
  Signals signals_;
  LocalProcesses processes_;
  PeerRouter router_;
};

}  // namespace cohort::run
