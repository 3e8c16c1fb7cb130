#pragma once

#include <filesystem>
#include <string>

namespace cohort::comm {

/// A run's key pair for CURVE, ZeroMQ's encryption and authentication. Both ends of a connection
/// hold the same pair, and accept no other.
class CurveKey {
 public:
  static CurveKey generate();

  /// Throws BadInput unless the file holds a key and only its owner can read it.
  static CurveKey read(const std::filesystem::path& file);

  /// Derives the public key from the secret one. Each is 40 characters of Z85, ZeroMQ's base 85.
  explicit CurveKey(std::string secret);

  [[nodiscard]] const std::string& secret() const { return secret_; }
  [[nodiscard]] const std::string& public_key() const { return public_key_; }

 private:
  std::string secret_;
  std::string public_key_;
};

}  // namespace cohort::comm
