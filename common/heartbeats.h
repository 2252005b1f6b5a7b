// What the coordinator and its agents both know of a job's pace.
#pragma once

#include <absl/time/time.h>

#include <algorithm>

namespace rollcall {

// A large job's interval is longer.
inline constexpr absl::Duration kUsualHeartbeatInterval = absl::Milliseconds(500);

// Agents that have lost their coordinator dial at random times within this, so as not to swamp it.
inline absl::Duration RedialSpread(absl::Duration heartbeat_interval) {
  return 2 * std::max(heartbeat_interval - kUsualHeartbeatInterval, absl::ZeroDuration());
}

}  // namespace rollcall
