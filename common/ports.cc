#include "common/ports.h"

#include <sys/socket.h>
#include <sys/un.h>

#include "common/address.h"
#include "common/random.h"
#include "common/status.h"

namespace rollcall {

absl::StatusOr<ReservedPort> ReservePort(int wanted) {
  constexpr int kFirst = 20000;
  constexpr int kCount = 10000;
  for (int attempt = 0; attempt < 200; ++attempt) {
    const int port =
        attempt == 0 && wanted != 0 ? wanted : kFirst + static_cast<int>(RandomId() % kCount);
    // An abstract socket's name is a lock that spans users and leaves no file behind.
    sockaddr_un name{.sun_family = AF_UNIX};
    fmt::format_to(name.sun_path + 1, "rollcall-port-{}", port);
    Fd claim(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!claim.valid()) return SystemError("reserve a port");
    if (bind(claim.get(), reinterpret_cast<sockaddr*>(&name), sizeof name) == 0 &&
        TryPort({"0.0.0.0", port}).ok() && !absl::IsAlreadyExists(TryPort({"::", port}).status())) {
      return ReservedPort{port, std::move(claim)};
    }
  }
  return Failed("there is no free port from {} to {}", kFirst, kFirst + kCount - 1);
}

}  // namespace rollcall
