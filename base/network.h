#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

/// IPv4 names and routes.
namespace cohort {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kEveryInterface = "0.0.0.0";

struct HostPort {
  std::string host;
  int64_t port = 0;  // 0 means any free port

  /// Reads HOST or HOST:PORT, perhaps after tcp://.
  static std::optional<HostPort> parse(std::string_view text);
  [[nodiscard]] std::string text() const { return host + ":" + std::to_string(port); }
};

/// Whether a numeric IPv4 address is a loopback address.
inline bool is_loopback(std::string_view address) { return address.starts_with("127."); }

std::string own_host_name();

/// Returns the host's numeric IPv4 address. Throws BadInput if it has none.
std::string resolve_host(const std::string& host);

/// The address of the local interface through which this machine reaches `host`.
std::string own_address_towards(const std::string& host);

enum class Port : uint8_t { kOpen, kClosed, kUnreachable };

/// Tries a TCP connection, for up to two seconds, to tell a server that has exited (kClosed) from a
/// network that is down (kUnreachable).
Port try_port(const HostPort& place);

}  // namespace cohort
