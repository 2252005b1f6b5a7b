// Ports for servers that another process will start.
#pragma once

#include <absl/status/statusor.h>

#include "common/files.h"

namespace rollcall {

// Other Rollcall processes keep off the port while this lives. The port itself is not bound.
struct ReservedPort {
  int port;
  Fd claim;
};

// `wanted` if it is free. Otherwise one below the range that the kernel hands out by itself.
absl::StatusOr<ReservedPort> ReservePort(int wanted = 0);

}  // namespace rollcall
