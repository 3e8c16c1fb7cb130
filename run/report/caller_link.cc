#include "run/report/caller_link.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/environment.h"
#include "base/errors.h"
#include "base/json_file.h"

namespace cohort::run {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CallerOptions, leads, shows_completions, wants_checkpoints,
                                   resume_step, prompts_per_call, eval_prompts_per_call)

using Json = nlohmann::ordered_json;

CallerLink::CallerLink() {
  constexpr const char* kVariable = "COHORT_CALLER";
  const std::string descriptor = environment_variable(kVariable);
  if (descriptor.empty()) return;
  unsetenv(kVariable);  // NOLINT(concurrency-mt-unsafe): there is no other thread yet
  socket_ = std::stoi(descriptor);
  fcntl(socket_, F_SETFD, FD_CLOEXEC);
  options_ = receive(Seconds(60), [] {});
  options_.exists = true;
}

CallerLink::Command CallerLink::ask(const Paused& paused, Seconds timeout,
                                    const std::function<void()>& check) {
  Json by_update = Json::array();
  for (const auto& [loss, grad_norm, learning_rate] : paused.by_update)
    by_update.push_back(
        {{"loss", loss}, {"grad_norm", grad_norm}, {"learning_rate", learning_rate}});
  const Json event = {{"type", "Paused"},
                      {"metrics", paused.metrics},
                      {"by_update", by_update},
                      {"evaluation", paused.evaluation}};
  if (!send(event)) throw Interrupted(SIGHUP);
  const nlohmann::json command = receive(timeout, check);
  const std::string type = command.at("type");
  if (type == "GoOn") return GoOn{};
  if (type == "Stop") return Stop{};
  if (type == "Save") return Save{};
  if (type == "Evaluate") return Evaluate{command.at("is_recorded")};
  throw std::runtime_error(fmt::format("The script sent the unknown command {}.", type));
}

std::optional<std::filesystem::path> CallerLink::take_model_request() {
  read_messages(/*timeout_ms=*/0);
  return std::exchange(model_request_, {});
}

void CallerLink::report_model_written() const {
  if (!send({{"type", "ModelWritten"}})) throw Interrupted(SIGHUP);
}

bool CallerLink::report_failure(const std::vector<std::string>& lines) const {
  return socket_ >= 0 && send({{"type", "Failed"}, {"lines", lines}});
}

bool CallerLink::send(const Json& message) const {
  const std::string line = message.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = write(socket_, rest.data(), rest.size());
    if (sent < 0) return false;
    rest.remove_prefix(sent);
  }
  return true;
}

nlohmann::json CallerLink::receive(Seconds timeout, const std::function<void()>& check) {
  for (WaitTimer waited; command_.is_null(); check()) {
    if (waited() > timeout) throw std::runtime_error("A callback ran for longer than timeout_s.");
    read_messages(/*timeout_ms=*/100);
  }
  return std::exchange(command_, nullptr);
}

void CallerLink::read_messages(int timeout_ms) {
  pollfd input{socket_, POLLIN};
  if (socket_ < 0 || poll(&input, 1, timeout_ms) <= 0) return;
  std::array<char, 4096> bytes{};
  const ssize_t count = read(socket_, bytes.data(), bytes.size());
  if (count <= 0) throw Interrupted(SIGHUP);
  unread_.append(bytes.data(), count);
  for (size_t end = 0; (end = unread_.find('\n')) != std::string::npos; unread_.erase(0, end + 1)) {
    const nlohmann::json message = nlohmann::json::parse(unread_.substr(0, end));
    if (message.at("type") == "WriteModel") {
      model_request_ = message.at("folder").get<std::string>();
    } else {
      command_ = message;
    }
  }
}

}  // namespace cohort::run
