#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>

/// Writing that survives a kill or a loss of power. Failures throw std::runtime_error.
namespace cohort {

/// Appends `text` with a single write, and creates the file if it is missing. A write that fails
/// leaves none of the text.
void append_text(const std::filesystem::path& file, const std::string& text);

constexpr mode_t kOwnerOnly = 0600;

/// Replaces a file atomically: readers find the old text or the new, never a part.
void replace_text(const std::filesystem::path& file, const std::string& text, mode_t mode = 0666);

/// Waits until a file, or a folder's list of names, is on the disk.
void flush_to_disk(const std::filesystem::path& path);

/// Renames a finished file or folder into place, once all of it is on the disk.
void move_into_place(const std::filesystem::path& from, const std::filesystem::path& to);

/// The contents of a small folder's files, by their paths within the folder.
using FileTexts = std::map<std::filesystem::path, std::string>;
FileTexts read_folder(const std::filesystem::path& folder);
void write_folder(const std::filesystem::path& folder, const FileTexts& files);

/// Creates a folder, and deletes it with all its contents when this object is destroyed.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(std::filesystem::path path);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// Makes a folder named `prefix` and six random letters, which only this user can enter.
std::filesystem::path make_private_folder(const std::filesystem::path& prefix);

}  // namespace cohort
