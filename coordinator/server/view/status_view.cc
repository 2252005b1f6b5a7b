#include "coordinator/server/view/status_view.h"

#include <algorithm>

#include "common/runs/runs.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/outcome.h"
#include "coordinator/core/spares.h"
#include "coordinator/core/waiting.h"
#include "coordinator/diagnosis/collectives.h"
#include "coordinator/diagnosis/stop_wait.h"

namespace rollcall::coordinator {
namespace {

v1::TaskState StateOf(const Job& job, const Task& task) {
  if (job.run.outcome() && task.holder) return v1::TASK_DONE;
  if (job.IsSpare(task) && !job.Suspect(task)) return v1::TASK_SPARE;
  if (task.member) return job.Suspect(task) ? v1::TASK_SUSPECT : v1::TASK_RUNNING;
  if (task.KeptOut()) return v1::TASK_DRAINED;
  return job.Suspect(task) ? v1::TASK_MISSING : v1::TASK_READY;
}

std::string PhaseOf(const v1::RankReport& rank) {
  if (rank.has_exit()) return "exited";
  if (rank.process() == v1::RankReport::FROZEN) return "frozen";
  if (rank.process() == v1::RankReport::DEBUGGED) return "debugged";
  return rank.progress().version() == 0 ? "running" : PlainText(rank.progress().phase());
}

std::string PhaseOf(const Task& task, v1::TaskState state) {
  if (task.excluded) return "excluded";
  if (state != v1::TASK_SPARE) return "";
  return task.Sound() ? Lowercase(v1::SpareReport::Warmth_Name(task.report->spare().warmth()))
                      : "broken";
}

std::string DescribeSpares(const v1::JobStatus& status) {
  const uint32_t ready = status.spares_ready();
  if (status.spares() == 0) return "";
  if (ready == 0) return " No spare is ready.";
  return fmt::format(" {} {} ready.", Count(ready, "spare"), ready == 1 ? "is" : "are");
}

void ViewTask(const Job& job, const Task& task, v1::TaskStatus& view) {
  view.set_name(task.name);
  view.set_address(task.address.ToString());
  view.set_state(StateOf(job, task));
  if (std::string phase = PhaseOf(task, view.state()); !phase.empty())
    view.set_phase(std::move(phase));
  if (!task.holder) return;
  *view.mutable_gpus() = task.report->health().gpus();
  *view.mutable_health() = task.report->health().findings();
  view.set_incarnation(Number(*task.holder));
  view.set_host(task.host);
  view.set_pid(task.pid);
  view.set_heartbeat_age_seconds(absl::ToDoubleSeconds(job.now - task.last_heard));
  // Ranks of a task that the group has left behind have no number in it.
  if ((job.run.HasGeneration() && !task.member) || job.IsSpare(task) ||
      (job.options.spares > 0 && task.KeptOut() && !task.member))
    return;
  for (const v1::RankReport& rank : task.report->ranks()) {
    if (rank.launch() == 0) continue;
    v1::RankStatus& entry = *view.add_ranks();
    entry.set_rank(rank.rank());
    entry.set_pid(rank.pid());
    entry.set_device(PlainText(rank.state().device()));
    entry.set_step(rank.progress().step());
    entry.set_phase(PhaseOf(rank));
    entry.set_step_known(rank.progress().version() > 0);
    entry.set_loss_known(KnowsLoss(rank));
    entry.set_loss(rank.progress().loss());
    entry.set_samples_per_second(rank.progress().samples_per_second());
    entry.set_step_seconds(rank.progress().step_seconds());
    entry.set_compute_seconds(rank.progress().compute_seconds());
  }
}

std::string DescribeBlindness(const std::vector<Member>& members) {
  for (const Member& member : members) {
    if (const std::string& why = member.Observed().collectives_hidden(); !why.empty()) {
      return fmt::format(" Rollcall cannot see the collectives of rank {}: {}.",
                         Number(member.rank()), PlainText(why.substr(0, 300)));
    }
  }
  return "";
}

std::string DescribeTraining(const Job& job, const std::vector<Member>& members,
                             uint64_t agreed_step) {
  const std::string ranks = job.run.world_size() == 1 ? "The one rank is"
                            : job.run.world_size() == 2
                                ? "Both ranks are"
                                : fmt::format("All {} ranks are", job.run.world_size());
  if (!job.kind.always_shows_progress && !ShowProgress(members)) {
    if (job.kind.takes_snapshots) return ranks + " starting.";
    const bool watched = std::any_of(members.begin(), members.end(), [](const Member& member) {
      return member.report->has_activity();
    });
    return ranks + (watched ? " running. No step has been reported, so a hang is judged by "
                              "stacks and the use of the CPU."
                            : " running. Hang detection is off, since the command reports no "
                              "progress; exits and freezes are still caught.");
  }
  uint64_t step = UINT64_MAX;
  double rate = 0;
  for (const Member& member : members) {
    if (job.kind.always_shows_progress || member.report->progress().version() > 0)
      step = std::min(step, member.report->progress().step());
    rate += member.report->progress().samples_per_second();
  }
  if (members.empty() || step == 0) return ranks + " starting.";
  std::string text = fmt::format("{} training: step {}", ranks, std::max(step, agreed_step));
  if (rate > 0) text += fmt::format(", {:.0f} samples/s", rate);
  if (agreed_step > 0 && job.run.world_size() > 1) {
    text += fmt::format(", weights identical at step {}", agreed_step);
  }
  if (!job.kind.takes_snapshots) return text + ".";
  const std::optional<v1::Snapshot>& safe = job.snapshots.safe;
  return text +
         (safe ? fmt::format(". Step {} is safe.", safe->id().step()) : ". No step is safe yet.");
}

void FillStatus(const Core& core, v1::JobStatus& status) {
  const Job& job = core.job();
  const std::vector<Member> members = job.Members();
  const absl::Duration hang_timeout = core.watch().TimeToActOnHang(members);
  status.set_job(job.options.job);
  status.set_run(RecordIdOf(job));
  status.set_generation(Number(job.run.generation()));
  status.set_world_size(job.run.world_size());
  status.set_saved_step(job.steps.saved);
  status.set_is_protected(job.snapshots.safe && !core.watch().unprotected());
  if (job.snapshots.safe) status.set_safe_step(job.snapshots.safe->id().step());
  if (job.snapshots.inventory) *status.mutable_state_inventory() = *job.snapshots.inventory;
  status.set_seconds_lost(absl::ToDoubleSeconds(core.lost_time().lost()));
  status.set_useful_share(core.lost_time().useful_share());
  status.set_restarts(job.run.restarts());
  status.set_max_restarts(job.MaxRestarts());
  if (hang_timeout != absl::InfiniteDuration()) {
    status.set_hang_timeout_seconds(absl::ToDoubleSeconds(hang_timeout));
  }
  status.set_spares(job.options.spares);
  if (job.options.spares > 0) status.set_spares_ready(CountReadySpares(job));
  for (std::string& host : SuspectHosts(job)) status.add_suspect_hosts(std::move(host));
  if (job.options.leader) *status.mutable_leader() = *job.options.leader;
  for (const Task& task : job.tasks) ViewTask(job, task, *status.add_tasks());
  if (job.restart.has_status()) *status.mutable_restart() = job.restart.status();

  uint64_t agreed = 0;
  for (const Member& member : members)
    agreed = std::max(agreed, member.report->progress().agreed_step());
  status.set_weights_agreed_step(agreed);

  const v1::Incident* fault = nullptr;
  const v1::Incident* warning = nullptr;
  for (const v1::Incident& incident : core.journal().incidents()) {
    v1::Incident& shown = *status.add_incidents() = incident;
    if (!incident.open()) continue;
    shown.set_duration_seconds(core.journal().DurationOf(incident));
    (incident.interrupted() ? fault : warning) = &incident;
  }

  std::string summary;
  if (job.run.outcome()) {
    status.set_state(job.run.outcome()->state());
    summary = job.run.outcome()->summary();
  } else if (job.run.conclusion()) {
    status.set_state(v1::RECOVERING);
    summary = "Saving the newest state, and then the job ends.";
  } else if (!job.run.Begun()) {
    status.set_state(v1::WAITING);
    summary = DescribeWait(job);
  } else if (status.restart().state() == v1::RestartStatus::RESTART_WAITING) {
    status.set_state(v1::WAITING);
    summary = status.restart().summary();
  } else if (job.run.stage() != Stage::kRunning || fault != nullptr) {
    status.set_state(v1::RECOVERING);
    const char* heading = job.MaxRestarts() == 0 && fault != nullptr && !fault->planned()
                              ? "Failing: "
                              : "Recovering: ";
    summary = fault != nullptr ? heading + fault->summary() : "Regrouping.";
    if (job.run.stage() == Stage::kGathering) summary += " " + DescribeWait(job);
    if (warning != nullptr && !job.kind.resident) summary += " Warning: " + warning->summary();
  } else {
    status.set_state(v1::RUNNING);
    summary = warning != nullptr ? "Warning: " + warning->summary()
                                 : DescribeTraining(job, members, agreed) +
                                       DescribeExclusions(job) + DescribeSpares(status);
    summary += DescribeBlindness(members);
  }
  if (job.run.stop() && !job.run.outcome()) {
    const std::string wait = DescribeStopWait(job);
    summary = fmt::format("Stopping, because {}. {}{}{}", job.run.stop()->reason(), wait,
                          wait.empty() ? "" : " ", summary);
  }
  status.set_summary(summary);
}

}  // namespace

std::string RecordIdOf(const Job& job) {
  if (!job.run.Begun() && !job.run.outcome()) return "";
  return RecordId(job.options.job, Number(job.run.id()), job.run.started());
}

v1::JobStatus ViewStatus(const Core& core) {
  v1::JobStatus status;
  FillStatus(core, status);
  return status;
}

void KeepFirstTasks(v1::JobStatus& status) {
  constexpr int kMostTasks = 1024;
  if (status.tasks_size() > kMostTasks)
    status.mutable_tasks()->DeleteSubrange(kMostTasks, status.tasks_size() - kMostTasks);
}

void AddLastStatus(const Core& core, v1::RunRecord& record) {
  if (!record.has_outcome()) return;
  v1::JobStatus& status = *record.mutable_last_status() = ViewStatus(core);
  status.clear_incidents();
  KeepFirstTasks(status);
}

std::shared_ptr<const v1::JobStatus> StatusCache::Get() {
  const Job& job = core_.job();
  if (!status_ || job.now - made_ >= LeastScanGap(job) || job.run.stage_since() >= made_) {
    // The old one goes first, since a large job's takes tens of megabytes.
    status_.reset();
    // In an arena its many small messages are packed closer, and are made and freed faster.
    const auto arena = std::make_shared<google::protobuf::Arena>();
    auto* status = google::protobuf::Arena::CreateMessage<v1::JobStatus>(arena.get());
    FillStatus(core_, *status);
    status_ = {arena, status};
    made_ = job.now;
  }
  return status_;
}

}  // namespace rollcall::coordinator
