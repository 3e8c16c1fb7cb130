#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <cstdlib>
#include <fstream>

namespace cohort {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& file) {
  throw std::runtime_error(fmt::format("Could not write {}. Is the disk full?", file.string()));
}

}  // namespace

void append_text(const fs::path& file, const std::string& text) {
  std::ofstream stream(file, std::ios::app | std::ios::binary);
  std::error_code error;
  const uintmax_t size = fs::file_size(file, error);
  stream.write(text.data(), std::ssize(text));
  stream.close();
  if (stream) return;
  if (!error) fs::resize_file(file, size, error);
  fail_to_write(file);
}

void replace_text(const fs::path& file, const std::string& text, mode_t mode) {
  const fs::path partial = file.string() + ".partial";
  fs::remove(partial);
  const int descriptor = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0)
    throw std::system_error(errno, std::generic_category(), "Could not make " + partial.string());
  close(descriptor);
  append_text(partial, text);
  move_into_place(partial, file);
}

void flush_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool failed = fsync(descriptor) != 0 && errno != EINVAL;  // some file systems cannot sync
  close(descriptor);
  if (failed) fail_to_write(path);
}

void move_into_place(const fs::path& from, const fs::path& to) {
  if (fs::is_directory(from)) {
    for (const auto& entry : fs::recursive_directory_iterator(from)) flush_to_disk(entry);
  }
  flush_to_disk(from);
  fs::rename(from, to);
  flush_to_disk(fs::absolute(to).parent_path());
}

FileTexts read_folder(const fs::path& folder) {
  FileTexts files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    std::ifstream stream(entry.path(), std::ios::binary);
    files[entry.path().lexically_relative(folder)].assign(std::istreambuf_iterator(stream), {});
  }
  return files;
}

void write_folder(const fs::path& folder, const FileTexts& files) {
  for (const auto& [name, text] : files) {
    fs::create_directories((folder / name).parent_path());
    append_text(folder / name, text);
  }
}

TemporaryFolder::TemporaryFolder(fs::path path) : path_(std::move(path)) {
  fs::create_directories(path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path make_private_folder(const fs::path& prefix) {
  std::string name = fs::absolute(prefix).string() + "XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "Could not make " + name);
  }
  return name;
}

}  // namespace cohort
