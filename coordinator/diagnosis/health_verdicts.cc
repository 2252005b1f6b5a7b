#include "coordinator/diagnosis/health_verdicts.h"

#include <cmath>

#include "common/status.h"
#include "common/text.h"

namespace rollcall::coordinator {
namespace {

constexpr absl::Duration kWaitForPython = absl::Seconds(15);

std::string DescribeAbsence(const Job& job, const std::vector<const Task*>& tasks) {
  if (tasks.size() > 1) {
    return fmt::format("{} ({}) are not answering", Count(tasks.size(), "task"), ListNames(tasks));
  }
  const Task& task = *tasks.front();
  if (task.beside_old_leader)
    return task.name + " has gone with the last leader, on whose host it ran";
  if (!task.holder) return task.name + " has not reported to this coordinator";
  const std::string who = fmt::format("{} (agent pid {} on {})", task.name, task.pid, task.host);
  if (!task.connection) return who + " has lost its connection to the coordinator";
  return fmt::format("{} has been silent for {}", who, Describe(job.now - task.last_heard));
}

}  // namespace

Verdict JudgeLoss(const Job& job, const std::vector<const Task*>& tasks,
                  const std::string& consequence) {
  Verdict verdict(v1::Incident::TASK_LOST,
                  fmt::format("{}, and {}.", DescribeAbsence(job, tasks), consequence));
  for (const Task* task : tasks) verdict.Blame(*task);
  verdict.evict = tasks;
  verdict.incident.set_remedy(
      "The agent was killed, or its host is down or cut off. It rejoins when it is back.");
  return verdict;
}

Verdict JudgeSilence(const Job& job, const std::vector<const Task*>& tasks) {
  Verdict verdict(v1::Incident::TASK_SILENT, DescribeAbsence(job, tasks) + ".");
  for (const Task* task : tasks) verdict.Blame(*task);
  verdict.incident.set_remedy("It is suspect, and is left alone while training goes on.");
  return verdict;
}

Verdict JudgeFrozen(const std::vector<Member>& frozen) {
  const bool debugged = frozen.front().report->process() == v1::RankReport::DEBUGGED;
  Verdict verdict(v1::Incident::RANK_FROZEN,
                  fmt::format("{} {} {}.", DescribeAll(frozen), frozen.size() == 1 ? "is" : "are",
                              debugged ? "stopped under a debugger, and will be left alone"
                                       : "frozen by a stop signal such as SIGSTOP"));
  for (const Member& member : frozen) verdict.Blame(member);
  if (!debugged) {
    verdict.replace = frozen;
    verdict.incident.set_remedy(fmt::format("To thaw it, run on {}: kill -CONT {}",
                                            frozen.front().task->host,
                                            frozen.front().report->pid()));
  }
  return verdict;
}

Verdict JudgeUnresponsive(const Job& job, const std::vector<Member>& ranks) {
  Verdict verdict(
      v1::Incident::RANK_FROZEN,
      job.run.conclusion()
          ? fmt::format("{} did not answer when the job had to end.", DescribeAll(ranks))
          : fmt::format("{} stayed frozen for {} when told to regroup.", DescribeAll(ranks),
                        Describe(job.run.TimeInStage())));
  for (const Member& member : ranks) verdict.Blame(member);
  verdict.replace = ranks;
  return verdict;
}

Verdict JudgeSlow(const Member& member, double median_seconds) {
  const double seconds = member.report->progress().compute_seconds();
  Verdict verdict(v1::Incident::RANK_SLOW,
                  fmt::format("{} is slow: it computes for {} a step, against a median of {}.",
                              member.Describe(), Describe(absl::Seconds(seconds)),
                              Describe(absl::Seconds(median_seconds))));
  verdict.incident.set_remedy(
      "Every rank waits for it. Look for other load, throttling or slow storage on its host.");
  return verdict.Blame(member);
}

Verdict JudgeHardware(const Task& task, const v1::HealthFinding& fault) {
  Verdict verdict(v1::Incident::HARDWARE_FAULT, fmt::format("{} (on {}) has a hardware fault: {}.",
                                                            task.name, task.host, fault.summary()));
  verdict.incident.set_remedy(
      "It is left out if --spares or --min-tasks allows. Run 'rollcall doctor' there, and tell the "
      "cluster's administrator.");
  return verdict.Blame(task);
}

Verdict JudgeFailedSave(const Member& member, const std::string& error, uint64_t saved_step) {
  Verdict verdict(v1::Incident::CHECKPOINT_FAILED,
                  fmt::format("{} has trouble with checkpoints: {}.", member.Describe(), error));
  verdict.incident.set_remedy(
      saved_step > 0
          ? fmt::format("Training goes on. The checkpoint of step {} is intact.", saved_step)
          : "Training goes on, with no checkpoint to fall back on.");
  return verdict.Blame(member);
}

std::optional<Verdict> JudgeProtection(const Job& job, const std::vector<Member>& members) {
  const auto unprotected = [&](const std::string& why) {
    const std::optional<v1::Snapshot>& safe = job.snapshots.safe;
    return Verdict(v1::Incident::UNPROTECTED,
                   fmt::format("The job is not protected{}: {:.600}.",
                               safe ? fmt::format(" beyond step {}", safe->id().step()) : "", why));
  };
  for (const Member& member : members) {
    if (const std::string& why = member.Observed().unprotected(); !why.empty())
      return unprotected(why);
    const bool unwatched = !member.report->has_observations() && !member.report->has_activity() &&
                           member.report->progress().version() == 0;
    if (member.task->report->snapshots().asked() && !job.kind.takes_snapshots && unwatched &&
        (member.Done() || job.run.TimeInStage() > kWaitForPython)) {
      return unprotected(
          "--protect is for Python, and the command has started none that Rollcall can see");
    }
    const std::string& trouble = member.task->report->snapshots().trouble();
    if (trouble.empty()) continue;
    Verdict verdict = unprotected(fmt::format("on {}, {}", member.task->name, trouble));
    verdict.incident.set_remedy(
        "Training goes on. An agent needs memory for two snapshots, and must reach the other "
        "agents on a port from 20000 to 29999.");
    return verdict.Blame(*member.task);
  }
  if (job.snapshots.ranks_disagree)
    return unprotected(
        "its ranks take their optimizer's steps in different iterations of the loop");
  if (job.snapshots.overdue.empty()) return std::nullopt;
  return unprotected(job.snapshots.overdue);
}

uint64_t FirstStepOfBadLoss(const std::vector<Member>& members) {
  uint64_t first = 0;
  for (const Member& member : members) {
    const uint64_t since = member.Observed().not_finite_since();
    if (since == 0 ||
        (KnowsLoss(*member.report) && std::isfinite(member.report->progress().loss())))
      continue;
    first = first == 0 ? since : std::min(first, since);
  }
  return first;
}

Verdict JudgeLossNotFinite(const std::vector<Member>& members) {
  const auto since = [](const Member& member) { return member.Observed().not_finite_since(); };
  uint64_t step = UINT64_MAX;
  for (const Member& member : Select(members, since)) step = std::min(step, since(member));
  const std::vector<Member> first =
      Select(members, [&](const Member& member) { return since(member) == step; });
  const std::vector<Member> finite_then = Select(members, [&](const Member& member) {
    return since(member) > step || (since(member) == 0 && member.Observed().loss_known() &&
                                    member.report->progress().step() > step);
  });
  if (finite_then.empty() && members.size() > 1) {
    Verdict verdict(v1::Incident::LOSS_NOT_FINITE,
                    fmt::format("The loss was not finite at step {} on {}, and on no rank was it "
                                "seen to be finite then.",
                                step, RanksOf(first)));
    verdict.incident.set_remedy("Training goes on. Lower the learning rate, or check the data.");
    return verdict;
  }
  Verdict verdict(
      v1::Incident::LOSS_NOT_FINITE,
      fmt::format("The loss of {} was not finite first, at step {}.", DescribeAll(first), step));
  for (const Member& member : first) verdict.Blame(member);
  verdict.incident.set_remedy(
      "Training goes on, and the gradients will spread it. Check that rank's data and its device.");
  return verdict;
}

Verdict JudgeAlone(const std::vector<Member>& members) {
  Verdict verdict(v1::Incident::RANKS_ALONE,
                  fmt::format("Each of the {} trains alone: they take steps, and have formed no "
                              "group, so each has a model of its own.",
                              Count(members.size(), "rank")));
  verdict.incident.set_remedy(
      "To train one model, call init_process_group and wrap the model in DistributedDataParallel; "
      "or give Lightning strategy=\"ddp\"; or on CPUs give Accelerator cpu=True, or Trainer "
      "use_cpu=True; or build the model under a MultiWorkerMirroredStrategy; "
      "or call jax.distributed.initialize().");
  return verdict;
}

}  // namespace rollcall::coordinator
