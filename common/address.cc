#include "common/address.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

#include "common/files.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall {
namespace {

bool IsIpv6(const std::string& host) {
  in6_addr address{};
  return inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &address) == 1;
}

bool IsHostName(const std::string& host) {
  return !host.empty() && host.size() <= 253 && std::all_of(host.begin(), host.end(), [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  });
}

absl::StatusOr<int> Bind(const addrinfo& entry, int fd, const std::string& name) {
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(fd, entry.ai_addr, entry.ai_addrlen) != 0) {
    if (errno == EADDRINUSE) return absl::AlreadyExistsError(name + " is already in use");
    return SystemError("listen on", name);
  }
  // The port lies at the same offset in both families.
  sockaddr_in6 bound{};
  socklen_t size = sizeof bound;
  getsockname(fd, reinterpret_cast<sockaddr*>(&bound), &size);
  return ntohs(bound.sin6_port);
}

}  // namespace

std::string HostPort::ToString() const {
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

absl::StatusOr<HostPort> ParseHostPort(std::string_view text) {
  std::string rest = Lowercase(Trim(text));
  if (rest.starts_with("grpc://")) rest.erase(0, 7);
  if (const size_t scheme = rest.find("://"); scheme != std::string::npos) {
    return BadInput("'{}' is not a gRPC address; leave out '{}'", text, rest.substr(0, scheme + 3));
  }
  const size_t colon = rest.rfind(':');
  if (colon == std::string::npos || rest.ends_with(']')) {
    return BadInput("'{}' has no port; write it as {}:2222", text, rest.empty() ? "host" : rest);
  }
  std::string host(Trim(rest.substr(0, colon)));
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
    if (!IsIpv6(host)) return BadInput("'{}' has no IPv6 address between its brackets", text);
  } else if (IsIpv6(host) || IsIpv6(rest)) {
    return BadInput(
        "'{}' is an IPv6 address without brackets, so its last group may or may not "
        "be a port; write it as [address]:port",
        text);
  } else if (!IsHostName(host)) {
    return BadInput("'{}' does not start with a host name or an IP address", text);
  }
  const std::optional<int64_t> port = ParseInteger(Trim(std::string_view(rest).substr(colon + 1)));
  if (!port || *port < 1 || *port > 65535) {
    return BadInput("'{}' needs a port from 1 to 65535", text);
  }
  return HostPort{host, static_cast<int>(*port)};
}

bool IsLoopbackHost(const std::string& host) {
  in_addr v4{};
  in6_addr v6{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

bool IsSameHost(const std::string& a, const std::string& b) {
  return a == b || (IsLoopbackHost(a) && IsLoopbackHost(b));
}

absl::StatusOr<int> TryPort(const HostPort& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (error != 0) return Failed("cannot look up {}: {}", address.host, gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  // A name may stand for an address of a family that this machine lacks, so one success is enough.
  // But a port that is taken on any of them would send some clients to a stranger.
  absl::StatusOr<int> result = Failed("this machine cannot listen on {}", address.ToString());
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const Fd fd(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!fd.valid()) continue;
    absl::StatusOr<int> port = Bind(*entry, fd.get(), address.ToString());
    if (absl::IsAlreadyExists(port.status())) return port;
    if (!result.ok()) result = port;
  }
  return result;
}

std::string OwnHostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace rollcall
