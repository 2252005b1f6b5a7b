#include "coordinator/diagnosis/stall_watch.h"

#include <absl/algorithm/container.h>

#include <algorithm>

#include "common/status.h"
#include "coordinator/diagnosis/activity.h"
#include "coordinator/diagnosis/collective_verdicts.h"
#include "coordinator/diagnosis/collectives.h"
#include "coordinator/diagnosis/exception_verdicts.h"
#include "coordinator/diagnosis/hang_limit.h"
#include "coordinator/diagnosis/health_verdicts.h"

namespace rollcall::coordinator {
namespace {

// A stall is told, and then acted on, after the longer of a floor and a multiple of the longest
// recent step.
constexpr absl::Duration kLeastWarning = absl::Seconds(3);
constexpr int kStepsToWarn = 4;
constexpr absl::Duration kLeastHangTimeout = absl::Seconds(10);
constexpr int kStepsToAct = 10;
// PyTorch's own, for a protected rank that has no process group.
constexpr absl::Duration kUsualGroupTimeout = absl::Minutes(30);
// Acting on a stall takes longer than doubting a task, so that agents which died when it began are
// known to be silent by then.
constexpr int kHeartbeatsToDoubt = 3;
constexpr int kHeartbeatsToAct = kHeartbeatsToDoubt + 2;
// A phase is warned of after this part of its budget.
constexpr int kBudgetPartToWarn = 10;
constexpr absl::Duration kUsualStartUpBudget = absl::Minutes(10);
// Stacks and the CPU are weaker evidence than steps, and so take longer.
constexpr absl::Duration kLeastStillness = absl::Seconds(15);
// Sooner than this, a rank's report may still show the forward pass of its last step.
constexpr absl::Duration kLeastEvaluation = absl::Seconds(1);
constexpr absl::Duration kWaitForStacks = absl::Seconds(2);

void PlanRestart(v1::Incident& incident) {
  incident.set_planned(true);
  incident.set_remedy(
      "The job goes on from its safe step, and uses no restart for that. If it pauses at this line "
      "again, Rollcall waits there as long as the process group would. Wrap a wait that is meant "
      "to be long in rollcall.phase().");
}

}  // namespace

absl::Duration StaleReportAge(const Job& job) {
  return kHeartbeatsToDoubt * job.heartbeat_interval;
}

std::vector<Member> StallWatch::Survey(const std::vector<Member>& members) {
  std::vector<Member> witnesses;
  witnesses.reserve(members.size());
  double longest_seconds = 0;
  for (const Member& member : members) {
    if (const double seconds = member.Observed().group_timeout_seconds(); seconds > 0)
      group_timeout_ = absl::Seconds(seconds);
    if (!Unheard(*member.task)) witnesses.push_back(member);
    longest_seconds =
        std::max(longest_seconds, member.report->progress().longest_recent_step_seconds());
  }
  longest_step_ = absl::Seconds(longest_seconds);
  if (board_.Find(Topic::kStall) == nullptr) step_ = job_.steps.latest;
  AttachStacks();
  return witnesses;
}

bool StallWatch::Unheard(const Task& task) const {
  return !task.connection || job_.now - task.last_heard > StaleReportAge(job_);
}

absl::Duration StallWatch::HangTimeout() const {
  if (job_.options.hang_timeout) return *job_.options.hang_timeout;
  if (job_.kind.takes_snapshots)
    return group_timeout_ > absl::ZeroDuration() ? group_timeout_ : kUsualGroupTimeout;
  return job_.kind.always_shows_progress ? std::max({kLeastHangTimeout, kStepsToAct * longest_step_,
                                                     kHeartbeatsToAct * job_.heartbeat_interval})
                                         : absl::InfiniteDuration();
}

absl::Duration StallWatch::GivenHangTimeout() const {
  return job_.options.hang_timeout.value_or(absl::InfiniteDuration());
}

absl::Duration StallWatch::TimeToReplace() const {
  const bool prompt = job_.kind.takes_snapshots && HangTimeout() != absl::InfiniteDuration();
  return prompt ? std::min(HangTimeout(),
                           std::max(kLeastHangTimeout, kHeartbeatsToAct * job_.heartbeat_interval))
                : HangTimeout();
}

absl::Duration StallWatch::StartUpBudget() const {
  return job_.options.startup_timeout.value_or(kUsualStartUpBudget);
}

absl::Duration StallWatch::TimeToWarn() const {
  return std::min(HangTimeout(), std::max(kLeastWarning, kStepsToWarn * longest_step_));
}

absl::Duration StallWatch::TimeToAct(const Budget& budget) const {
  const bool asked_for = budget.for_start_up && job_.options.startup_timeout;
  return asked_for ? budget.time : std::max(HangTimeout(), budget.time);
}

std::optional<Verdict> StallWatch::Inspect(const std::vector<Member>& witnesses) {
  return job_.kind.always_shows_progress || ShowProgress(witnesses) ? InspectProgress(witnesses)
                                                                    : InspectStillness(witnesses);
}

std::optional<Verdict> StallWatch::InspectProgress(const std::vector<Member>& witnesses) {
  // Only what an agent has seen counts, not the time since its report.
  Instant seen = LastProgress();
  for (const Member& member : witnesses) seen = std::max(seen, member.task->last_heard);
  const absl::Duration stalled = seen - LastProgress();
  evaluating_ = stalled > kLeastEvaluation && (evaluating_ || AnyInModel(witnesses));
  if (stalled < TimeToWarn()) {
    working_ = false;
    Clear();
    return std::nullopt;
  }

  // A report from before the stall would show its ranks to be behind.
  if (std::any_of(witnesses.begin(), witnesses.end(),
                  [&](const Member& member) { return member.task->last_heard < LastProgress(); })) {
    return std::nullopt;
  }
  std::vector<const Task*> unheard;
  for (const Task& task : job_.tasks) {
    if (!task.member || !Unheard(task)) continue;
    if (job_.MayBeReturning(task)) return std::nullopt;
    unheard.push_back(&task);
  }
  const bool all_wait = std::all_of(witnesses.begin(), witnesses.end(), [](const Member& member) {
    return IsWaiting(member) || member.Done();
  });
  if (!unheard.empty() && all_wait) {
    if (stalled < TimeToAct(PhaseBudget(job_.Members()))) return std::nullopt;
    return JudgeLoss(job_, unheard, fmt::format("the others have waited {}", Describe(stalled)));
  }
  if (witnesses.size() == job_.run.world_size() &&
      absl::c_all_of(witnesses, std::mem_fn(&Member::Done)))
    return std::nullopt;
  // An agent that is still ending an old process has no account of the new one yet.
  if (unheard.empty() && witnesses.size() < job_.run.world_size() && stalled < StartUpBudget())
    return std::nullopt;

  // A collective that times out looks like progress, and leaves less evidence than there was.
  if (board_.Find(Topic::kStall) == nullptr && RecentStall() != nullptr &&
      absl::c_any_of(witnesses, HasRaised)) {
    return std::nullopt;
  }

  if (IsExcused(witnesses, stalled)) excused_ = job_.now;
  if (ShowWork(witnesses) || AwaitedWaitForStorage(witnesses)) worked_ = job_.now;
  // Such work has gaps, in which the stack shows something else. An evaluation's are the longest.
  const absl::Duration gap =
      evaluating_ && stalled < GivenHangTimeout() ? kLeastStillness : kLeastWarning;
  working_ = worked_ && job_.now - *worked_ < gap;
  if (excused_ && job_.now - *excused_ < gap && !NoStepSinceWarning()) return std::nullopt;
  return InspectHoldUp(witnesses, stalled);
}

bool StallWatch::ShowWork(const std::vector<Member>& witnesses) const {
  // One rank often works while the others wait. But one that is only busy, and has not been seen in
  // its model, may as well be in an endless loop.
  return AwaitedAreProductive(witnesses) ||
         (evaluating_ ? AwaitedAtWork(witnesses) : AllAtWork(witnesses));
}

bool StallWatch::IsExcused(const std::vector<Member>& witnesses, absl::Duration stalled) const {
  if (stalled >= StartUpBudget()) return false;
  if (AnyAtSlowWork(witnesses)) return true;
  if (stalled >= GivenHangTimeout()) return false;
  return (evaluating_ || stalled < StartUpBudget() / kBudgetPartToWarn) && ShowWork(witnesses);
}

std::optional<Verdict> StallWatch::InspectHoldUp(const std::vector<Member>& witnesses,
                                                 absl::Duration stalled) {
  Verdict verdict = JudgeStall(witnesses, stalled);
  const bool hopeless = verdict.incident.kind() == v1::Incident::COLLECTIVE_MISMATCH ||
                        verdict.incident.kind() == v1::Incident::RANK_LEFT_EARLY;
  if (absl::c_none_of(witnesses, IsWaiting)) {
    if (std::optional<Verdict> odd = JudgeOddRanks(witnesses, stalled)) verdict = *std::move(odd);
  }
  verdict.incident.set_summary(verdict.incident.summary() + DescribeHandling(witnesses));
  if (hopeless && HangTimeout() != absl::InfiniteDuration()) return verdict;
  const Budget budget = hopeless ? Budget{} : PhaseBudget(witnesses);
  const bool still = budget.for_start_up && StillFor(witnesses) > absl::ZeroDuration();
  if (stalled < budget.time / kBudgetPartToWarn && !still) return std::nullopt;
  // Only a limit that the user has set ends ranks that are at work.
  const bool limited =
      job_.options.hang_timeout || (budget.for_start_up && job_.options.startup_timeout);
  const bool overdue = stalled > TimeToAct(budget) && (limited || !working_);
  if (!overdue && IsWorthARestart(witnesses, stalled)) {
    std::optional<Verdict> restart = WarnOrAct(std::move(verdict), true);
    if (restart) PlanRestart(restart->incident);
    return restart;
  }
  if (working_ && !overdue && verdict.incident.kind() == v1::Incident::RANK_STUCK)
    WithholdBlame(verdict.incident);
  return WarnOrAct(std::move(verdict), overdue);
}

absl::Duration StallWatch::HangLimitOf(const std::vector<Member>& members) const {
  return board_.Find(Topic::kProtection) != nullptr ? absl::InfiniteDuration()
                                                    : HangLimit(job_, members);
}

bool StallWatch::IsWorthARestart(const std::vector<Member>& witnesses,
                                 absl::Duration stalled) const {
  if (job_.run.stop() || witnesses.size() < job_.run.world_size()) return false;
  // Time in which the ranks were seen to be at work does not count.
  for (const std::optional<Instant>& at_work : {worked_, excused_}) {
    if (at_work) stalled = std::min(stalled, job_.now - *at_work);
  }
  return stalled > HangLimitOf(witnesses) && !AnyAtSlowWork(witnesses) &&
         !HasPausedHereBefore(job_, witnesses);
}

absl::Duration StallWatch::StillFor(const std::vector<Member>& witnesses) const {
  if (witnesses.size() < job_.run.world_size()) return absl::ZeroDuration();
  const Stillness still = MeasureStillness(witnesses);
  if (still.any >= StartUpBudget()) return still.any;
  const absl::Duration least = std::max(kLeastStillness, 2 * longest_stillness_);
  const bool long_enough =
      still.idle >= least ||
      still.beside_idle_rank >= std::max(least, kUsualStartUpBudget / kBudgetPartToWarn);
  return long_enough && !AnyAtSlowWork(witnesses) ? still.any : absl::ZeroDuration();
}

std::optional<Verdict> StallWatch::InspectStillness(const std::vector<Member>& witnesses) {
  const absl::Duration still = StillFor(witnesses);
  if (still == absl::ZeroDuration()) {
    // A signal or a timer wakes a rank now and then, and its stack stays as it was.
    const bool moved = absl::c_any_of(witnesses, [&](const Member& member) {
      return !member.report->has_exit() &&
             absl::Seconds(member.report->activity().same_stack_seconds()) < stillness_;
    });
    if (moved || stillness_ == absl::ZeroDuration()) {
      longest_stillness_ = std::max(longest_stillness_, std::exchange(stillness_, {}));
      Clear();
    }
    return std::nullopt;
  }
  stillness_ = std::max(stillness_, still);
  const bool starting = absl::c_any_of(witnesses, [](const Member& member) {
    return !member.Observed().grouped() ||
           member.report->activity().kind() == v1::Activity::RENDEZVOUS;
  });
  Verdict verdict = JudgeStillness(witnesses, stillness_);
  verdict.incident.set_summary(verdict.incident.summary() + DescribeHandling(witnesses));
  return WarnOrAct(std::move(verdict),
                   still > TimeToAct(starting ? Budget{StartUpBudget(), true} : Budget{}));
}

std::optional<Verdict> StallWatch::WarnOrAct(Verdict verdict, bool overdue) {
  const v1::Incident* open = board_.Find(Topic::kStall);
  const bool warned = open != nullptr;
  // A warning that names a rank stays, even if that rank moves briefly and the new verdict names
  // nobody.
  const bool vaguer = warned && verdict.incident.kind() == v1::Incident::STALL &&
                      open->kind() == v1::Incident::RANK_STUCK && !job_.kind.resident;
  // With nobody to suspect, the stacks of all may show the odd one.
  const bool one_stack = verdict.incident.culprit_ranks_size() > 0 && !verdict.replace.empty() &&
                         !verdict.compare_stacks;
  if (!vaguer && board_.Warn(Topic::kStall, verdict.incident)) {
    one_stack ? stacks_.Ask(*verdict.replace.front().task) : stacks_.AskAll();
    stack_wanted_ = one_stack ? std::optional(verdict.replace.front().rank()) : std::nullopt;
    stacks_asked_ = job_.now;
  }
  const bool stacks_may_come = stacks_asked_ && job_.now - *stacks_asked_ < kWaitForStacks;
  if (!warned || !overdue || (stacks_may_come && !job_.kind.resident)) return std::nullopt;
  if (vaguer) {
    verdict.incident = *open;
  } else {
    verdict.incident.set_summary(verdict.incident.summary() + board_.PlaceOf(Topic::kStall));
  }
  return verdict;
}

StallWatch::Budget StallWatch::PhaseBudget(const std::vector<Member>& members) const {
  // In a command, perhaps only some of the ranks ever write to their page.
  const Budget unwritten =
      job_.kind.always_shows_progress ? Budget{StartUpBudget(), true} : Budget{};
  std::optional<Budget> working;
  std::optional<Budget> waiting;
  Budget exiting;
  for (const Member& member : members) {
    if (member.Done()) continue;
    const v1::Progress& progress = member.report->progress();
    const Budget budget = progress.version() == 0 ? unwritten
                          : progress.phase() == kStartUpPhase
                              ? Budget{StartUpBudget(), true}
                              : Budget{absl::Seconds(progress.budget_seconds())};
    if (member.Observed().exiting()) {
      exiting = budget.time > exiting.time ? budget : exiting;
    } else if (auto& most = IsWaiting(member) ? waiting : working;
               !most || budget.time > most->time) {
      most = budget;
    }
  }
  // The phases of ranks that wait count only if all of them wait, and likewise those that exit.
  return working.value_or(waiting.value_or(exiting));
}

void StallWatch::Clear() {
  if (const v1::Incident* warning = board_.Find(Topic::kStall))
    past_stall_ = {*warning, job_.steps.latest, job_.now};
  board_.Clear(Topic::kStall, "the ranks are moving again");
}

void StallWatch::Reset() {
  board_.Clear(Topic::kStall, "its generation ended");
  past_stall_.reset();
  excused_.reset();
  worked_.reset();
  working_ = false;
  stillness_ = absl::ZeroDuration();
}

const v1::Incident* StallWatch::RecentStall() const {
  if (const v1::Incident* warning = board_.Find(Topic::kStall)) return warning;
  const bool recent = past_stall_ && past_stall_->step == job_.steps.latest &&
                      job_.now - past_stall_->cleared < absl::Seconds(30);
  return recent ? &past_stall_->warning : nullptr;
}

bool StallWatch::NoStepSinceWarning() const {
  return board_.Find(Topic::kStall) != nullptr && step_ == job_.steps.latest;
}

void StallWatch::AttachStacks() {
  if (board_.Find(Topic::kStall) == nullptr) stacks_asked_.reset();
  if (!stacks_asked_) return;
  StackSummary summary;
  if (stack_wanted_) {
    const std::string* stack = stacks_.Of(*stack_wanted_);
    if (stack == nullptr) return;
    summary = Summarize(*stack);
  } else {
    const bool more_may_come =
        stacks_.ranks() < job_.run.world_size() && job_.now - *stacks_asked_ < kWaitForStacks;
    if (stacks_.ranks() == 0 || more_may_come) return;
    summary = Summarize(stacks_.Groups());
  }
  stacks_asked_.reset();
  board_.AddStack(Topic::kStall, summary.stack, summary.place);
}

}  // namespace rollcall::coordinator
