// What the coordinator knows about its job. Every part reads it as const, and is handed only those
// pieces of it that it may change.
#pragma once

#include <vector>

#include "coordinator/options.h"
#include "coordinator/run.h"
#include "coordinator/tasks.h"

namespace rollcall::coordinator {

// An agent that is turned away asks again at least once a second, so an older claim is given up.
inline constexpr absl::Duration kClaimLifetime = absl::Seconds(3);

// What can be expected of the job's ranks. core/recovery.h chooses it.
struct RankKind {
  // They use the C++ library. Agents are told so, and keep them alive between generations.
  bool resident = false;
  // Otherwise a rank that shows no progress may simply have no way to.
  bool always_shows_progress = false;
  uint32_t default_max_restarts = 0;
  // A restart loses next to nothing, so a rank that is frozen or lost is not waited for long.
  bool takes_snapshots = false;

  // Rollcall keeps their state through a fault, and knows their checkpoints.
  bool keeps_progress() const { return resident || takes_snapshots; }
};

// How far training has got, from the members' reports.
struct Steps {
  // The most steps that any rank has ever finished, and the most since the last restore.
  uint64_t furthest = 0;
  uint64_t latest = 0;
  // What `latest` had last got to when the newest generation was formed.
  uint64_t before_regroup = 0;
  // The furthest checkpoint that a rank has written or read.
  uint64_t saved = 0;
  // The step since which some rank's loss has not been finite, or zero.
  uint64_t not_finite_since = 0;
  // When any member's progress page last changed.
  Instant last_change;
};

// What the agents of protected ranks hold.
struct Snapshots {
  // Every part of it was whole, and held by two tasks if there were two.
  std::optional<v1::Snapshot> safe;
  // The safe step that the newest generation could not take up, because a part of it was gone.
  std::optional<uint64_t> lost_step;
  // If the state to go on from cannot be resharded: how many tasks a group must have. Otherwise
  // zero.
  size_t required_tasks = 0;
  // Ranks have written one step from different places in their loops, so it could not be trusted.
  bool ranks_disagree = false;
  // Why no step has become safe for long although training goes on, as a clause. Otherwise empty.
  std::string overdue;
  // When a stop was last kept from the ranks, so that they could take a snapshot first.
  std::optional<Instant> stop_delayed_at;
  // What rank 0 last said that its snapshots hold.
  std::optional<v1::StateInventory> inventory;
};

// A leader that cannot reach etcd may be the one that is cut off, and not its agents. It stays the
// leader if that ends within its lease.
struct EtcdOutage {
  Instant last_seen;
  absl::Duration lease;
};

struct Time {
  Instant monotonic;
  double unix_seconds = 0;
};

struct Job {
  // `id` is for the run, unless the options name one.
  Job(Options job_options, RunId id, Time start);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const Options options;
  const absl::Duration heartbeat_timeout;
  const absl::Duration heartbeat_interval;

  // Leaves out the time in which the coordinator itself was stalled.
  Instant now;
  RankKind kind;
  Tasks tasks;
  Run run;
  Steps steps;
  Snapshots snapshots;
  v1::ReplayRecord replay;
  v1::HangRecord hangs;
  v1::BadStepRecord bad_steps;
  v1::RestartRecord restart;
  std::optional<EtcdOutage> etcd_outage;

  // The task's agent has taken up the current generation.
  bool InGeneration(const Task& task) const;
  // The ranks that agents have reported in the current generation, in rank order.
  std::vector<Member> Members() const;
  // A new stage counts as progress, so that no wait is charged with the time before it.
  Instant LastProgress() const { return std::max(steps.last_change, run.stage_since()); }

  // If this leader may have been cut off meanwhile, the task gets as much longer as that can last.
  bool Silent(const Task& task) const {
    const bool excused = etcd_outage && etcd_outage->last_seen >= task.last_heard;
    return now - task.last_heard >
           heartbeat_timeout + (excused ? etcd_outage->lease : absl::ZeroDuration());
  }
  bool Suspect(const Task& task) const { return !task.connection || Silent(task); }
  // It could be given ranks now, if it is not kept out.
  bool Present(const Task& task) const { return task.Available() && !Silent(task); }
  bool Stays(const Task& task) const { return Present(task) && !task.KeptOut(); }
  // Agents that had lost the coordinator are still streaming back.
  bool AgentsReturning() const;
  // The task is out of touch, but may only be waiting its turn among them. It is not judged lost.
  bool MayBeReturning(const Task& task) const;
  // An agent other than the holder is asking for the task.
  bool Claimed(const Task& task) const;

  // How many tasks the group has when none is missing.
  size_t GroupSize() const { return tasks.size() - options.spares; }
  size_t MinTasks() const {
    const size_t least = options.min_tasks.value_or(GroupSize());
    return std::clamp(snapshots.required_tasks, least, std::max(least, GroupSize()));
  }
  // In a job with spares, the task has no place in the newest generation and is not kept out. Its
  // agent may be missing. Until there is a generation, these are the last tasks of the spec.
  bool IsSpare(const Task& task) const;
  // How many restarts the run may have in all. Progress raises it, unless the user has set it.
  uint32_t MaxRestarts() const {
    const uint32_t budget = kind.default_max_restarts;
    return options.max_restarts.value_or(budget == 0 ? 0 : std::max(budget, run.restart_limit()));
  }

  // The tasks for which `wanted` is true, in the spec's order.
  template <typename Predicate>
  std::vector<const Task*> TasksWhere(Predicate wanted) const {
    std::vector<const Task*> found;
    for (const Task& task : tasks) {
      if (wanted(task)) found.push_back(&task);
    }
    return found;
  }
};

}  // namespace rollcall::coordinator
