#include "run/peers.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "run/roles.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

std::atomic<int> received_signal = 0;

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value != nullptr ? value : "";
}

std::map<std::string, std::string> python_variables() {
  const std::string users_path = variable("PYTHONPATH");
  return {{"PYTHONPATH", COHORT_PYTHON_PATH + (users_path.empty() ? "" : ":" + users_path)},
          {"PYTHONHASHSEED", "0"},  // the order of a set of strings is then the same in every run
          {"PYTHONUNBUFFERED", "1"},
          {"PYTHONUTF8", "1"}};
}

fs::path temporary_folder() {
  constexpr size_t kMaxParent = 80;  // a socket's whole path has 107 bytes
  const std::string preferred = variable("TMPDIR");
  return preferred.size() <= kMaxParent && fs::is_directory(preferred) ? preferred : "/tmp";
}

}  // namespace

Peers::SignalGuard::SignalGuard() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    previous[number] = std::signal(number, [](int received) { received_signal = received; });
  }
  if (previous[SIGHUP] == SIG_IGN) std::ignore = std::signal(SIGHUP, SIG_IGN);  // under nohup
}

Peers::SignalGuard::~SignalGuard() {
  if (received_signal != 0) return;  // the process is on its way out, with a message to print
  for (const auto [number, handler] : previous) std::ignore = std::signal(number, handler);
}

Peers::Peers(double timeout_s, int64_t ranks)
    : timeout_(timeout_s),
      folder_(make_private_folder(temporary_folder() / "cohort-")),
      address_("ipc://" + (folder_.path() / "socket").string()),
      router_(address_) {
  using Command = std::vector<std::string>;
  children_.try_emplace(kTextWorker,
                        Command{COHORT_PYTHON, "-P", "-m", "cohort.text_worker", address_},
                        python_variables());
  const std::string self = fs::read_symlink("/proc/self/exe");
  for (int64_t rank = 0; rank < ranks; ++rank) {
    children_.try_emplace(rank_name(rank), Command{self, "rank", address_, std::to_string(rank)},
                          std::map<std::string, std::string>());
  }
  for (size_t greeted = 0; greeted < children_.size(); ++greeted) receive("A process of the run");
}

std::vector<std::string> Peers::names() const {
  std::vector<std::string> all(children_.size());
  std::ranges::transform(children_, all.begin(), [](const auto& entry) { return entry.first; });
  return all;
}

void Peers::check_children(std::chrono::milliseconds patience) const {
  for (const auto deadline = Clock::now() + patience;; std::this_thread::sleep_for(5ms)) {
    for (const auto& [name, child] : children_) {
      if (const auto ending = child.ending()) {
        throw PeerFailure(name, {.text = std::format("{} {}.", name, *ending)});
      }
    }
    if (Clock::now() >= deadline) return;
  }
}

void Peers::send(const comm::Envelope& envelope) {
  try {
    router_.send(envelope);
  } catch (const std::runtime_error&) {
    check_children(2s);
    throw;
  }
}

comm::Envelope Peers::receive(const std::string& awaited) {
  for (auto last_heard = Clock::now(); winding_down_ || received_signal == 0;) {
    check_children();
    auto envelope = router_.receive(100ms);
    if (envelope && children_.contains(envelope->peer)) {
      if (const auto* failure = std::get_if<comm::Failure>(&envelope->message)) {
        // A rank's death reaches the others as a broken collective, which names nobody.
        if (!failure->bad_input && envelope->peer != kTextWorker) check_children(2s);
        throw PeerFailure(envelope->peer, *failure);
      }
      if (!std::holds_alternative<comm::Working>(envelope->message)) return std::move(*envelope);
      last_heard = Clock::now();
    } else if (Clock::now() - last_heard > timeout_) {
      for (const auto& [name, child] : children_) {  // the ranks that wait for it are silent too
        if (child.is_stopped())
          throw PeerFailure(name, {.text = name + " is frozen by a stop signal."});
      }
      throw PeerFailure(
          awaited, {.text = std::format(
                        "{} gave no answer for {} seconds. If it is only slow, raise timeout_s.",
                        awaited, timeout_.count())});
    }
  }
  throw Interrupted(received_signal);
}

void Peers::wind_down() {
  winding_down_ = true;
  children_.erase(kTextWorker);
}

void Peers::stop() {
  for (const auto& [name, child] : children_) send({name, comm::Stop{}});
  for (const auto& [name, child] : children_) {
    spdlog::info("{} {}", name, child.ending(5s).value_or("did not stop, and is killed"));
  }
  children_.clear();
}

}  // namespace cohort::run
