#include "policy/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <fmt/format.h>
#include <fstream>
#include <vector>

namespace cohort::policy {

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

}  // namespace cohort::policy
