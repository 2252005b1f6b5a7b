#include "coordinator/core/refusals.h"

#include "common/resume.h"
#include "common/status.h"
#include "coordinator/diagnosis/health_verdicts.h"

namespace rollcall::coordinator {

std::string FindRefusal(const Job& job, const std::vector<Member>& members) {
  for (const Member& member : members) {
    for (const std::string* why :
         {&member.Observed().refusal(), &member.report->state().refusal()}) {
      if (!why->empty()) return fmt::format("{:.1500}", *why);
    }
  }
  // Once a step is safe, trouble is an incident, and the job goes on.
  if (job.snapshots.safe || job.steps.saved > 0) return "";
  for (const Member& member : members) {
    const v1::SnapshotReport& agent = member.task->report->snapshots();
    if (agent.protects() && agent.listing().of_another_kind())
      return Message(RefuseUnusable(agent.listing().unusable()));
    if (agent.lacks_memory() && job.steps.before_regroup == 0) {
      return fmt::format(
          "it cannot be protected: on {}, {}. An agent needs memory for two snapshots, so give the "
          "job more, or more hosts",
          member.task->name, agent.trouble());
    }
  }
  return "";
}

std::string FindRefusalAtEnd(const Job& job, const std::vector<Member>& members) {
  // A script that has taken no step, as when it only evaluates, has had nothing to protect.
  if (job.kind.keeps_progress() || !JudgeProtection(job, members)) return "";
  return "it has run without the protection that was asked for. --protect and --checkpoint-dir are "
         "for Keras's fit, a Hugging Face or Lightning Trainer, or a loop that uses "
         "rollcall.protect(). Leave them out for any other command";
}

}  // namespace rollcall::coordinator
