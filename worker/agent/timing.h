// When an agent speaks and dials. Agents that act on one directive, or lose one coordinator, would
// otherwise all come back at the same moment.
#pragma once

#include <absl/time/time.h>

#include <algorithm>

#include "common/random.h"

namespace rollcall::agent {

// From a report to the next heartbeat. `urgent` reports come from all agents at once.
inline absl::Duration HeartbeatPause(absl::Duration interval, bool urgent, SeededRandom& random) {
  return urgent ? interval * (1 - random.Uniform() / 2) : interval;
}

class Redial {
 public:
  explicit Redial(uint64_t seed) : random_(seed) {}

  // The coordinator has answered. It asks for rarer heartbeats the more agents it has.
  void OnDirective(absl::Duration heartbeat_interval) {
    spread_ = 2 * std::max(heartbeat_interval - kSmallJobInterval, absl::ZeroDuration());
    pause_ = absl::ZeroDuration();
  }

  // From the end of a stream to the next attempt.
  absl::Duration NextPause() {
    pause_ = std::min(pause_ * 1.25 + kFirstPause, kLongestPause);
    return pause_ + spread_ * random_.Uniform();
  }

 private:
  static constexpr absl::Duration kFirstPause = absl::Milliseconds(5);
  static constexpr absl::Duration kLongestPause = absl::Milliseconds(250);
  static constexpr absl::Duration kSmallJobInterval = absl::Milliseconds(500);

  SeededRandom random_;
  absl::Duration pause_;
  absl::Duration spread_;
};

}  // namespace rollcall::agent
