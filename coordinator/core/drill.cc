#include "coordinator/core/drill.h"

#include <absl/algorithm/container.h>

#include "common/status.h"

namespace rollcall::coordinator {
namespace {

// The replay check can compare only steps that are taken again, so a drill loses at least these.
constexpr uint64_t kStepsToLose = 3;

}  // namespace

bool Drill::IsIn(v1::RestartStatus::State state) const {
  return record_.status().drill() && record_.status().state() == state;
}

void Drill::Advance(const std::vector<Member>& members, bool is_recovering) {
  if (is_recovering || members.size() < job_.run.world_size()) return;
  if (IsIn(v1::RestartStatus::RESTART_PREPARING)) return Prepare(members);
  const bool has_replayed = job_.steps.latest > job_.steps.before_regroup &&
                            job_.replay.doubted_generation() == 0 && job_.replay.has_announced();
  if (IsIn(v1::RestartStatus::RESTART_STARTING) && has_replayed) {
    record_.mutable_status()->set_state(v1::RestartStatus::RESTART_DONE);
    record_.mutable_status()->set_summary("The job has recovered from the drill.");
  }
}

void Drill::Prepare(const std::vector<Member>& members) {
  const uint64_t step = job_.steps.latest;
  if (step == 0 || job_.run.stop() ||
      Generation{record_.drill_generation()} == job_.run.generation())
    return;
  if (!paused_at_) paused_at_ = step;
  safe_step_.PauseSnapshots();
  // Snapshots count on through a program's loops, and a rank's own steps may begin again in each.
  const uint64_t safe = job_.snapshots.safe ? job_.snapshots.safe->id().step() : 0;
  if (step < std::max(*paused_at_, safe <= step ? safe : 0) + kStepsToLose) return;
  const Member& victim = members.back();
  record_.set_drill_generation(Number(job_.run.generation()));
  record_.set_drill_task(victim.task->name);
  record_.set_drill_launch(Number(victim.launch()));
}

void Drill::OnEndOfGeneration(const v1::Incident* fault) {
  paused_at_.reset();
  // If another fault has come first, the drill is held in the next generation.
  if (!IsIn(v1::RestartStatus::RESTART_PREPARING) || fault == nullptr || !fault->planned() ||
      fault->kind() != v1::Incident::RANK_KILLED) {
    return;
  }
  v1::RestartStatus& status = *record_.mutable_status();
  status.set_state(v1::RestartStatus::RESTART_STARTING);
  status.set_incident(fault->id());
  status.set_summary(fmt::format("Rank {} has been killed.", fault->culprit_ranks(0)));
}

Launch DrillTargetOf(const Job& job, const Task& task) {
  const v1::RestartRecord& record = job.restart;
  const bool is_due = Generation{record.drill_generation()} == job.run.generation() &&
                      record.drill_task() == task.name;
  return Launch{is_due ? record.drill_launch() : 0};
}

void MarkIfDrill(const Job& job, v1::Incident& fault) {
  if (fault.kind() != v1::Incident::RANK_KILLED ||
      fault.generation() != job.restart.drill_generation() ||
      !absl::c_linear_search(fault.culprits(), job.restart.drill_task())) {
    return;
  }
  fault.set_planned(true);
  fault.set_summary("This is a drill: " + fault.summary());
  fault.clear_evidence();
  fault.clear_remedy();
}

}  // namespace rollcall::coordinator
