// The losses that an agent's ranks have given, which outlive the ranks so that a replay can be
// compared with them. Only the latest are kept, and those just after each snapshot that the job may
// yet go back to.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "proto/session.pb.h"

namespace rollcall::agent {

struct Loss {
  uint64_t step = 0;
  double value = 0;
};

// In the order of their steps.
using Losses = std::span<const Loss>;

// The snapshots that a later generation may restore.
using Restorable = std::vector<v1::SnapshotId>;

class LossHistory {
 public:
  // For each rank and generation: how many of the latest losses are kept, and for how many steps
  // after each restorable snapshot.
  static constexpr size_t kLatest = 4096;
  static constexpr uint64_t kStepsAfterSnapshot = 1024;
  static constexpr size_t kMostPasses = 8;

  // Begins the pass of a new generation, and forgets the passes that nothing can be compared with.
  void Begin(const v1::Assignment& assignment, const Restorable& restorable);
  // Ignores a loss whose step is not after the last one of that rank and generation.
  void Add(uint32_t generation, uint32_t rank, const v1::StepLosses& losses,
           const Restorable& restorable);

  // The rank's losses in the newest generation, after the step that this restored.
  Losses Current(uint32_t rank) const;
  // The rank's losses after that same snapshot in earlier generations of the same size, oldest
  // first. None of them is empty.
  std::vector<Losses> Earlier(uint32_t rank) const;

 private:
  // The steps of one generation.
  struct Pass {
    uint64_t run = 0;
    uint32_t generation = 0;
    uint32_t world_size = 0;
    // Its step is zero if training began from nothing.
    v1::SnapshotId restored;
    // Its losses from here on are not compared: the step was bad, or the program has changed.
    uint64_t first_changed_step = UINT64_MAX;
    std::map<uint32_t, std::vector<Loss>> by_rank;

    // The pass took the snapshot or restored it, so its steps after that began from that state.
    bool WentThrough(const v1::SnapshotId& snapshot) const;
    Losses After(uint64_t step, uint32_t rank) const;
    void Trim(std::vector<Loss>& losses, const Restorable& restorable) const;
  };

  // Oldest first.
  std::vector<Pass> passes_;
};

}  // namespace rollcall::agent
