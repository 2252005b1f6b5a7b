// Operations on a gRPC completion queue, with functions for tags.
#pragma once

#include <absl/time/time.h>
#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>

namespace rollcall {

// What it captures lives until the operation has ended.
using Completion = std::function<void(bool ok)>;

// The tag for one operation.
inline void* Then(Completion completion) { return new Completion(std::move(completion)); }

inline gpr_timespec DeadlineAfter(absl::Duration timeout) {
  if (timeout <= absl::ZeroDuration()) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(absl::ToInt64Microseconds(timeout), GPR_TIMESPAN));
}

// Runs the completion of one operation, after `before`. Says whether one ended in time.
inline bool RunNext(grpc::CompletionQueue& queue, absl::Duration timeout,
                    const std::function<void()>& before = nullptr) {
  void* tag = nullptr;
  bool ok = false;
  if (queue.AsyncNext(&tag, &ok, DeadlineAfter(timeout)) != grpc::CompletionQueue::GOT_EVENT)
    return false;
  if (before) before();
  (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
  return true;
}

}  // namespace rollcall
