#include "base/checksum.h"

#include <fcntl.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fmt/format.h>
#include <cstdio>
#include <fstream>
#include <memory>
#include <vector>

namespace cohort {

uint64_t hash_of(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string checksum_of(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  std::vector<char> chunk(1 << 18);
  while (stream) {
    XXH3_64bits_update(&state, chunk.data(), stream.read(chunk.data(), std::ssize(chunk)).gcount());
  }
  return stream.eof() ? fmt::format("{:016x}", XXH3_64bits_digest(&state)) : "";
}

std::string write_with_checksum(const std::filesystem::path& file,
                                const std::function<void(const WriteBytes&)>& produce) {
  const auto require = [&](bool succeeded) {
    if (succeeded) return;
    throw std::runtime_error(fmt::format("Could not write {}. Is the disk full?", file.string()));
  };
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "wbe"),
                                                               std::fclose);
  require(stream != nullptr);
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  produce([&](std::string_view bytes) {
    constexpr size_t kChunk = 1 << 20;  // still in the cache for its second use
    for (size_t first = 0; first < bytes.size(); first += kChunk) {
      const std::string_view chunk = bytes.substr(first, kChunk);
      XXH3_64bits_update(&state, chunk.data(), chunk.size());
      require(std::fwrite(chunk.data(), 1, chunk.size(), stream.get()) == chunk.size());
    }
    // The disk starts on these while the next are hashed.
    if (bytes.size() >= kChunk) sync_file_range(fileno(stream.get()), 0, 0, SYNC_FILE_RANGE_WRITE);
  });
  require(std::fflush(stream.get()) == 0);
  require(fsync(fileno(stream.get())) == 0 || errno == EINVAL);  // some file systems cannot sync
  return fmt::format("{:016x}", XXH3_64bits_digest(&state));
}

}  // namespace cohort
