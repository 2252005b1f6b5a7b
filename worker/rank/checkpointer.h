// Saves a replica in the background, and loads one.
#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <optional>
#include <string>
#include <thread>

#include "worker/rank/link.h"
#include "worker/rank/replica.h"

namespace rollcall::rank {

inline constexpr absl::Duration kCheckpointBudget = absl::Minutes(30);

class Checkpointer {
 public:
  // With an empty folder it finds nothing and saves nothing.
  Checkpointer(std::string folder, Link& link);
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer() { Wait(); }

  // How good a saver this rank would be: 2 if it can write to the folder, 1 if it can make it.
  uint8_t fitness() const { return fitness_; }
  // The step of the newest checkpoint that this rank wrote or read.
  std::optional<uint64_t> saved_step() const;

  // The step that Load would probably find, or nothing if it would have nothing to look at.
  absl::StatusOr<std::optional<uint64_t>> Peek() const;
  // Fills the tensors from the newest whole checkpoint and gives its step, or nothing if there is
  // none. BadInput if that checkpoint is another model's.
  absl::StatusOr<std::optional<uint64_t>> Load(Replica& replica);

  // Copies the state and returns. It does nothing while the last save is still being written. A
  // save that fails is reported to the agent.
  absl::Status StartSave(const Replica& replica);
  void Wait();

 private:
  void Write(const State& state, uint64_t step);
  void NoteSaved(uint64_t step);

  const std::string folder_;
  const uint8_t fitness_;
  Link& link_;
  // One more than the step, or 0.
  std::atomic<uint64_t> saved_ = 0;
  // While it is set, the image is the writing thread's.
  std::atomic<bool> writing_ = false;
  std::string image_;
  std::thread writer_;
};

}  // namespace rollcall::rank
