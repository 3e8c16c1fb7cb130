#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace cohort::policy {

/// XXH3's 64 bits, which stay the same across versions and machines.
uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);

/// The same of a whole file, in hexadecimal. Returns "" if it cannot be read.
std::string checksum_of(const std::filesystem::path& file);

}  // namespace cohort::policy
