#include "coordinator/core/membership.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/places.h"
#include "coordinator/core/waiting.h"

namespace rollcall::coordinator {

void Membership::ArrangeHandOvers() {
  if (absl::c_none_of(job_.tasks,
                      [](const Task& task) { return task.KeptOut() || task.handing_over; }))
    return;
  std::optional<uint64_t> staying;
  for (const Task& task : job_.tasks) {
    if (!task.KeptOut() && !job_.Suspect(task))
      staying = std::max(staying, fence_.ReplicaStep(task));
  }
  for (const Task& task : job_.tasks) {
    const bool intact = task.KeptOut() && task.report->order() != v1::ORDER_DRAIN;
    tasks_.SetHandingOver(task, intact && IsAhead(fence_, task, staying));
  }
}

// Whoever has state must have the chance to save it.
std::vector<const Task*> Membership::ChooseGroupToStop() const {
  return job_.TasksWhere([&](const Task& task) {
    if (job_.IsSpare(task) && !fence_.ReplicaStep(task)) return false;
    return !job_.Suspect(task) && (task.handing_over || !(task.drained || task.excluded));
  });
}

bool Membership::Expects(const Task& missing, const std::vector<const Task*>& group) const {
  const bool full = job_.options.spares > 0 && group.size() >= job_.GroupSize();
  // A task that was already missing from the last generation is not waited for again.
  if (job_.run.Begun()) return !full && job_.run.Is(missing.assignment.generation());
  return !full || !job_.IsSpare(missing) || !absl::c_all_of(group, std::mem_fn(&Task::Sound));
}

std::vector<const Task*> Membership::ChooseGroup() const {
  if (job_.run.stop()) return ChooseGroupToStop();
  const bool has_spares = job_.options.spares > 0;
  std::vector<const Task*> group = job_.TasksWhere(
      [&](const Task& task) { return has_spares ? job_.Stays(task) : job_.Present(task); });
  if (has_spares) group = FillPlaces(job_, fence_, group);
  if (group.size() < job_.MinTasks()) return {};
  if (job_.snapshots.required_tasks > 0) {
    group.resize(job_.MinTasks());
    return group;
  }

  const absl::Duration wait = job_.run.Begun()
                                  ? job_.heartbeat_timeout
                                  : std::min(job_.options.last_call, job_.options.join_timeout);
  if (job_.run.TimeInStage() < wait &&
      absl::c_any_of(MissingTasks(job_), [&](const Task* task) { return Expects(*task, group); }))
    return {};
  // Those that only pass their state on come last, so that the others have their final ranks.
  for (const Task& task : job_.tasks) {
    if (has_spares && task.handing_over && job_.Present(task)) group.push_back(&task);
  }
  return group;
}

void Membership::FormGeneration(const std::vector<const Task*>& group, GenerationId id,
                                std::vector<v1::SnapshotPlan> plans) {
  Run::Group next{.generation = job_.run.generation(),
                  .id = id,
                  .full_world_size = job_.run.group().full_world_size};
  for (const Task* task : group) {
    next.world_size += task->rank_count;
    next.generation = std::max(next.generation, Generation{task->report->generation().number()});
  }
  next.generation = Next(next.generation);
  if (next.full_world_size == 0) {
    // Tasks that have never come are taken to be like the first.
    next.full_world_size =
        next.world_size +
        (job_.GroupSize() - std::min(job_.GroupSize(), group.size())) * group.front()->rank_count;
  }
  const bool has_spares = job_.options.spares > 0 && !job_.run.stop();
  const bool hand_over = has_spares && group.back()->handing_over;
  if (has_spares) AnnounceSpares(group, LastHolders(job_));
  run_.BeginGeneration(next);

  const std::string& leader = group.front()->address.host;
  const auto other = absl::c_find_if(
      group, [&](const Task* task) { return !IsSameHost(task->address.host, leader); });
  uint32_t first_rank = 0;
  uint32_t index = 0;
  for (const Task* task : group) {
    v1::Assignment assignment;
    assignment.set_run(Number(job_.run.id()));
    assignment.set_run_started(job_.run.started());
    *assignment.mutable_generation() = job_.run.GenerationMessage();
    assignment.set_first_rank(std::exchange(first_rank, first_rank + task->rank_count));
    assignment.set_world_size(next.world_size);
    assignment.set_full_world_size(next.full_world_size);
    assignment.set_task_count(group.size());
    assignment.set_own_host(task->address.host);
    if (other != group.end()) {
      assignment.set_peer_host(IsSameHost(task->address.host, leader) ? (*other)->address.host
                                                                      : leader);
    }
    assignment.set_restarts(job_.run.restarts());
    assignment.set_max_restarts(job_.MaxRestarts());
    if (!plans.empty()) *assignment.mutable_snapshots() = std::move(plans[index]);
    assignment.set_task_index(index++);
    assignment.set_hand_over(hand_over);
    assignment.set_seed(job_.run.seed());
    if (job_.restart.has_version()) *assignment.mutable_version() = job_.restart.version();
    *assignment.mutable_ports() = task->report->ports();
    tasks_.SetAssignment(*task, std::move(assignment));
    tasks_.SetMember(*task, true);
  }
  journal_.Note(
      v1::Event::INFO, "generation",
      fmt::format("generation {}: {} on {}{}", next.generation, Count(next.world_size, "rank"),
                  Count(group.size(), "task"),
                  hand_over                         ? ", only to pass the state on"
                  : group.size() < job_.GroupSize() ? fmt::format(" of {}", job_.GroupSize())
                                                    : ""));
}

void Membership::AnnounceSpares(const std::vector<const Task*>& group,
                                const std::vector<const Task*>& last_holders) {
  std::vector<uint32_t> ranks;
  for (size_t i = 0, first = 0; i < std::min(group.size(), last_holders.size()); ++i) {
    ranks.resize(group[i]->rank_count);
    absl::c_iota(ranks, std::exchange(first, first + ranks.size()));
    if (!job_.IsSpare(*group[i]) || last_holders[i] == group[i]) continue;
    const bool known = last_holders[i] != nullptr && group.size() >= last_holders.size();
    journal_.NoteOfTask(v1::Event::INFO, "spare",
                        fmt::format("the spare {} takes {}{}", group[i]->name, NameRanks(ranks),
                                    known ? ", in the place of " + last_holders[i]->name : ""),
                        "take the place of others");
  }
}

std::vector<const Task*> Membership::Joiners(const std::vector<Member>& members) const {
  if (job_.snapshots.required_tasks > 0) return {};
  std::vector<const Task*> outside =
      job_.TasksWhere([&](const Task& task) { return !task.member && job_.Stays(task); });
  if (job_.options.spares == 0 || outside.empty()) return outside;
  uint64_t step = 0;
  for (const Member& member : members) step = std::max(step, member.report->progress().step());
  const bool has_room =
      !members.empty() && members.front().task->assignment.task_count() < job_.GroupSize();
  std::erase_if(outside, [&](const Task* task) {
    return !(has_room && task->Sound()) && !IsAhead(fence_, *task, step);
  });
  return outside;
}

std::optional<Membership::Regroup> Membership::ReasonToRegroup(const std::vector<Member>& members,
                                                               const Recovery& recovery) const {
  std::vector<const Task*> leaving;
  const Task* unassigned = nullptr;
  bool hand_over = false;
  for (const Task& task : job_.tasks) {
    if (!task.member) continue;
    if (job_.Suspect(task)) return std::nullopt;
    if (!task.assignment.has_generation()) {
      if (job_.options.spares == 0) return Regroup{task.name + " missed the last assignment"};
      unassigned = &task;
    }
    if (task.KeptOut()) leaving.push_back(&task);
    hand_over = hand_over || task.assignment.hand_over();
  }
  // It may be a spare that is presumed to be a member, so this waits until all have answered.
  if (unassigned != nullptr) return Regroup{unassigned->name + " missed the last assignment"};
  const std::vector<const Task*> joining = Joiners(members);
  if (!hand_over && (job_.run.stop() || (leaving.empty() && joining.empty()))) return std::nullopt;
  if (members.size() < job_.run.world_size()) return std::nullopt;
  for (const Member& member : members) {
    // A task may leave only once the others have its state, and none need join a finished job.
    if (member.Done() || !recovery.Ready(member)) return std::nullopt;
  }
  if (!leaving.empty()) return Regroup{"to drain " + ListNames(leaving), leaving};
  return Regroup{hand_over ? "the state has been passed on" : "to take in " + ListNames(joining)};
}

}  // namespace rollcall::coordinator
