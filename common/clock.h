// Monotonic time, and durations as people write and read them.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <string>
#include <string_view>

namespace rollcall {

// A reading of a clock that never jumps. Its origin means nothing.
class Instant {
 public:
  constexpr Instant() = default;
  static Instant Now();

  friend Instant operator+(Instant at, absl::Duration later) { return Instant(at.since_ + later); }
  friend absl::Duration operator-(Instant a, Instant b) { return a.since_ - b.since_; }
  friend bool operator<(Instant a, Instant b) { return a.since_ < b.since_; }
  friend bool operator>=(Instant a, Instant b) { return a.since_ >= b.since_; }

 private:
  explicit Instant(absl::Duration since) : since_(since) {}
  absl::Duration since_;
};

// A clock that runs only while its owner does. The owner reads it many times a second, so a longer
// gap means that the owner itself was stalled, and that time counts against nobody.
class AwakeClock {
 public:
  explicit AwakeClock(Instant start) : last_(start), awake_(start) {}
  Instant Read(Instant now);

 private:
  Instant last_;
  Instant awake_;
};

double UnixSeconds();

// Reads "500ms", "1m30s" or "off", which is an infinite duration. Zero is refused.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

// "250 ms", "6.2 s", "10 min".
std::string Describe(absl::Duration duration);

}  // namespace rollcall
