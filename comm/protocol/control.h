#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/protocol/fields.h"
#include "comm/protocol/trajectory.h"

/// How processes meet, save, fail and stop. Any kind of peer may send or receive these messages.
namespace cohort::comm {

/// The version of the protocol. Raise it with any change to a message, here and in
/// python/cohort/messages.py.
constexpr int64_t kProtocol = 15;

using Bytes = std::vector<uint8_t>;

/// Where a comm::Server listens.
struct Address {
  int64_t machine = 0;
  std::string path;  // its local socket, for processes on the same machine
  std::string host;  // with `port`, its TCP socket, for processes on other machines
  int64_t port = 0;
  COHORT_FIELDS(machine, path, host, port)
};

/// What a process needs to know about its machine, and about how to reach the other machines.
struct MachineInfo {
  int64_t machine = 0;             // the machine's index, or -1 for a worker that a user added
  std::string folder;              // a private folder for local sockets
  std::string host = "127.0.0.1";  // the address at which other machines reach this one
  std::string listen_host;         // the address that this machine's TCP sockets bind
  std::string first_host;          // the address at which this machine reaches the first one
  std::optional<std::string> key;  // the run's CURVE secret; unset if all sockets are local
  Address store;                   // where the members of a process group find each other
  double heartbeat_timeout_s = 15;
  int64_t busy_processes =
      1;                    // the number of processes that compute at once, and so share the cores
  int64_t ranks = 0;        // the number of the run's ranks on this machine
  int64_t workers = 1;      // the number of the run's rollout workers on this machine
  int64_t local_index = 0;  // this process's index among those ranks and workers, ranks first
  bool on_gpus = false;
  COHORT_FIELDS(machine, folder, host, listen_host, first_host, key, store, heartbeat_timeout_s,
                busy_processes, ranks, workers, local_index, on_gpus)
};

/// A peer's first message.
struct Hello {
  std::string name;  // empty for a worker that a user added, which the run then names
  int64_t protocol = kProtocol;
  COHORT_MESSAGE(Hello, name, protocol)
};

/// An error, in place of the answer to a request.
struct Failure {
  bool bad_input = false;  // the user's files or settings are at fault
  std::string text;
  bool cannot_save = false;  // a rank failed inside an update, so its state is unusable
  std::optional<int64_t> non_finite_version;  // a version whose logits are not finite
  COHORT_MESSAGE(Failure, bad_input, text, cannot_save, non_finite_version)
};

/// Tells a peer to write its log to a file from now on. It has no answer.
struct OpenLog {
  std::string file;
  COHORT_MESSAGE(OpenLog, file)
};

/// Tells a rank to write its shard of the learner's state, or the text worker to write the
/// tokenizer. A rank answers even in the middle of other work.
struct Save {
  std::string folder;
  int64_t version = 0;
  /// Tokens on which the ranks first check that the weights give finite logits. That takes
  /// collective calls, so it is empty unless all ranks are idle.
  TokenIds probe;
  COHORT_MESSAGE(Save, folder, version, probe)
};

struct Saved {
  std::string checksum;  // of the file that a rank wrote
  bool passed_probe = false;
  std::optional<std::string> error;  // why it could not be written
  COHORT_MESSAGE(Saved, checksum, passed_probe, error)
};

/// Tells a child process to exit. It has no answer.
struct Stop {
  COHORT_MESSAGE(Stop)
};

/// Sent now and then during long work, so that the run does not time out.
struct StillWorking {
  COHORT_MESSAGE(StillWorking)
};

/// Reports that a process has exited or frozen, or that its connection has ended.
struct Lost {
  std::string name;
  /// Words that follow the name in a sentence, such as "exited with status 1". Empty if only the
  /// end of the connection is known.
  std::string how;
  COHORT_MESSAGE(Lost, name, how)
};

/// Tells other machines' supervisors, and workers that users added, how the run ended.
struct RunEnded {
  int64_t status = 0;  // the exit status
  std::string text;
  COHORT_MESSAGE(RunEnded, status, text)
};

/// Another machine's supervisor introduces its machine. The fields are those of MachineInfo.
struct MachineJoined {
  std::string folder;
  std::string host;
  std::string first_host;
  COHORT_MESSAGE(MachineJoined, folder, host, first_host)
};

/// Tells a supervisor to start a child process, whose name says what it does.
struct StartProcess {
  std::string name;
  std::string replaced;  // the name of a child to kill first, or empty
  COHORT_MESSAGE(StartProcess, name, replaced)
};

/// Another machine's supervisor passes on a signal that it received.
struct SignalReceived {
  int64_t number = 0;
  COHORT_MESSAGE(SignalReceived, number)
};

/// A request to the store of comm/store.h, and its answer. The store sets the value if there is
/// one, and answers with what it holds under the key.
struct StoreEntry {
  std::string key;
  std::optional<Bytes> value;
  COHORT_MESSAGE(StoreEntry, key, value)
};

}  // namespace cohort::comm
