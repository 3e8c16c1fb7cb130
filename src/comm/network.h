#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

/// IPv4 names and routes.
namespace cohort::comm {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kEveryInterface = "0.0.0.0";

struct HostPort {
  std::string host;
  int64_t port = 0;  // 0: any that is free

  /// Reads HOST or HOST:PORT, perhaps after tcp://.
  static std::optional<HostPort> parse(std::string_view text);
  [[nodiscard]] std::string text() const { return host + ":" + std::to_string(port); }
};

/// Of an address in digits.
inline bool is_loopback(std::string_view address) { return address.starts_with("127."); }

std::string own_host_name();

/// Returns the address in digits. Throws std::invalid_argument for a name that has none.
std::string resolve(const std::string& host);

/// The address that this machine has for those that it reaches as it does `host`.
std::string own_address_towards(const std::string& host);

enum class Port : uint8_t { kOpen, kClosed, kUnreachable };

/// Tells a server that has gone from a network that is down. It takes up to two seconds.
Port try_port(const HostPort& place);

}  // namespace cohort::comm
