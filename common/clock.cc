#include "common/clock.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <chrono>

#include "common/status.h"
#include "common/text.h"

namespace rollcall {

Instant Instant::Now() {
  return Instant(absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()));
}

Instant AwakeClock::Read(Instant now) {
  constexpr absl::Duration kLongestGap = absl::Milliseconds(250);
  awake_ = awake_ + std::min(now - last_, kLongestGap);
  last_ = now;
  return awake_;
}

double UnixSeconds() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  const std::string word = Lowercase(Trim(text));
  if (word == "off") return absl::InfiniteDuration();
  absl::Duration duration;
  if (!absl::ParseDuration(word, &duration) || duration <= absl::ZeroDuration()) {
    return BadInput(
        "'{}' is not a duration; write a positive number with a unit, such as 500ms, "
        "30s or 10m, or 'off'",
        text);
  }
  return duration;
}

std::string Describe(absl::Duration duration) {
  if (duration == absl::InfiniteDuration()) return "off";
  const double seconds = absl::ToDoubleSeconds(duration);
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1000);
  if (seconds < 9.95) return fmt::format("{:.2g} s", seconds);
  if (seconds < 120) return fmt::format("{:.0f} s", seconds);
  return fmt::format("{:.0f} min", seconds / 60);
}

}  // namespace rollcall
