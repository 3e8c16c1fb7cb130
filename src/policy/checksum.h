#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace cohort::policy {

/// XXH3's 64 bits, which stay the same across versions and machines.
uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);

/// The same of a whole file, in hexadecimal. Returns "" if it cannot be read.
std::string checksum_of(const std::filesystem::path& file);

/// Fills a new file with the bytes that `produce` hands to its argument, and returns its checksum
/// once they are on the disk. Throws std::runtime_error.
using WriteBytes = std::function<void(std::string_view)>;
std::string write_with_checksum(const std::filesystem::path& file,
                                const std::function<void(const WriteBytes&)>& produce);

}  // namespace cohort::policy
