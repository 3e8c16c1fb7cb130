#pragma once

#include <string>

#include "comm/socket.h"
#include "policy/decoder.h"
#include "rollout/sampler.h"
#include "run/config.h"
#include "run/devices.h"

/// What the processes of a rank and of a rollout worker have in common.
namespace cohort::run {

/// Reads a child's `--join` and `--key`: the path of a local socket, or HOST:PORT and a key's file.
comm::Endpoint read_endpoint(const std::string& address, const std::string& key_file);

/// To be called before any thread starts.
void keep_freed_memory();

/// The supervisor decides what a signal means. It also bounds every wait of a child, which dies
/// with it.
void leave_signals_to_the_supervisor();

/// What a process computes with.
struct Equipment {
  Config config;  // with its share of the device's memory
  Workplace workplace;

  /// Takes this process's device, and its share of the machine's cores.
  explicit Equipment(const comm::Enlist& request);

  [[nodiscard]] policy::Decoder make_decoder(policy::ModelConfig model, int64_t vocab_size) const;
  void log() const;
};

/// A log that another machine cannot see yet is no reason to end a run.
void try_open_log(const comm::OpenLog& request);

/// Describes the exception that is being handled.
comm::Failure current_failure();

/// Shows the coordinator that long work is advancing.
class Pulse {
 public:
  explicit Pulse(comm::Dealer& socket) : socket_(socket) {}

  /// Returns whether it was due.
  bool operator()();

 private:
  comm::Dealer& socket_;
  comm::Clock::time_point last_;
};

/// Makes one pass, and sends the groups that it finishes. Returns how many.
size_t sample_once(rollout::Sampler& sampler, comm::Dealer& socket, Pulse& pulse);

}  // namespace cohort::run
