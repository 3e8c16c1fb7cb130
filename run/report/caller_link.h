#pragma once

#include "base/clock.h"

namespace cohort::run {

/// The socket to the Python API, if that started the run. The API reads the run's files, and calls
/// users' callbacks. The run waits for it meanwhile, so that a callback stops the run at its own
/// step.
class CallerLink {
 public:
  /// Takes the descriptor that the variable COHORT_CALLER names, if it is set. Make it before
  /// any child is started.
  explicit CallerLink(Seconds timeout);

  /// Says that a step, an evaluation or a checkpoint has been written, and waits for the answer. A
  /// caller that has gone is a SIGHUP. Throws std::runtime_error after the timeout.
  void notify() const;

 private:
  int socket_ = -1;
  Seconds timeout_;
};

}  // namespace cohort::run
