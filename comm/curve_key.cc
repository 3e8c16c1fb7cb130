#include "comm/curve_key.h"

#include <zmq.h>

#include <fmt/format.h>
#include <fstream>
#include <iomanip>

#include "base/errors.h"

namespace cohort::comm {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLength = 40;

}  // namespace

CurveKey::CurveKey(std::string secret) : secret_(std::move(secret)), public_key_(kLength, '\0') {
  if (secret_.size() != kLength || secret_.find('\0') != std::string::npos ||
      zmq_curve_public(public_key_.data(), secret_.c_str()) != 0) {
    throw BadInput("A key is 40 characters of Z85.");
  }
}

CurveKey CurveKey::generate() {
  std::string public_key(kLength, '\0');
  std::string secret(kLength, '\0');
  if (zmq_curve_keypair(public_key.data(), secret.data()) != 0) {
    throw std::runtime_error("This ZeroMQ lacks CURVE. Use one that is built with libsodium.");
  }
  return CurveKey(secret);
}

CurveKey CurveKey::read(const fs::path& file) {
  const auto refuse = [&](std::string_view problem) {
    return BadInput(fmt::format("{} {}.", file.string(), problem));
  };
  std::error_code ignored;
  const fs::file_status status = fs::status(file, ignored);
  std::ifstream stream;
  if (fs::is_regular_file(status)) stream.open(file);
  if (!stream.is_open()) throw refuse("is missing or cannot be read");
  if ((status.permissions() & (fs::perms::group_all | fs::perms::others_all)) != fs::perms::none) {
    throw refuse("is open to other users. Close it with chmod 600");
  }
  std::string secret;
  stream >> std::setw(kLength + 1) >> secret;
  try {
    return CurveKey(secret);
  } catch (const BadInput&) {
    throw refuse("holds no key. Use the file `key` of the run's folder");
  }
}

}  // namespace cohort::comm
