#include "run/cluster/rendezvous_file.h"

#include <fmt/format.h>
#include <fstream>
#include <thread>

#include "base/checksum.h"
#include "base/errors.h"
#include "base/files.h"
#include "comm/protocol/peer_names.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// The ranks write where the first machine says, so the path itself must agree.
fs::path file_of(const Config& config, const Launch& launch) {
  fs::path output = fs::path(config.output.value_or("")).lexically_normal();
  if (!output.has_filename()) output = output.parent_path();
  // The output itself is not looked up, as NFS would remember that it is missing.
  output = fs::weakly_canonical(output.parent_path()) / output.filename();
  return output.parent_path() /
         fmt::format(".cohort-invitation-{:016x}", hash_of(launch.id + output.string()));
}

}  // namespace

RendezvousFile::RendezvousFile(const Config& config, const Launch& launch,
                               const comm::TcpEndpoint& tcp)
    : file_(file_of(config, launch)) {
  fs::create_directories(file_.parent_path());
  replace_text(file_, fmt::format("{} {}\n", tcp.place.text(), tcp.key.secret()), kOwnerOnly);
}

RendezvousFile::~RendezvousFile() {
  std::error_code ignored;
  fs::remove(file_, ignored);
}

Seconds RendezvousFile::timeout(const Config& config) {
  return Seconds(std::min(config.timeout_s, 120.0));
}

comm::TcpEndpoint RendezvousFile::await(const Config& config, const Launch& launch) {
  std::optional<HostPort> place;
  for (const auto began = Clock::now(); Clock::now() - began < timeout(config);
       std::this_thread::sleep_for(100ms)) {
    std::string address;
    std::string secret;
    if (!(std::ifstream(file_of(config, launch)) >> address >> secret)) continue;
    place = HostPort::parse(address);
    // A file that a killed run left behind names a closed port.
    if (place && try_port(*place) == Port::kOpen) return {*place, comm::CurveKey(secret)};
  }
  const std::string self = comm::machine_name(launch.machine);
  throw BadInput(
      place ? fmt::format(
                  "{} cannot reach the first machine at {}. Set listen to an address that it can.",
                  self, place->text())
            : fmt::format("{} found no rendezvous file beside {}. The output must be on "
                          "storage that all machines share, under the same path.",
                          self, config.output.value_or("")));
}

}  // namespace cohort::run
