#include "base/network.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fmt/format.h>
#include <array>
#include <charconv>
#include <cstring>
#include <stdexcept>

#include "base/errors.h"

namespace cohort {
namespace {

sockaddr_in find_address(const HostPort& place) {
  const addrinfo wanted{.ai_family = AF_INET};
  addrinfo* found = nullptr;
  if (getaddrinfo(place.host.c_str(), nullptr, &wanted, &found) != 0) {
    throw BadInput(fmt::format("The host {} has no IPv4 address.", place.host));
  }
  sockaddr_in address{};
  std::memcpy(&address, found->ai_addr, sizeof address);
  freeaddrinfo(found);
  address.sin_port = htons(place.port);
  return address;
}

std::string numeric_address(const sockaddr_in& address) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size());
}

struct Attempt {
  int error = 0;
  sockaddr_in own{};
};

Attempt try_connecting(const HostPort& place, int type) {
  const sockaddr_in address = find_address(place);
  const int descriptor = socket(AF_INET, type | SOCK_CLOEXEC, 0);
  const timeval timeout{.tv_sec = 2};
  setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  Attempt attempt;
  if (connect(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    attempt.error = errno;
  }
  socklen_t size = sizeof attempt.own;
  getsockname(descriptor, reinterpret_cast<sockaddr*>(&attempt.own), &size);
  close(descriptor);
  return attempt;
}

}  // namespace

std::optional<HostPort> HostPort::parse(std::string_view text) {
  constexpr std::string_view kScheme = "tcp://";
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";
  if (text.starts_with(kScheme)) text.remove_prefix(kScheme.size());
  const std::string_view host = text.substr(0, text.find(':'));
  if (host.find_first_not_of("0123456789") == std::string_view::npos || host.size() > 255 ||
      host.find_first_not_of(kLetters) != std::string_view::npos) {
    return {};
  }
  uint16_t port = 0;
  if (host != text) {
    const auto [end, error] = std::from_chars(host.end() + 1, text.end(), port);
    if (error != std::errc() || end != text.end()) return {};
  }
  return HostPort{std::string(host), port};
}

std::string own_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string resolve_host(const std::string& host) { return numeric_address(find_address({host})); }

std::string own_address_towards(const std::string& host) {
  const Attempt attempt = try_connecting({host, 1}, SOCK_DGRAM);  // which sends nothing
  if (attempt.error != 0) throw std::runtime_error(fmt::format("There is no route to {}.", host));
  return numeric_address(attempt.own);
}

Port try_port(const HostPort& place) {
  const int error = try_connecting(place, SOCK_STREAM).error;
  return error == 0 ? Port::kOpen : error == ECONNREFUSED ? Port::kClosed : Port::kUnreachable;
}

}  // namespace cohort
