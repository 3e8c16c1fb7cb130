// Moves a model's weights to one worker by each transport, beside raw copies over the same links.
// Usage: cohort_bench_transports BEFORE AFTER, two model folders that are one update apart.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <future>
#include <iostream>

#include "base/files.h"
#include "comm/store.h"
#include "comm/weight_mirror.h"
#include "comm/weight_source.h"
#include "learner/buffer.h"
#include "run/roles/process_context.h"

namespace cohort {
namespace {

using Values = std::vector<comm::WeightSource::Value>;

Values read_values(const std::filesystem::path& folder) {
  const auto units = learner::load_units(
      policy::ModelFiles(folder), *make_ops(policy::Kernels::kTuned, policy::Precision::kBf16Mixed),
      {}, {});
  Values values;
  for (int64_t unit = 0; unit < std::ssize(units); ++unit) {
    for (const learner::Buffer& buffer : units[unit]) values.push_back({unit, true, buffer.value});
  }
  return values;
}

/// Prints the median of seven moves, after one that touches the memory. `move` returns its bytes.
int64_t report(
    std::string_view name, const std::function<int64_t()>& move,
    const std::function<void()>& prepare = [] {}) {
  std::array<double, 8> seconds{};
  int64_t bytes = 0;
  for (double& time : seconds) {
    prepare();
    const auto began = Clock::now();
    bytes = move();
    time = Seconds(Clock::now() - began).count();
  }
  std::sort(seconds.begin() + 1, seconds.end());
  std::cout << fmt::format("| {} | {:.1f} | {:.0f} |\n", name, static_cast<double>(bytes) / 1e6,
                           1e3 * seconds[4]);
  return bytes;
}

std::array<int, 2> connected_pair(int family) {
  std::array<int, 2> ends{};
  if (family == AF_UNIX) {
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
    return ends;
  }
  sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, address, size) != 0 || listen(listener, 1) != 0 ||
      getsockname(listener, address, &size) != 0 || connect(ends[0], address, size) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  ends[1] = accept(listener, nullptr, nullptr);
  return ends;
}

void report_raw_copy(std::string_view name, int family, int64_t bytes) {
  const std::array<int, 2> ends = connected_pair(family);
  const std::vector<char> sent(bytes, 1);
  std::vector<char> received(bytes);
  report(name, [&] {
    const std::jthread sender([&] { send(ends[0], sent.data(), bytes, 0); });
    return recv(ends[1], received.data(), bytes, MSG_WAITALL);
  });
}

struct Way {
  std::string_view name;
  bool broadcasts;
  bool with_snapshot;
  bool with_curve;
};

/// From the update to the worker's checked copy.
int64_t report_transport(const Way& way, const std::array<Values, 2>& versions) {
  const TemporaryFolder folder(make_private_folder("/tmp/cohort-"));
  comm::MachineInfo machine_info{.folder = folder.path(),
                                 .listen_host = kLoopback,
                                 .first_host = kLoopback,
                                 .key = comm::CurveKey::generate().secret()};
  const comm::StoreServer store(machine_info);
  machine_info.store = store.address();
  Values live = versions[0];
  for (auto& value : live) value.shard = value.shard.clone();
  comm::WeightSource source(machine_info, "weights", live);
  machine_info.machine = way.with_curve ? -1 : 0;
  comm::WeightMirror mirror(machine_info);

  int64_t version = 0;
  const auto update = [&] {
    ++version;
    for (size_t i = 0; i < live.size(); ++i) live[i].shard.copy_(versions[version % 2][i].shard);
  };
  const auto move = [&] {
    const comm::ShardManifest shard_manifest = source.publish({version, way.with_snapshot});
    comm::Sync sync{{version, shard_manifest.buffers, {shard_manifest.shard}}};
    std::jthread sender;
    if (way.broadcasts) {
      sender = std::jthread([&] { source.broadcast({0, 0, 2}, sync.manifest, [] {}); });
      sync.broadcast_rank = {0, 1, 2};
    }
    return mirror.sync(sync, [] {}).report.bytes;
  };
  return report(way.name, move, update);
}

}  // namespace
}  // namespace cohort

int main(int argc, char** argv) {
  using namespace cohort;
  if (argc != 3) return 2;
  run::keep_freed_memory();
  const std::array versions = {read_values(argv[1]), read_values(argv[2])};
  std::cout << "| Transport | MB | Milliseconds |\n|---|---|---|\n";
  const int64_t whole =
      report_transport({"ZeroMQ, whole, local socket", false, false, false}, versions);
  report_transport({"ZeroMQ, delta, local socket", false, true, false}, versions);
  report_raw_copy("Raw copy, local socket", AF_UNIX, whole);
  report_transport({"Broadcast, TCP", true, false, false}, versions);
  report_transport({"ZeroMQ, whole, TCP with CURVE", false, false, true}, versions);
  report_transport({"ZeroMQ, delta, TCP with CURVE", false, true, true}, versions);
  report_raw_copy("Raw copy, TCP", AF_INET, whole);
}
