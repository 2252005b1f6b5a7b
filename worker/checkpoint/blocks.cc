#include "worker/checkpoint/blocks.h"

#include <xxhash.h>
// Where the library was built with it, this picks the widest vector instructions that the CPU has.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <atomic>

#include "common/os/affinity.h"
#include "common/os/parallel.h"

namespace rollcall::checkpoint {
namespace {

int64_t NanosecondsOfThread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::ToInt64Nanoseconds(absl::DurationFromTimespec(time));
}

}  // namespace

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_64bits_reset(state_.get());
}

Checksum& Checksum::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(state_.get()); }

absl::StatusOr<bool> ReadAndCheck(const std::function<absl::Status(const Sink&)>& read,
                                  uint64_t size, uint64_t checksum, const Sink& sink) {
  Checksum found;
  bool is_too_long = false;
  absl::Status status = read([&](std::string_view piece) {
    is_too_long = piece.size() > size;
    if (is_too_long) return absl::OutOfRangeError("the block is too long");
    size -= piece.size();
    found.Add(piece);
    return sink(piece);
  });
  if (!status.ok() && !is_too_long) return status;
  return !is_too_long && size == 0 && found.value() == checksum;
}

absl::Status ForEachBlock(size_t count, const std::function<absl::Status(size_t)>& call,
                          absl::Duration* work) {
  std::atomic<int64_t> nanoseconds = 0;
  const auto timed = [&](size_t index) {
    const int64_t start = NanosecondsOfThread();
    absl::Status status = call(index);
    nanoseconds += NanosecondsOfThread() - start;
    return status;
  };
  absl::Status status =
      ForEachInParallel(count, std::clamp<size_t>(AllowedCpus().size(), 2, 8), timed);
  if (work != nullptr) *work = absl::Nanoseconds(nanoseconds.load());
  return status;
}

}  // namespace rollcall::checkpoint
