#include "base/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <tuple>

#include "base/clock.h"

namespace cohort {
namespace {

std::atomic<int> received_signal = 0;
std::atomic<Clock::time_point> first_received;

void on_signal(int number) {
  const Clock::time_point now = Clock::now();
  if (received_signal.exchange(number) == 0) first_received = now;
  // A launcher may pass on the very Ctrl-C that the terminal has sent too.
  if (number == SIGINT && now - first_received.load() > Seconds(1)) _exit(128 + SIGINT);
}

}  // namespace

Signals::Signals(bool needs_parent) {
  if (needs_parent) parent_ = getppid();
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    previous_[number] = std::signal(number, on_signal);
  }
  if (previous_[SIGHUP] == SIG_IGN) std::ignore = std::signal(SIGHUP, SIG_IGN);  // under nohup
}

Signals::~Signals() {
  if (received_signal != 0) return;  // the process is on its way out, with a message to print
  for (const auto& [number, handler] : previous_) std::ignore = std::signal(number, handler);
}

std::optional<int> Signals::received() const {
  if (received_signal != 0) return received_signal;
  return parent_ && parent_ != getppid() ? std::optional(SIGHUP) : std::nullopt;
}

}  // namespace cohort
