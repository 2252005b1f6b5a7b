#include "coordinator/diagnosis/watch.h"

#include <absl/algorithm/container.h>

#include <algorithm>

#include "common/status.h"
#include "coordinator/diagnosis/activity.h"
#include "coordinator/diagnosis/exception_verdicts.h"
#include "coordinator/diagnosis/exit_verdicts.h"
#include "coordinator/diagnosis/health_verdicts.h"

namespace rollcall::coordinator {
namespace {

constexpr absl::Duration kFrozenToWarn = absl::Seconds(1);
constexpr absl::Duration kSlowToWarn = absl::Seconds(5);
// Most processes have ended by then, and the exception is told once, with their exit.
constexpr absl::Duration kRaisedToWarn = absl::Milliseconds(1500);

}  // namespace

std::optional<Verdict> Watch::Inspect(const std::vector<Member>& members) {
  const std::vector<Member> witnesses = stalls_.Survey(members);
  training_.Inspect(members);
  if (auto verdict = InspectSilence(witnesses)) return verdict;
  if (StopHidesEvidence(members)) return std::nullopt;
  if (auto verdict = InspectExceptions(witnesses)) return verdict;
  if (auto verdict = InspectFrozen(witnesses)) return verdict;
  if (frozen_since_ || raised_since_) return std::nullopt;
  training_.InspectSpeed(witnesses, LastProgress(), std::max(kSlowToWarn, StaleReportAge(job_)));
  return stalls_.Inspect(witnesses);
}

bool Watch::StopHidesEvidence(const std::vector<Member>& members) const {
  if (!job_.run.stop() || job_.kind.resident) return false;
  return raised_since_ || stalls_.NoStepSinceWarning() ||
         (!stalled() &&
          absl::c_any_of(members, [](const Member& member) { return member.report->has_exit(); }));
}

std::optional<Verdict> Watch::InspectSilence(const std::vector<Member>& witnesses) {
  std::vector<const Task*> silent;
  std::vector<const Task*> replaced;
  absl::Duration shortest = absl::InfiniteDuration();
  for (const Task& task : job_.tasks) {
    if (!task.member || !job_.Silent(task)) continue;
    if (job_.MayBeReturning(task)) return std::nullopt;
    silent.push_back(&task);
    shortest = std::min(shortest, job_.now - task.last_heard);
    if (!task.connection && job_.Claimed(task)) replaced.push_back(&task);
  }
  if (silent.empty()) {
    board_.Clear(Topic::kSilence, "the task answers again");
    return std::nullopt;
  }
  board_.Warn(Topic::kSilence, JudgeSilence(job_, silent).incident);

  const absl::Duration idle = std::min(shortest, job_.now - LastProgress());
  if (!replaced.empty() && idle > job_.heartbeat_timeout) {
    return JudgeLoss(job_, replaced, "a new agent waits to take over");
  }
  // If some witness shows its progress, the StallWatch decides.
  if (job_.kind.always_shows_progress && !witnesses.empty()) return std::nullopt;
  const bool at_work = std::any_of(witnesses.begin(), witnesses.end(),
                                   [](const Member& member) { return !member.Done(); });
  const bool all_wait = !witnesses.empty() && absl::c_all_of(witnesses, WaitsForPeers);
  // Ranks that lose their progress in a restart are given up only for a spare that is waiting.
  const bool replaceable = job_.options.spares > 0 && job_.MaxRestarts() > 0 &&
                           !job_.options.hang_timeout && idle > 2 * job_.heartbeat_timeout &&
                           absl::c_any_of(job_.tasks, [&](const Task& task) {
                             return job_.IsSpare(task) && !job_.Suspect(task);
                           });
  if (all_wait && (job_.kind.takes_snapshots ? idle > stalls_.TimeToReplace() : replaceable))
    return JudgeLoss(job_, silent, fmt::format("the others have waited {}", Describe(idle)));
  if (idle > HangTimeout() && job_.options.hang_timeout) {
    return JudgeLoss(job_, silent, "--hang-timeout has passed");
  }
  // Waiting would only keep them from training. If the group is alive after all, it comes back as
  // any evicted task does.
  const size_t ready = absl::c_count_if(job_.tasks, [&](const Task& task) {
    return !task.member && !task.KeptOut() && !job_.Suspect(task);
  });
  if (witnesses.empty() && ready >= job_.MinTasks() && idle > stalls_.TimeToReplace())
    return JudgeLoss(job_, silent, "other tasks are ready to go on instead");
  if (idle > job_.options.join_timeout && !at_work) {
    return JudgeLoss(job_, silent, "--join-timeout has passed");
  }
  return std::nullopt;
}

std::optional<Verdict> Watch::InspectFrozen(const std::vector<Member>& witnesses) {
  std::vector<Member> frozen;
  std::vector<Member> debugged;
  for (const Member& member : witnesses) {
    if (member.report->has_exit()) continue;
    if (member.report->process() == v1::RankReport::FROZEN) frozen.push_back(member);
    if (member.report->process() == v1::RankReport::DEBUGGED) debugged.push_back(member);
  }
  if (frozen.empty() && debugged.empty()) {
    if (std::exchange(frozen_since_, std::nullopt)) stalls_.NoteThaw();
    return std::nullopt;
  }
  if (!frozen_since_) frozen_since_ = job_.now;
  if (!debugged.empty()) debugged_ = job_.now;
  Verdict verdict = JudgeFrozen(debugged.empty() ? frozen : debugged);
  if (job_.now - std::max(*frozen_since_, debugged_) > stalls_.TimeToReplace()) return verdict;
  if (job_.now - *frozen_since_ > kFrozenToWarn) board_.Warn(Topic::kStall, verdict.incident);
  return std::nullopt;
}

std::optional<Verdict> Watch::InspectExceptions(const std::vector<Member>& witnesses) {
  // A script that runs Python may outlive it, and go on.
  const std::vector<Member> raised = Select(witnesses, [](const Member& member) {
    return HasRaisedByItself(member) && !member.report->has_exit() &&
           !member.Observed().process_ended();
  });
  if (raised.empty()) {
    raised_since_.reset();
    board_.Clear(Topic::kException, "the command has gone on");
    return std::nullopt;
  }
  if (!raised_since_) raised_since_ = job_.now;
  const absl::Duration since = job_.now - *raised_since_;
  if (since < kRaisedToWarn) return std::nullopt;
  const Member first = *FirstToRaise(raised);
  const bool overdue = first.Observed().raised().fate() == v1::Raised::UNCAUGHT &&
                       (job_.kind.takes_snapshots || since > job_.options.stop_timeout);
  // An exception that is still unwinding might yet be swallowed, or be in a debugger. With
  // --hang-timeout off, as under --debug, the user has asked us not to end a rank on a guess.
  const bool may_act = job_.options.hang_timeout != absl::InfiniteDuration() ||
                       first.Observed().raised().fate() == v1::Raised::UNCAUGHT;
  if (may_act && (overdue || DoneCleaningUp(raised))) return JudgeExit(first);
  if (board_.Find(Topic::kException) == nullptr)
    board_.Warn(Topic::kException, JudgeExit(first).incident);
  return std::nullopt;
}

void Watch::Reset() {
  for (const Topic topic : {Topic::kSilence, Topic::kException})
    board_.Clear(topic, "its generation ended");
  stalls_.Reset();
  training_.Reset();
  raised_since_.reset();
  frozen_since_.reset();
}

bool Watch::KeepsRanksFromSnapshot() const {
  return unprotected() || frozen_since_ || raised_since_ || stalled() || any_silent();
}

std::string Watch::Remarks() const {
  std::string text;
  for (const Topic topic : {Topic::kException, Topic::kStall, Topic::kLoss, Topic::kBadStep,
                            Topic::kAlone, Topic::kProtection}) {
    const v1::Incident* warning = board_.Find(topic);
    // If the job has finished by itself, its stall was harmless and is not worth repeating.
    if (warning != nullptr && (topic != Topic::kStall || job_.run.stop()))
      text += " " + warning->summary();
  }
  return text;
}

}  // namespace rollcall::coordinator
