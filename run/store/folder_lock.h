#pragma once

#include <filesystem>

namespace cohort::run {

/// Keeps other runs out of a folder, and follows that folder when it is renamed.
class FolderLock {
 public:
  /// Throws BadInput if another run holds the lock.
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// The folder's current path. Throws std::runtime_error if it has been deleted.
  [[nodiscard]] std::filesystem::path path() const;

  /// A path under /proc that leads to the folder even after a rename, for this process and its
  /// children.
  [[nodiscard]] std::filesystem::path link() const;

 private:
  std::filesystem::path first_path_;
  int descriptor_;
};

}  // namespace cohort::run
