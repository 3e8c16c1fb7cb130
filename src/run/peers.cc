#include "run/peers.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

#include "run/coordinator.h"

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
          {"PYTHONUNBUFFERED", "1"}};
}

}  // namespace

Peers::PrivateFolder::PrivateFolder() {
  constexpr size_t kMaxParent = 80;  // a socket's whole path has 107 bytes
  const std::string preferred = variable("TMPDIR");
  const bool fits = preferred.size() <= kMaxParent && fs::is_directory(preferred);
  std::string name = fs::absolute(fits ? preferred : "/tmp") / "cohort-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "Could not make " + name);
  }
  path = name;
}

Peers::PrivateFolder::~PrivateFolder() {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

Peers::Peers(std::chrono::duration<double> timeout)
    : timeout_(timeout),
      address_("ipc://" + (folder_.path / "socket").string()),
      router_(address_) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto previous = std::signal(number, [](int received) { received_signal = received; });
    if (number == SIGHUP && previous == SIG_IGN)
      std::ignore = std::signal(number, SIG_IGN);  // nohup
  }
  using Command = std::vector<std::string>;
  const std::string self = fs::read_symlink("/proc/self/exe");
  children_.try_emplace(kTextWorker,
                        Command{COHORT_PYTHON, "-P", "-m", "cohort.text_worker", address_},
                        python_variables());
  children_.try_emplace(kRank, Command{self, "rank", address_},
                        std::map<std::string, std::string>());
  for (size_t greeted = 0; greeted < children_.size(); ++greeted) receive("A process of the run");
}

comm::Envelope Peers::receive(const std::string& awaited) {
  for (auto last_heard = Clock::now(); received_signal == 0;) {
    if (auto envelope = router_.receive(100ms)) {
      if (const auto* failure = std::get_if<comm::Failure>(&envelope->message)) {
        if (failure->bad_input) throw std::invalid_argument(failure->text);
        throw std::runtime_error(failure->text);
      }
      if (!std::holds_alternative<comm::Working>(envelope->message)) return std::move(*envelope);
      last_heard = Clock::now();
      continue;
    }
    for (const auto& [name, child] : children_) {
      if (const auto ending = child.ending()) {
        throw std::runtime_error(std::format("{} {}.", name, *ending));
      }
    }
    if (Clock::now() - last_heard > timeout_) {
      throw std::runtime_error(
          std::format("{} gave no answer for {} seconds. If it is only slow, raise timeout_s.",
                      awaited, timeout_.count()));
    }
  }
  throw Interrupted(received_signal);
}

void Peers::stop() {
  for (const auto& [name, child] : children_) send({name, comm::Stop{}});
  for (const auto& [name, child] : children_) {
    spdlog::info("{} {}", name, child.ending(5s).value_or("did not stop, and is killed"));
  }
}

}  // namespace cohort::run
