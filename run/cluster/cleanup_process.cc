#include "run/cluster/cleanup_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <system_error>
#include <thread>

#include "base/clock.h"
#include "base/environment.h"
#include "base/files.h"

namespace cohort::run {
namespace {

constexpr const char* kScript = R"sh(
trap '' HUP INT TERM
read _
for file in $(grep -lzxF "$1=$2" /proc/[0-9]*/environ); do
  process=${file%/environ}
  kill -9 "${process#/proc/}"
done
rm -rf "$2")sh";

std::filesystem::path temporary_folder() {
  constexpr size_t kMaxParent = 80;  // a socket's whole path has 107 bytes
  const std::string preferred = environment_variable("TMPDIR");
  return preferred.size() <= kMaxParent && std::filesystem::is_directory(preferred) ? preferred
                                                                                    : "/tmp";
}

}  // namespace

CleanupProcess::CleanupProcess() : folder_(make_private_folder(temporary_folder() / "cohort-")) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "Could not make a pipe");
  alive_ = ends[1];
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[0], STDIN_FILENO);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&files, output, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const std::array<const char*, 7> command = {"/bin/sh",        "-c",      kScript,
                                              "cohort-janitor", kVariable, folder_.c_str()};
  const int error = posix_spawn(&pid_, command[0], &files, &attributes,
                                const_cast<char* const*>(command.data()), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  close(ends[0]);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "Could not start /bin/sh");
}

CleanupProcess::~CleanupProcess() {
  using namespace std::chrono_literals;
  close(alive_);
  for (WaitTimer waited; waitpid(pid_, nullptr, WNOHANG) == 0 && waited() < 5s;)
    std::this_thread::sleep_for(2ms);
}

}  // namespace cohort::run
