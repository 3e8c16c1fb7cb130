#include "base/json_file.h"

#include <fmt/format.h>
#include <fstream>

#include "base/errors.h"

namespace cohort {

nlohmann::json read_json_object(const std::filesystem::path& path) {
  constexpr uintmax_t kMaxBytes = 64 << 20;
  std::ifstream file(path);
  if (!file || !std::filesystem::is_regular_file(path)) {
    throw BadInput(fmt::format("{} is missing or cannot be read.", path.string()));
  }
  if (std::filesystem::file_size(path) > kMaxBytes) {
    throw BadInput(fmt::format("{} is over the limit of 64 MiB.", path.string()));
  }
  auto value = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (!value.is_object()) {
    throw BadInput(
        fmt::format("{} is truncated or is not a JSON object. Fetch it again.", path.string()));
  }
  return value;
}

void write_json(const std::filesystem::path& path, const nlohmann::json& value) {
  std::ofstream file(path);
  if (!(file << value.dump(2) << '\n' << std::flush)) {
    throw std::runtime_error(fmt::format("Could not write {}. Is the disk full?", path.string()));
  }
}

}  // namespace cohort
