// Decides which snapshot is safe, and which one a new generation restores. Agents give up a
// snapshot only once this class has settled it.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/hold.h"
#include "coordinator/core/snapshot_cadence.h"
#include "coordinator/core/snapshot_plans.h"
#include "coordinator/record/journal.h"

namespace rollcall::coordinator {

class SafeStep {
 public:
  SafeStep(const Job& job, Snapshots& snapshots, Journal& journal)
      : job_(job), snapshots_(snapshots), journal_(journal) {}

  // A coordinator that was started again learns the safe step from the agents.
  void OnReport(const Task& task);
  // Between generations: sets Snapshots::required_tasks.
  void RequireGroupSize();
  // The task whose checkpoint folder must be looked at before the group can be planned, or null.
  const Task* Awaited(const std::vector<const Task*>& group) const;
  // Why the job must end rather than go on with this group, or OK.
  absl::Status CheckResume(const std::vector<const Task*>& group) const;
  // Call it just before the group becomes a generation. Empty for ranks that are resident.
  std::vector<v1::SnapshotPlan> Plan(const std::vector<const Task*>& group);
  // For the running stage.
  void Advance();
  // Why the generation cannot restore its snapshot and must make way for another, or empty.
  std::string ReasonToRegroup();

  // Has the ranks stop at their next snapshot, and says whether that is safe by now, so that no
  // step is lost. True also once waiting is of no use, or has lasted for `patience`.
  bool HoldUpTo(absl::Duration patience);
  // The same, when tasks are to leave a healthy generation.
  bool HoldForDrain(const std::vector<const Task*>& leaving);
  void StopHolding();
  // The same for a job that is stopping, whose ranks hear of that only afterwards. `in_vain` says
  // that they will not come to a snapshot.
  void HoldForStop(bool in_vain);

  // No further snapshot is due in this generation, unless the ranks are held.
  void PauseSnapshots() { paused_ = true; }

  // A part of it has been found to be corrupt.
  bool IsDamaged(const v1::SnapshotId& snapshot) const;
  // The furthest snapshot that is trusted and whole in the memory of agents that answer.
  std::optional<v1::Snapshot> FurthestInMemory() const;
  // The task has parts that a generation may yet have to fetch, so its agent must not leave.
  bool Needs(const Task& task) const;
  // Nothing while it is not known what the agents hold.
  std::optional<v1::SnapshotOrders> Orders() const;

 private:
  struct FailedRestore {
    v1::SnapshotId snapshot;
    bool is_damaged;
    std::string why;
  };

  absl::StatusOr<std::optional<Restore>> ChooseRestore(const std::vector<const Task*>& group) const;
  std::string DamageOf(const v1::SnapshotId& snapshot) const;
  void Announce(const std::optional<Restore>& restore);
  // False until every member has taken up the generation.
  bool TakeUpGeneration(const std::vector<const Task*>& members);
  void MakeSafe(const v1::Snapshot& snapshot);
  // Gives up on every snapshot up to `step` that is not safe, and schedules the next.
  void Settle(uint64_t step, bool is_safe, const std::vector<const Task*>& members);

  const Job& job_;
  Snapshots& snapshots_;
  Journal& journal_;
  // As in SnapshotOrders. Its generation is zero until one has been planned or taken up.
  v1::SnapshotId settled_;
  SnapshotCadence cadence_{job_};
  // As in SnapshotSchedule.
  bool unreplicated_ = false;
  // Until every member has fetched it.
  std::optional<v1::Snapshot> restoring_;
  bool restore_failed_ = false;
  // A step has been given up for the sake of a later one, which is not settled yet.
  bool has_dropped_older_ = false;
  // One for each generation that could not restore.
  std::vector<FailedRestore> failed_restores_;
  std::optional<Hold> hold_;
  bool stop_passed_on_ = false;
  bool paused_ = false;
};

}  // namespace rollcall::coordinator
