#include "run/report/caller_link.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>
#include <string>
#include <tuple>

#include "base/environment.h"

namespace cohort::run {

CallerLink::CallerLink(Seconds timeout) : timeout_(timeout) {
  const std::string descriptor = environment_variable("COHORT_CALLER");
  if (descriptor.empty()) return;
  socket_ = std::stoi(descriptor);
  fcntl(socket_, F_SETFD, FD_CLOEXEC);
}

void CallerLink::notify() const {
  if (socket_ < 0) return;
  char byte = 0;
  if (write(socket_, &byte, 1) == 1) {
    pollfd answer{socket_, POLLIN};
    for (WaitTimer waited; poll(&answer, 1, 100) <= 0;) {
      if (waited() > timeout_)
        throw std::runtime_error("A callback ran for longer than timeout_s.");
    }
    if (read(socket_, &byte, 1) == 1) return;
  }
  std::ignore = std::raise(SIGHUP);
}

}  // namespace cohort::run
