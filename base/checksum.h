#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace cohort {

/// The 64-bit XXH3 hash, which is the same across versions and machines.
uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);

/// The XXH3 hash of a whole file, in hexadecimal. Returns "" if the file cannot be read.
std::string checksum_of(const std::filesystem::path& file);

/// Appends bytes to the file that is being written.
using WriteBytes = std::function<void(std::string_view)>;
/// Fills a new file with the bytes that `produce` passes to its argument, and returns their
/// checksum once they are on the disk. Throws std::runtime_error.
std::string write_with_checksum(const std::filesystem::path& file,
                                const std::function<void(const WriteBytes&)>& produce);

}  // namespace cohort
