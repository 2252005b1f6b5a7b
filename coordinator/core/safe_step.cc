#include "coordinator/core/safe_step.h"

#include <absl/algorithm/container.h>

#include "common/resume.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/folders.h"

namespace rollcall::coordinator {
namespace {

// After so many generations in a row that could not restore a sound snapshot, the job ends.
constexpr size_t kTriesToRestore = 4;
constexpr int kStepsToWaitForHold = 4;

const v1::SnapshotReport& Of(const Task* task) { return task->report->snapshots(); }

uint32_t RanksIn(const std::vector<const Task*>& group) {
  uint32_t ranks = 0;
  for (const Task* task : group) ranks += task->rank_count;
  return ranks;
}

}  // namespace

void SafeStep::OnReport(const Task& task) {
  const v1::Snapshot& told = Of(&task).safe();
  if (!job_.run.adopted() || settled_.generation() != 0 || !told.has_id()) return;
  // A checkpoint of an earlier launch is safe only until this one has a snapshot.
  const auto order = [&](const v1::SnapshotId& id) {
    return std::tuple(RunId{id.run()} == job_.run.id(), id.generation(), id.step());
  };
  if (!snapshots_.safe || order(told.id()) > order(snapshots_.safe->id())) MakeSafe(told);
}

void SafeStep::MakeSafe(const v1::Snapshot& snapshot) {
  snapshots_.safe = snapshot;
  snapshots_.required_tasks = RequiredTasks(snapshot);
}

std::string SafeStep::DamageOf(const v1::SnapshotId& snapshot) const {
  const auto found = absl::c_find_if(failed_restores_, [&](const FailedRestore& each) {
    return each.snapshot == snapshot && each.is_damaged;
  });
  return found == failed_restores_.end() ? "" : found->why;
}

bool SafeStep::IsDamaged(const v1::SnapshotId& snapshot) const {
  return !DamageOf(snapshot).empty();
}

std::optional<v1::Snapshot> SafeStep::FurthestInMemory() const {
  return FurthestWhole(ReachableTasks(job_), [&](const v1::Snapshot& snapshot) {
    const v1::SnapshotId& id = snapshot.id();
    // An agent may have dropped a settled one since its last report.
    const bool kept = settled_.generation() == 0 || IsLater(id, settled_) ||
                      (snapshots_.safe && snapshots_.safe->id() == id) ||
                      (restoring_ && restoring_->id() == id);
    return kept && !IsDamaged(id);
  });
}

absl::StatusOr<std::optional<Restore>> SafeStep::ChooseRestore(
    const std::vector<const Task*>& group) const {
  std::vector<Restore> restores;
  if (const std::optional<v1::Snapshot> whole = FurthestInMemory()) restores.push_back({*whole});
  // A safe step is known to be trusted, so a smaller group can do without the parts that it drops.
  if (const std::optional<v1::Snapshot>& safe = snapshots_.safe;
      safe && !safe->sharded() && !IsDamaged(safe->id()) &&
      CensusFor(job_, {*safe}, group).FewestCopies(RanksIn(group)) > 0) {
    restores.push_back({*safe});
  }
  std::string unusable;
  for (const Task* task : group) {
    const v1::FolderListing& listing = ListingOf(job_, *task);
    for (const v1::Snapshot& checkpoint : listing.checkpoints())
      restores.push_back({checkpoint, true});
    if (unusable.empty() && !listing.of_another_kind()) unusable = listing.unusable();
  }
  if (unusable.empty() && job_.steps.saved > 0)
    unusable = fmt::format("no task that is left has the checkpoint of step {}", job_.steps.saved);

  std::vector<StoredState> states;
  states.reserve(restores.size() + 1);
  for (const Restore& restore : restores) {
    const std::string damage = DamageOf(restore.snapshot.id());
    states.push_back(
        {restore.snapshot.id().step(), damage.empty() ? "" : "no checkpoint is whole: " + damage});
  }
  if (!unusable.empty()) states.push_back({0, unusable});
  ASSIGN_OR_RETURN(const std::optional<size_t> best, ChooseResume(states));
  return best ? std::optional(restores[*best]) : std::nullopt;
}

const Task* SafeStep::Awaited(const std::vector<const Task*>& group) const {
  const Task* awaited = AwaitedFolder(job_, group);
  if (awaited == nullptr || !job_.run.Begun()) return awaited;
  // No checkpoint is further than the safe step, and the folder's disk may hang.
  const std::optional<Restore> restore = ChooseRestore(group).value_or(std::nullopt);
  const uint64_t safe = snapshots_.safe ? snapshots_.safe->id().step() : UINT64_MAX;
  return restore && restore->snapshot.id().step() >= safe ? nullptr : awaited;
}

absl::Status SafeStep::CheckResume(const std::vector<const Task*>& group) const {
  if (absl::c_any_of(group, [](const Task* task) { return Of(task).port() == 0; }))
    return absl::OkStatus();
  if (const Task* holder = LeaseHolder(job_); holder != nullptr && !job_.run.Begun()) {
    if (const std::string& taken = ListingOf(job_, *holder).taken(); !taken.empty())
      return BadInput("{:.600}", taken);
  }
  ASSIGN_OR_RETURN(const std::optional<Restore> restore, ChooseRestore(group));
  const size_t tries = absl::c_count_if(failed_restores_, [&](const FailedRestore& each) {
    return restore && each.snapshot == restore->snapshot.id();
  });
  return tries < kTriesToRestore ? absl::OkStatus() : RefuseUnusable(failed_restores_.back().why);
}

void SafeStep::RequireGroupSize() {
  // The safe step's missing parts may come back with the tasks that are waited for.
  if (snapshots_.safe || job_.kind.resident || !job_.options.min_tasks) return;
  const std::optional<Restore> restore = ChooseRestore(ReachableTasks(job_)).value_or(std::nullopt);
  snapshots_.required_tasks = restore ? RequiredTasks(restore->snapshot) : 0;
}

std::vector<v1::SnapshotPlan> SafeStep::Plan(const std::vector<const Task*>& group) {
  if (absl::c_any_of(group, [](const Task* task) { return Of(task).port() == 0; })) return {};
  const std::optional<Restore> restore = ChooseRestore(group).value_or(std::nullopt);
  Announce(restore);
  // The safe step stays beside a later one in memory, until that has been fetched and is safe too.
  if (snapshots_.lost_step || (restore && restore->is_checkpoint)) snapshots_.safe.reset();
  restoring_ = restore ? std::optional(restore->snapshot) : std::nullopt;
  restore_failed_ = paused_ = false;
  settled_.Clear();
  StopHolding();
  return PlanSnapshots(job_, group, restore);
}

void SafeStep::Announce(const std::optional<Restore>& restore) {
  const uint64_t step = restore ? restore->snapshot.id().step() : 0;
  const std::optional<v1::Snapshot>& safe = snapshots_.safe;
  snapshots_.lost_step.reset();
  if (safe && safe->id().step() > step) {
    snapshots_.lost_step = safe->id().step();
    journal_.Note(
        v1::Event::WARNING, "fallback",
        fmt::format("a part of the snapshot of step {} is gone, so the job falls back to {}",
                    *snapshots_.lost_step,
                    !restore ? "its start, as it has no checkpoint (--checkpoint-dir)"
                    : restore->is_checkpoint ? fmt::format("its checkpoint of step {}", step)
                                             : fmt::format("that of step {}", step)));
  } else if (restore && restore->is_checkpoint) {
    journal_.Note(v1::Event::INFO, "resuming",
                  fmt::format("resuming from the checkpoint of step {}", step));
  }
}

bool SafeStep::TakeUpGeneration(const std::vector<const Task*>& members) {
  const uint32_t generation = Number(job_.run.generation());
  const bool all_in =
      absl::c_all_of(members, [&](const Task* task) { return job_.InGeneration(*task); });
  if (settled_.generation() == generation) return all_in;
  const bool adopted = job_.run.adopted();
  if (adopted && !all_in) return false;
  settled_.Clear();
  settled_.set_run(Number(job_.run.id()));
  settled_.set_generation(generation);
  cadence_.OnGeneration();
  has_dropped_older_ = false;
  if (!adopted) return all_in;

  const v1::SnapshotPlan& plan = members.front()->assignment.snapshots();
  if (snapshots_.safe && IsLater(snapshots_.safe->id(), settled_)) {
    Settle(snapshots_.safe->id().step(), true, members);
  } else if (plan.has_restore()) {
    restoring_ = plan.restore();
  }
  return true;
}

void SafeStep::Advance() {
  if (job_.kind.resident) return;
  const std::vector<const Task*> members = job_.TasksWhere(std::mem_fn(&Task::member));
  if (members.empty() || !TakeUpGeneration(members)) return;
  if (restoring_ && absl::c_all_of(members, [](const Task* task) { return Of(task).restored(); })) {
    journal_.Note(v1::Event::INFO, "fetched",
                  fmt::format("every task has fetched step {}", restoring_->id().step()));
    MakeSafe(*std::exchange(restoring_, std::nullopt));
    std::erase_if(failed_restores_, [](const FailedRestore& each) { return !each.is_damaged; });
  }
  cadence_.FollowPace(members);
  if (job_.kind.takes_snapshots) snapshots_.overdue = cadence_.FindOverdue(members);

  // Each agent has one snapshot at most that is not settled.
  const v1::Snapshot* pending = nullptr;
  bool ends_loop = false;
  uint64_t failed = 0;
  for (const Task* task : members) {
    failed = std::max(failed, Of(task).failed());
    for (const v1::HeldSnapshot& held : Of(task).held()) {
      const v1::SnapshotId& id = held.snapshot().id();
      if (id.generation() != settled_.generation() || !IsLater(id, settled_)) continue;
      if (pending != nullptr && !IsLater(id, pending->id())) continue;
      pending = &held.snapshot();
      ends_loop = held.ends_loop();
    }
  }
  if (pending == nullptr) {
    if (failed > settled_.step()) Settle(failed, false, members);
    return;
  }
  cadence_.NotePending();
  const uint64_t newest = pending->id().step();
  const bool is_missed = absl::c_any_of(members, [&](const Task* task) {
    return Of(task).skipped() >= newest && HeldBy(*task, pending->id()) == nullptr;
  });
  if (is_missed || failed >= newest) return Settle(std::max(newest, failed), false, members);
  const bool has_older = absl::c_any_of(members, [&](const Task* task) {
    return absl::c_any_of(Of(task).held(), [&](const v1::HeldSnapshot& held) {
      const v1::SnapshotId& id = held.snapshot().id();
      return IsLater(id, settled_) && IsLater(pending->id(), id);
    });
  });
  if (has_older || failed > settled_.step()) {
    // A second try in a row would let the tasks overtake each other for ever. But nothing overtakes
    // the end of a loop, and it has no successor that could be saved in its place.
    if (std::exchange(has_dropped_older_, true) && !ends_loop)
      return Settle(newest, false, members);
    // The older one cannot become whole. Its holders drop it, and can then still take the newest.
    settled_.set_step(newest - 1);
  }
  if (restoring_) return;
  const Census census(*pending, members);
  if (census.FewestCopies(pending->world_size()) < std::min<size_t>(2, members.size())) return;
  snapshots_.ranks_disagree = !census.consistent() && unreplicated_;
  if (census.consistent()) {
    MakeSafe(*pending);
  } else if (!std::exchange(unreplicated_, true)) {
    journal_.Note(v1::Event::WARNING, "replicas",
                  fmt::format("the ranks' weights or optimizers differ at step {}, although DDP "
                              "should keep them alike; from now on each rank's are kept",
                              newest));
  }
  Settle(newest, census.consistent(), members);
}

void SafeStep::Settle(uint64_t step, bool is_safe, const std::vector<const Task*>& members) {
  settled_.set_step(step);
  has_dropped_older_ = false;
  cadence_.OnSettled(step, is_safe, members);
}

bool SafeStep::HoldUpTo(absl::Duration patience) {
  const std::vector<const Task*> members = job_.TasksWhere(std::mem_fn(&Task::member));
  const std::vector<Member> ranks = job_.Members();
  // Ranks that have taken no step in this generation have none to lose.
  const bool stepped = absl::c_any_of(ranks, [](const Member& member) {
    return member.report->progress().step() > member.Observed().first_step();
  });
  const bool exited = absl::c_any_of(ranks, [](const Member& x) { return x.report->has_exit(); });
  if (!job_.kind.takes_snapshots || !stepped || exited) return true;
  if (!hold_) hold_.emplace(job_.now);
  const std::optional<v1::Snapshot>& safe = snapshots_.safe;
  const uint64_t safe_step = safe && safe->id() == settled_ ? safe->id().step() : 0;
  if (hold_->Advance(job_.now, members, settled_.step(), safe_step)) {
    journal_.Note(v1::Event::INFO, "holding",
                  fmt::format("the ranks hold at step {}, which is safe", safe_step));
    return true;
  }
  return job_.now - hold_->since() > patience ||
         absl::c_all_of(members, [](const Task* task) { return Of(task).loop_ended(); });
}

bool SafeStep::HoldForDrain(const std::vector<const Task*>& leaving) {
  // An agent that was signalled will not wait for long.
  const absl::Duration timeout = job_.options.stop_timeout / 2;
  const absl::Duration step = StepTimeOf(job_.TasksWhere(std::mem_fn(&Task::member)));
  return HoldUpTo(absl::c_any_of(leaving, std::mem_fn(&Task::leaving))
                      ? timeout
                      : std::max(timeout, kStepsToWaitForHold * step));
}

void SafeStep::HoldForStop(bool in_vain) {
  stop_passed_on_ = stop_passed_on_ || in_vain || absl::c_none_of(job_.tasks, HasFolder) ||
                    HoldUpTo(job_.options.stop_timeout / 2);
  if (!stop_passed_on_) snapshots_.stop_delayed_at = job_.now;
}

void SafeStep::StopHolding() {
  if (!job_.run.stop()) hold_.reset();
}

std::string SafeStep::ReasonToRegroup() {
  if (!restoring_ || restore_failed_) return "";
  for (const Task& task : job_.tasks) {
    const v1::SnapshotReport& report = Of(&task);
    if (!job_.InGeneration(task) || report.restore_error().empty()) continue;
    restore_failed_ = true;
    const std::string why =
        fmt::format("{} cannot restore step {}: {}", task.name, restoring_->id().step(),
                    PlainText(report.restore_error().substr(0, 500)));
    return failed_restores_
        .emplace_back(FailedRestore{restoring_->id(), report.restore_corrupt(), why})
        .why;
  }
  return "";
}

bool SafeStep::Needs(const Task& task) const {
  return !Of(&task).held().empty() && (restoring_ || !job_.run.HasGeneration());
}

std::optional<v1::SnapshotOrders> SafeStep::Orders() const {
  if (settled_.generation() == 0 || (!job_.kind.takes_snapshots && !restoring_ && !snapshots_.safe))
    return std::nullopt;
  v1::SnapshotOrders orders;
  *orders.mutable_settled() = settled_;
  v1::SnapshotSchedule& schedule = *orders.mutable_schedule();
  schedule.set_first(paused_ ? UINT64_MAX : cadence_.first());
  schedule.set_stride(cadence_.stride());
  schedule.set_unreplicated(unreplicated_);
  schedule.set_hold(hold_.has_value());
  schedule.set_hold_at(hold_ ? hold_->step() : 0);
  orders.set_delays_stop(job_.run.stage() == Stage::kRunning && !stop_passed_on_);
  if (snapshots_.safe) *orders.add_keep() = (*orders.mutable_safe() = *snapshots_.safe).id();
  if (restoring_) *orders.add_keep() = restoring_->id();
  return orders;
}

}  // namespace rollcall::coordinator
