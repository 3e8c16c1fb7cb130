#pragma once

#include <filesystem>
#include <string>

namespace cohort::comm {

/// A run's CURVE key pair. Both ends of a connection hold the same one, and admit no other.
class Key {
 public:
  static Key generate();

  /// Throws std::invalid_argument unless the file holds a key and only its owner can read it.
  static Key read(const std::filesystem::path& file);

  /// Both halves are 40 characters of Z85.
  explicit Key(std::string secret);

  [[nodiscard]] const std::string& secret() const { return secret_; }
  [[nodiscard]] const std::string& public_half() const { return public_half_; }

 private:
  std::string secret_;
  std::string public_half_;
};

}  // namespace cohort::comm
