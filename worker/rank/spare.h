// The rank's side of --preload: a spare copy of the program waits here to replace a rank.
#pragma once

#include <absl/status/status.h>

namespace rollcall::rank {

// In a spare, waits for the launch and sets its variables. In any other process, returns at once.
absl::Status AwaitLaunch();

// Whether the program has called AwaitLaunch, so that a spare of it would wait.
bool SpareWouldWait();

}  // namespace rollcall::rank
