#include "run/store/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fmt/format.h>

#include "base/errors.h"

namespace cohort::run {

FolderLock::FolderLock(const std::filesystem::path& folder)
    : first_path_(folder), descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  // Some network file systems have no locks, which is no reason to refuse them.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    throw BadInput(fmt::format("Another run is using {}. Wait for it, or choose another output.",
                               folder.string()));
  }
}

FolderLock::~FolderLock() { close(descriptor_); }

std::filesystem::path FolderLock::path() const {
  std::error_code error;
  std::filesystem::path now = std::filesystem::read_symlink(link(), error);
  if (std::filesystem::equivalent(now, link(), error)) return now;
  throw std::runtime_error(fmt::format(
      "The run's folder, {}, has been deleted or moved to another disk.", first_path_.string()));
}

std::filesystem::path FolderLock::link() const {
  return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_);
}

}  // namespace cohort::run
