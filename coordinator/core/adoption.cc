#include "coordinator/core/adoption.h"

#include <absl/algorithm/container.h>

#include "common/status.h"

namespace rollcall::coordinator {
namespace {

// Bounds the record of a job that runs on one machine.
constexpr size_t kMostBesideLeader = 64;
// An open spec names no hosts, so the record of a job of up to this many tasks does.
constexpr size_t kMostTasksWithHosts = 1024;

}  // namespace

void Adoption::AdoptRun(const v1::Assignment& assignment) {
  const RunId run{assignment.run()};
  // Agents that came first with no past must not stand in the way of those that are training.
  for (const Task& task : job_.tasks) parts_.fence.Evict(task);

  has_record_ = saved_ && RunId{saved_->record().run()} == run;
  if (has_record_) {
    RestoreRecord(*saved_);
  } else {
    parts_.run.Adopt(run, assignment.run_started(), {});
    parts_.run.SetSeed(assignment.seed());
  }
  saved_.reset();
  if (const std::optional<v1::Leader>& leader = job_.options.leader) {
    parts_.journal.Note(
        v1::Event::INFO, "elected",
        fmt::format("the coordinator at {} (pid {} on {}) leads from term {}", leader->address(),
                    leader->pid(), leader->host(), leader->term()));
  }
  parts_.journal.Note(v1::Event::INFO, "adopted",
                      has_record_
                          ? "found the run under way, and took it up from its record"
                          : "found a run under way, and is rebuilding it from the agents' reports");
}

void Adoption::AdoptOutcome() {
  INVARIANT(saved_ && saved_->record().has_outcome());
  RestoreRecord(*saved_);
  parts_.run.End(saved_->record().outcome());
}

void Adoption::RestoreRecord(const v1::SavedRun& saved) {
  const v1::RunRecord& record = saved.record();
  const Run::Group newest{Generation{record.generation().number()},
                          GenerationId{record.generation().id()}};
  parts_.run.Adopt(RunId{record.run()}, record.run_started(), newest);
  parts_.run.SetSeed(record.seed());
  parts_.run.CountRestarts(record.restarts());
  parts_.steps.furthest = record.furthest_step();
  parts_.replay = record.replay();
  parts_.hangs = record.hangs();
  parts_.bad_steps = record.bad_steps();
  parts_.restart = record.restart();
  if (record.generation_ended()) ended_through_ = newest.generation;
  if (!record.generation_in_doubt()) vouched_for_ = newest.id;
  for (const std::string& name : record.drained()) {
    if (const Task* task = job_.tasks.Find(name)) parts_.tasks.SetDrained(*task, true);
  }
  for (const std::string& name : record.excluded()) {
    if (const Task* task = job_.tasks.Find(name)) parts_.tasks.SetExcluded(*task, true);
  }
  recorded_ = newest.id;
  for (const v1::TaskRecord& entry : record.tasks()) {
    const Task* task = job_.tasks.Find(entry.name());
    if (task == nullptr) continue;
    parts_.tasks.Restore(*task, entry);
    outside_[*task] = entry.outside() ? 1 : 0;
  }
  parts_.fence.Restore(record);
  parts_.journal.Restore(saved);
  parts_.faults.Restore(saved);
}

void Adoption::ConsiderGeneration(const v1::Hello& hello) {
  const v1::Assignment& assignment = hello.assignment();
  if (!assignment.has_generation() || !job_.run.adopted() || job_.run.outcome()) return;
  parts_.run.CountRestarts(assignment.restarts());
  parts_.run.RaiseRestartLimit(assignment.max_restarts());
  parts_.run.SetFullWorldSize(assignment.full_world_size());
  if (assignment.version().first_generation() > job_.restart.version().first_generation())
    *parts_.restart.mutable_version() = assignment.version();

  const Generation generation{assignment.generation().number()};
  if (generation <= ended_through_) return;
  if (generation > job_.run.generation() ||
      (generation == job_.run.generation() && task_count_ == 0)) {
    TakeUpGeneration(assignment);
  }
  if (!job_.run.Is(assignment.generation()) || !job_.run.HasGeneration()) return;
  if (!HoldsAGeneration(hello.report())) {
    parts_.fence.CloseAborted();
  } else if (hello.report().order() == v1::ORDER_FENCE && job_.run.stage() == Stage::kRunning) {
    parts_.fence.Begin();
  }
}

void Adoption::TakeUpGeneration(const v1::Assignment& assignment) {
  // A newer generation shows that the one taken up so far had ended, without those still in it.
  parts_.fence.CloseAborted();
  const GenerationId id{assignment.generation().id()};
  parts_.run.AdoptGeneration({Generation{assignment.generation().number()}, id,
                              assignment.world_size(), assignment.full_world_size()});
  parts_.run.SetSeed(assignment.seed());
  task_count_ = assignment.task_count();
  tasks_back_ = 0;
  parts_.fence.SetInDoubt(id != vouched_for_);
  // An assignment does not list the group, so any task may be part of it unless the record knows.
  for (const Task& task : job_.tasks) {
    parts_.tasks.SetMember(task, id != recorded_ || outside_[task] == 0);
    parts_.tasks.SetAssignment(task, {});
    if (!task.holder) parts_.tasks.NoteHeard(task, job_.now);
  }
}

void Adoption::OnSeated(const Task& task) {
  if (!job_.run.adopted() || !job_.InGeneration(task) || ++tasks_back_ != task_count_) return;
  // The whole group is back, so none of it has aborted, and no other task was part of it.
  parts_.fence.SetInDoubt(false);
  for (const Task& other : job_.tasks) parts_.tasks.SetMember(other, job_.InGeneration(other));
}

bool Adoption::MayBeInUnseenGeneration(const Task& task) const {
  const bool ruled_out =
      has_record_ && (ended_through_ == job_.run.generation() || outside_[task] != 0);
  return job_.run.adopted() && task_count_ == 0 && !ruled_out && job_.AgentsReturning();
}

bool Adoption::MayRegroup() const {
  if (!job_.run.adopted()) return true;
  const auto is_back = [&](const Task& task) { return task.holder || job_.Claimed(task); };
  const auto awaited = [&](const Task& task) {
    if (is_back(task)) return false;
    // A spare that has died must not hold up a recovery. Nor must the old leader's own task.
    if (job_.options.spares > 0 && outside_[task] != 0 && job_.run.group().id == recorded_)
      return false;
    return !task.beside_old_leader || job_.MayBeReturning(task);
  };
  if (absl::c_none_of(job_.tasks, awaited)) return true;
  const size_t back = absl::c_count_if(job_.tasks, is_back);
  return !job_.AgentsReturning() && (has_record_ || 2 * back > job_.tasks.size());
}

v1::RunRecord Adoption::Record() const {
  const Run& run = job_.run;
  v1::RunRecord record;
  record.set_run(Number(run.id()));
  record.set_run_started(run.started());
  record.set_seed(run.seed());
  record.set_job(job_.options.job);
  *record.mutable_generation() = run.GenerationMessage();
  // An adopted generation lives on until an agent shows otherwise, though none is back in it yet.
  const bool unseen = run.adopted() && task_count_ == 0 && !run.outcome() &&
                      run.group().id == recorded_ && ended_through_ < run.generation();
  record.set_generation_ended(!run.HasGeneration() && !unseen);
  record.set_generation_in_doubt(unseen ? vouched_for_ != recorded_ : parts_.fence.in_doubt());
  parts_.fence.Record(record);
  *record.mutable_replay() = job_.replay;
  *record.mutable_hangs() = job_.hangs;
  *record.mutable_bad_steps() = job_.bad_steps;
  *record.mutable_restart() = job_.restart;
  record.set_restarts(run.restarts());
  const bool name_hosts = job_.options.spec.IsOpen() && job_.tasks.size() <= kMostTasksWithHosts;
  size_t beside = 0;
  v1::TaskRecord entry;
  for (const Task& task : job_.tasks) {
    if (task.drained) record.add_drained(task.name);
    if (task.excluded) record.add_excluded(task.name);
    // The next leader may find a generation that no fence has reached, and must miss this task too.
    const bool evicted = parts_.fence.DistrustThrough(task) == run.generation();
    entry.set_outside(unseen ? outside_[task] != 0
                             : run.HasGeneration() && !task.member && !evicted);
    entry.set_beside_leader(job_.options.leader && task.host == job_.options.leader->host() &&
                            ++beside <= kMostBesideLeader);
    entry.set_lost(task.lost);
    entry.set_implicated(task.implicated);
    if (task.lost || task.implicated || entry.beside_leader() || (name_hosts && task.member))
      entry.set_host(task.host);
    entry.mutable_pardoned()->Assign(task.pardoned.begin(), task.pardoned.end());
    parts_.fence.Record(task, entry);
    if (entry.ByteSizeLong() == 0) continue;
    entry.set_name(task.name);
    *record.add_tasks() = std::exchange(entry, {});
  }
  if (run.outcome()) *record.mutable_outcome() = *run.outcome();
  return record;
}

}  // namespace rollcall::coordinator
