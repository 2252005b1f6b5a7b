#include "coordinator/core/outcome.h"

#include <absl/strings/str_join.h>

#include <set>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/bad_steps.h"
#include "coordinator/core/folders.h"

namespace rollcall::coordinator {
namespace {

std::string DescribeSuspects(const Job& job) {
  std::string text;
  for (const Task& task : job.tasks) {
    const v1::HealthFinding* fault = task.HardwareFault();
    if (fault != nullptr && text.empty())
      text = PlainText(fmt::format(" On {}, {:.300}.", task.host, fault->summary()));
  }
  const std::vector<std::string> hosts = SuspectHosts(job);
  if (hosts.empty()) return text;
  return text + fmt::format(" To keep off the suspect {}, give sbatch --exclude={} next time.",
                            hosts.size() == 1 ? "host" : "hosts", absl::StrJoin(hosts, ","));
}

// ", with 2 incidents and 1.3 s lost".
std::string DescribeIncidents(const Journal& journal, const LostTime& lost_time) {
  if (journal.incidents().empty()) return ", with no incident";
  return fmt::format(", with {} and {} lost", Count(journal.incidents().back().id(), "incident"),
                     Describe(lost_time.lost()));
}

// A sentence after a space, if a command's ranks have been started again.
std::string DescribeStepsLost(const Job& job, const Journal& journal) {
  if (job.kind.resident) return "";
  uint64_t lost = 0;
  bool unknown = false;
  for (const v1::Incident& incident : journal.incidents()) {
    lost += incident.steps_lost();
    unknown = unknown || (incident.regrouped_time() > 0 && !incident.steps_lost_known());
  }
  if (lost == 0) return unknown ? " The steps lost to restarts are unknown." : "";
  return fmt::format(" Restarts lost {}{}.", unknown ? "at least " : "", Count(lost, "step"));
}

std::string DescribeInexactness(const Job& job) {
  if (!job.replay.inexact()) return "";
  return " Its result is not exact: a recovery missed some state, and --allow-inexact let it go "
         "on.";
}

// A sentence after a space, if the last loss of some rank was not finite.
std::string DescribeBadLoss(const Job& job) {
  if (job.steps.not_finite_since == 0) return "";
  return fmt::format(" Its loss went NaN or infinite at step {}, and was still so at the end.",
                     job.steps.not_finite_since);
}

std::string DescribeCheckpoints(const Job& job,
                                const std::optional<LastSave::Failed>& failed_saver) {
  std::string text = DescribeBadLoss(job);
  if (failed_saver)
    text += fmt::format(" On {}, {:.500}.", failed_saver->task->name, failed_saver->error);
  const SavedState saved = SavedStateOf(job);
  // Whoever queues a plain command again must know that it is left to the program to resume.
  const bool is_requeued = job.run.stop() && job.run.stop()->exit_status() == kExitRequeue;
  if (saved.step > 0 || (job.run.Begun() && (job.kind.keeps_progress() || is_requeued)))
    text += DescribeSaved(saved, job.kind.keeps_progress());
  return text;
}

std::string DescribeSuccess(const Job& job, const Journal& journal, const LostTime& lost_time,
                            const std::string& work) {
  const std::vector<Member> members = job.Members();
  const bool had_finished =
      job.steps.latest == 0 && !members.empty() && members.front().Observed().had_finished();
  const bool tells_of_saves =
      job.kind.keeps_progress() && (job.steps.saved > 0 || job.steps.not_finite_since > 0);
  return fmt::format("The job succeeded: {}{}.{}{}{}", work, DescribeIncidents(journal, lost_time),
                     had_finished ? " Its loop had ended in an earlier launch, so it took no step. "
                                    "To train again, give --resume-from none."
                                  : "",
                     DescribeStepsLost(job, journal),
                     tells_of_saves ? DescribeCheckpoints(job, {}) : DescribeBadLoss(job));
}

}  // namespace

v1::Outcome MakeOutcome(const Job& job, const Journal& journal, const LostTime& lost_time,
                        const std::optional<LastSave::Failed>& failed_saver,
                        const std::string& remarks) {
  const Conclusion& conclusion = *job.run.conclusion();
  const std::string work =
      fmt::format("{} finished{}", Count(job.run.world_size(), "rank"),
                  job.steps.latest > 0 ? " " + Count(job.steps.latest, "step") : "");
  v1::Outcome outcome;
  const auto set = [&](v1::JobState state, int exit_status, const std::string& summary) {
    outcome.set_state(state);
    outcome.set_exit_status(exit_status);
    outcome.set_summary(PlainText(summary) + DescribeSkips(job) + DescribeInexactness(job) +
                        DescribeExclusions(job) + DescribeSuspects(job));
  };
  if (conclusion.kind == Conclusion::Kind::kRefused) {
    set(v1::FAILED, kExitBadInput, conclusion.why);
  } else if (conclusion.kind == Conclusion::Kind::kFailed) {
    set(v1::FAILED, kExitFailed, conclusion.why + DescribeCheckpoints(job, failed_saver));
  } else if (conclusion.kind == Conclusion::Kind::kFinished && failed_saver) {
    set(v1::FAILED, kExitFailed,
        fmt::format("The job failed: {}, but the result is not saved.{}", work,
                    DescribeCheckpoints(job, failed_saver)));
    outcome.set_work_done(true);
  } else if (conclusion.kind == Conclusion::Kind::kFinished) {
    set(v1::SUCCEEDED, kExitDone, DescribeSuccess(job, journal, lost_time, work) + remarks);
  } else {
    const v1::Stop& stop = *job.run.stop();
    // Status 75 promises only that the job can be queued again, which is still so.
    const bool fails = failed_saver && stop.exit_status() == kExitDone;
    set(fails ? v1::FAILED : v1::STOPPED, fails ? kExitFailed : stop.exit_status(),
        fmt::format("The job was stopped{}{}, because {}.{}{}{}{}{}",
                    job.steps.latest > 0 ? fmt::format(" at step {}", job.steps.latest) : "",
                    journal.incidents().empty() ? "" : DescribeIncidents(journal, lost_time),
                    stop.reason(), remarks, conclusion.why.empty() ? "" : " ", conclusion.why,
                    failed_saver ? " Its last state is not saved." : "",
                    DescribeCheckpoints(job, failed_saver)));
    outcome.set_work_done(fails);
  }
  return outcome;
}

std::vector<std::string> SuspectHosts(const Job& job) {
  std::set<std::string> hosts;
  for (const Task& task : job.tasks) {
    const std::string& listed = task.address.host;
    // On a job's only machine, a lost agent is no lost host.
    if (!task.implicated && (!task.lost || (IsLoopbackHost(listed) && !job.options.spec.IsOpen())))
      continue;
    const bool is_name = !IsLoopbackHost(listed) && listed.find(':') == std::string::npos &&
                         listed.find_first_not_of("0123456789.") != std::string::npos;
    const std::string& host =
        task.host.empty() || (is_name && !job.options.spec.IsOpen()) ? listed : task.host;
    // An agent's own word goes into a line that people will paste.
    if (ParseHost(host).ok()) hosts.insert(host);
  }
  return {hosts.begin(), hosts.end()};
}

std::string DescribeExclusions(const Job& job) {
  std::string text;
  for (const bool hardware : {true, false}) {
    const std::vector<const Task*> excluded = job.TasksWhere([&](const Task& task) {
      return task.excluded && (task.HardwareFault() != nullptr) == hardware;
    });
    if (excluded.empty()) continue;
    text += fmt::format(" {} {} left out after {}.", ListNames(excluded),
                        excluded.size() == 1 ? "was" : "were",
                        hardware ? "a hardware fault" : "failing to train");
  }
  return text;
}

}  // namespace rollcall::coordinator
