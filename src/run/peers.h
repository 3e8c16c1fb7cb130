#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/store.h"
#include "run/config.h"
#include "run/errors.h"
#include "run/launch.h"
#include "run/machine.h"
#include "run/signals.h"
#include "run/sites.h"
#include "run/switchboard.h"

namespace cohort::run {

/// A run's processes on all machines, as the first supervisor keeps them. A lost rollout worker is
/// replaced, and any other loss is a PeerFailure.
class Peers {
 public:
  /// Names the peers that the run is waiting for.
  using Awaited = std::function<std::vector<std::string>()>;

  /// Listens, off this machine only with a key. While this object lives, SIGINT, SIGTERM and SIGHUP
  /// on any machine make receive() throw Interrupted.
  Peers(const Config& config, const Launch& launch, const std::optional<comm::Key>& key);

  /// Waits for the other machines' supervisors.
  void meet_machines();

  /// Starts the text worker, the ranks and the rollout workers, and waits for all but the last.
  void start();

  [[nodiscard]] bool on_gpus() const { return on_gpus_; }

  /// It goes when the run ends, however that is.
  [[nodiscard]] const std::filesystem::path& private_folder() const { return machine_.folder(); }

  /// Where workers join, if the run has a key.
  [[nodiscard]] const std::optional<comm::Door>& door() const { return door_; }
  [[nodiscard]] comm::Site site_of(const std::string& name) const;

  /// From now on receive() gives the rollout workers' messages too, from each one's Hello to its
  /// Lost.
  void admit_workers() { admits_workers_ = true; }

  void send(comm::Envelope envelope) { switchboard_.send(std::move(envelope)); }

  /// When all are silent for `timeout_s`, the awaited are at fault.
  comm::Envelope receive(const Awaited& awaited);
  comm::Envelope receive(const std::string& awaited) {
    return receive([&] { return std::vector{awaited}; });
  }

  /// Waits for one message from each.
  void hear_from(std::set<std::string> names);

  template <typename Answer>
  Answer ask(const std::string& peer, comm::Message request) {
    send({peer, std::move(request)});
    return std::get<Answer>(receive(peer).message);
  }

  /// Takes a rollout worker for lost. `how` is the rest of a sentence.
  void dismiss(const std::string& worker, const std::string& how);

  /// From now on only the ranks are heard, and no signal is, so that nothing disturbs a last save.
  /// A rank's Failure is a message like any other then, unless it rules that save out.
  void wind_down();

  /// Lets the children exit by themselves.
  void stop();

  /// Tells the other machines and the joiners how the run has ended.
  void say_farewell(const comm::Farewell& farewell);

 private:
  /// A process that the run started.
  struct Post {
    int64_t machine = 0;
    int64_t place = 0;
    int64_t losses = 0;  // of the workers before it, since one of them last delivered a group
  };

  void start(const std::string& name, const Post& post, const std::string& replaced = "");
  std::optional<comm::Envelope> poll();
  std::optional<comm::Envelope> sort_out(comm::Envelope envelope);
  void on_silence(const std::vector<std::string>& awaited);
  [[noreturn]] void on_failure(const std::string& peer, const comm::Failure& failure);
  [[noreturn]] void blame(std::string suspect, std::string text, bool ranks_can_save);
  [[nodiscard]] bool holds_rank(const std::string& name) const;

  const Config& config_;
  Launch launch_;
  Placement placement_;
  bool on_gpus_;  // as the first machine decides for all
  Signals signals_;
  Machine machine_;
  Sites sites_;
  Switchboard switchboard_;
  std::optional<comm::Door> door_;
  comm::StoreServer store_;
  std::map<std::string, Post> posts_;
  int64_t workers_started_ = 0;
  std::deque<comm::Envelope> unsorted_;
  std::deque<comm::Envelope> from_workers_;  // until they are admitted
  comm::Clock::time_point last_check_;
  bool admits_workers_ = false;
  bool winding_down_ = false;
  bool has_rank_failed_ = false;
};

/// For Peers that are only the text worker, and so need no GPU.
inline Config text_worker_alone(const Config& config) {
  return {.device = Device::kCpu, .timeout_s = config.timeout_s, .learner = {.ranks = 0}};
}

}  // namespace cohort::run
