#include "run/invitation.h"

#include <fmt/format.h>
#include <fstream>
#include <thread>

#include "policy/checksum.h"
#include "run/files.h"
#include "run/peer_names.h"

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
         fmt::format(".cohort-invitation-{:016x}", policy::hash_of(launch.id + output.string()));
}

}  // namespace

Invitation::Invitation(const Config& config, const Launch& launch, const comm::Door& door)
    : file_(file_of(config, launch)) {
  fs::create_directories(file_.parent_path());
  replace_text(file_, fmt::format("{} {}\n", door.place.text(), door.key.secret()), kOwnerOnly);
}

Invitation::~Invitation() {
  std::error_code ignored;
  fs::remove(file_, ignored);
}

comm::Seconds Invitation::patience(const Config& config) {
  return comm::Seconds(std::min(config.timeout_s, 120.0));
}

comm::Door Invitation::await(const Config& config, const Launch& launch) {
  std::optional<comm::HostPort> place;
  for (const auto began = comm::Clock::now(); comm::Clock::now() - began < patience(config);
       std::this_thread::sleep_for(100ms)) {
    std::string address;
    std::string secret;
    if (!(std::ifstream(file_of(config, launch)) >> address >> secret)) continue;
    place = comm::HostPort::parse(address);
    // One that a killed run left behind names a closed port.
    if (place && comm::try_port(*place) == comm::Port::kOpen) return {*place, comm::Key(secret)};
  }
  const std::string self = machine_name(launch.machine);
  throw std::invalid_argument(
      place
          ? fmt::format(
                "{} cannot reach the first machine at {}. Set listen to an address that it can.",
                self, place->text())
          : fmt::format("{} found no word from the first machine beside {}. The output must be on "
                        "storage that all machines share, under the same path.",
                        self, config.output.value_or("")));
}

}  // namespace cohort::run
