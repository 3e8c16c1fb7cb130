#include "run/cluster/text_worker_client.h"

#include "base/errors.h"
#include "comm/protocol/peer_names.h"
#include "run/cluster/fault_policy.h"

namespace cohort::run {

using namespace std::chrono_literals;

TextWorkerClient::TextWorkerClient(double timeout_s)
    : timeout_s_(timeout_s),
      signals_(/*needs_parent=*/false),
      processes_(comm::ListenOptions().heartbeat_timeout),
      router_({.path = processes_.socket_path()}, /*takes_joiners=*/false) {
  router_.expect(comm::kTextWorker);
  processes_.start({comm::kTextWorker});
  receive();  // its Hello
}

void TextWorkerClient::send(comm::Message request) {
  router_.send({comm::kTextWorker, std::move(request)});
}

comm::Message TextWorkerClient::ask(comm::Message request) {
  send(std::move(request));
  return receive();
}

void TextWorkerClient::stop() {
  send(comm::Stop{});
  processes_.await_exits();
}

comm::Message TextWorkerClient::receive() {
  std::optional<comm::Lost> disconnected;
  for (WaitTimer silence;;) {
    if (const auto number = signals_.received()) throw Interrupted(*number);
    if (auto envelope = router_.receive(50ms)) {
      comm::Message& message = envelope->message;
      silence = {};
      if (const auto* failure = std::get_if<comm::Failure>(&message))
        throw FaultPolicy::blame(comm::kTextWorker, *failure).failure;
      if (const auto* lost = std::get_if<comm::Lost>(&message)) {
        disconnected = *lost;
      } else if (!std::holds_alternative<comm::StillWorking>(message)) {
        return std::move(message);
      }
    } else if (const auto exited = processes_.take_lost(); !exited.empty()) {
      throw ExitError(kFailed, describe_loss(exited.front()) + ".");
    } else if (disconnected && silence() > kWaitForCause) {
      throw ExitError(kFailed, describe_loss(*disconnected) + ".");
    } else if (silence().count() > timeout_s_) {
      throw timeout_failure({comm::kTextWorker}, timeout_s_);
    }
  }
}

}  // namespace cohort::run
