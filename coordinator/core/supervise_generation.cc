// The Supervisor's stages in which there is a generation: running, and fencing.
#include <absl/algorithm/container.h>

#include "coordinator/core/refusals.h"
#include "coordinator/core/supervisor.h"
#include "coordinator/diagnosis/collectives.h"
#include "coordinator/diagnosis/failure_verdicts.h"
#include "coordinator/diagnosis/hang_limit.h"
#include "coordinator/diagnosis/health_verdicts.h"

namespace rollcall::coordinator {

void Supervisor::Supervise() {
  if (job_.run.conclusion()) return fence_.Begin();
  safe_step_.Advance();
  snapshot_saves_.SaveIfDue();
  if (const std::string why = safe_step_.ReasonToRegroup(); !why.empty()) {
    journal_.Note(v1::Event::WARNING, "regroup", "regrouping: " + why);
    // The next reports tell which checkpoints still count.
    job_.steps.saved = 0;
    return fence_.Begin();
  }
  const std::vector<Member> members = job_.Members();
  if (members.size() == job_.run.world_size())
    job_.steps.not_finite_since = FirstStepOfBadLoss(members);
  if (job_.kind.takes_snapshots) LearnPace(members, job_.hangs);
  if (EndIfRefused(members) || !JudgeBadSteps(members)) return;
  if (faults_.AddCrashes(*recovery_) && recovery_->RegroupsAfterFault() &&
      absl::c_any_of(members, std::mem_fn(&Member::Faulted))) {
    return fence_.Begin();
  }
  NoteRecovery(members);
  if (!JudgeReplay()) return;
  PassBarrier(members);
  ending_.AgreeOnStop(members);
  ending_.ExplainStopWait();
  std::optional<Verdict> verdict = restart_.FollowNewVersion(members);
  if (verdict || (verdict = Inspect(members))) {
    ActOn(*verdict);
    return fence_.Begin();
  }
  if (job_.run.stop()) safe_step_.HoldForStop(watch_.KeepsRanksFromSnapshot());
  EndIfFinished(members);
  if (job_.run.outcome()) return;
  if (job_.run.conclusion()) return fence_.Begin();
  drill_.Advance(members, !faults_.empty());
  if (!restart_.is_preparing() || job_.run.stop()) return RegroupIfWanted(members);
  if (restart_.IsReady()) fence_.Begin();
}

bool Supervisor::JudgeBadSteps(const std::vector<Member>& members) {
  const std::optional<BadSteps::Decision> decision = bad_steps_.Advance(members);
  if (!decision) return !bad_steps_.is_deciding();
  // A replay that has come this far has recovered from whatever fault it followed.
  NoteRecovery(members);
  bad_steps_.NoteRecorded(faults_.Add(decision->verdict));
  if (const v1::Incident& incident = decision->verdict.incident; decision->ends_job) {
    // The closing message need not tell of the loss as well.
    job_.steps.not_finite_since = 0;
    ending_.Conclude(Conclusion::Kind::kFailed,
                     "The job failed: " + incident.summary() + " " + incident.remedy());
  }
  if (!job_.run.outcome()) fence_.Begin();
  return false;
}

void Supervisor::RegroupIfWanted(const std::vector<Member>& members) {
  exclusion_.ExcludeFailedHardware();
  const std::optional<Membership::Regroup> regroup =
      membership_.ReasonToRegroup(members, *recovery_);
  if (!regroup) return safe_step_.StopHolding();
  if (!regroup->leaving.empty() && !safe_step_.HoldForDrain(regroup->leaving)) return;
  journal_.Note(v1::Event::INFO, "regroup", "regrouping: " + regroup->why);
  fence_.Begin();
}

void Supervisor::NoteRecovery(const std::vector<Member>& members) {
  if (members.empty() || members.size() < job_.run.world_size()) return;
  if (warned_of_fresh_start_ != job_.run.generation()) {
    if (const std::string warning = recovery_->WarnOfFreshStart(members); !warning.empty()) {
      warned_of_fresh_start_ = job_.run.generation();
      journal_.Note(v1::Event::WARNING, "fresh-start", warning);
    }
  }
  if (faults_.empty() || faults_.First() != nullptr) return;
  const std::optional<Recovery::Resumption> resumption = recovery_->Resumed(members);
  if (!resumption) return;
  const absl::Duration repeated =
      static_cast<double>(resumption->steps_lost.value_or(0)) * step_time_;
  lost_time_.WriteOff(repeated);
  job_.steps.latest = resumption->step;
  faults_.NoteRecovered(*resumption, repeated);
}

bool Supervisor::JudgeReplay() {
  using Kind = ReplayJudge::Decision::Kind;
  const ReplayJudge::Decision decision = replay_judge_.Advance();
  if (decision.kind == Kind::kGoOn) return true;
  if (decision.kind == Kind::kEndJob)
    ending_.Conclude(Conclusion::Kind::kFailed, "The job failed, because " + decision.why);
  if (!job_.run.outcome()) fence_.Begin();
  return false;
}

void Supervisor::PassBarrier(const std::vector<Member>& members) {
  const uint32_t next = job_.run.barriers_passed() + 1;
  const auto entered = [&](const Member& member) {
    return member.State().barriers_entered() >= next;
  };
  if (members.size() == job_.run.world_size() && absl::c_all_of(members, entered))
    job_.run.CountBarriers(next);
}

std::optional<Verdict> Supervisor::Inspect(const std::vector<Member>& members) {
  const bool was_stalled = watch_.stalled();
  std::optional<Verdict> verdict = watch_.Inspect(members);
  warnings_.Write();
  ending_.SetRemarks(watch_.Remarks());
  if (verdict && verdict->incident.planned()) RememberPause(job_, members, job_.hangs);
  if (verdict && ShowProgress(members)) {
    verdict->incident.mutable_cost()->set_detection_seconds(
        absl::ToDoubleSeconds(job_.now - watch_.LastProgress()));
  }
  // A stall is found some time after it began, and that time was booked as useful.
  if (!was_stalled && (verdict || watch_.stalled()) && ShowProgress(members))
    lost_time_.WriteOff(job_.now - watch_.LastProgress());
  return verdict;
}

bool Supervisor::EndIfRefused(const std::vector<Member>& members) {
  const std::string why = FindRefusal(job_, members);
  if (why.empty()) return false;
  if (!restart_.is_on_trial()) {
    ending_.Refuse(why);
  } else if (faults_.First() == nullptr) {
    faults_.Add(Verdict(v1::Incident::RANK_EXITED, "The program was refused: " + why + "."));
  }
  if (!job_.run.outcome() && job_.run.stage() == Stage::kRunning) fence_.Begin();
  return true;
}

void Supervisor::EndIfFinished(const std::vector<Member>& members) {
  if (members.size() != job_.run.world_size()) return;
  bool early = false;
  for (const Member& member : members) {
    if (!recovery_->Finished(member)) return;
    early = early || recovery_->FinishedEarly(member);
  }
  if (replay_judge_.HoldsUpTheEnd()) return;
  if (const std::string why = early ? "" : FindRefusalAtEnd(job_, members); !why.empty())
    return ending_.Refuse(why);
  if (!early) return ending_.ConcludeFinished(Conclusion::Kind::kFinished);
  if (job_.run.stop()) ending_.ConcludeFinished(Conclusion::Kind::kStopped);
}

void Supervisor::ActOn(const Verdict& verdict) {
  faults_.Add(verdict);
  for (const Member& member : verdict.replace) fence_.Kill(member);
  for (const Task* task : verdict.evict) fence_.Evict(*task);
}

void Supervisor::AwaitFence() {
  // A peer may have died of a rank's refusal before that was heard of.
  if (EndIfRefused(job_.Members()) && job_.run.outcome()) return;
  faults_.AddCrashes(*recovery_);
  if (!KnowsTheGroup() && !job_.run.conclusion() &&
      job_.run.TimeInStage() < job_.options.join_timeout)
    return;
  const std::optional<Fence::Holdouts> holdouts = fence_.Check(*recovery_);
  if (!holdouts) return;
  if (!holdouts->ranks.empty()) ActOn(JudgeUnresponsive(job_, holdouts->ranks));
  if (!holdouts->tasks.empty()) {
    ActOn(JudgeLoss(job_, holdouts->tasks, "the others cannot go on"));
    // Exits that waited for this verdict.
    faults_.AddCrashes(*recovery_);
  }

  const std::vector<Member> members = job_.Members();
  if (faults_.First() == nullptr && !job_.run.stop()) {
    if (const std::optional<Verdict> verdict = JudgeFailures(members)) ActOn(*verdict);
  }
  for (const Member& member : members) {
    if (member.report->progress().step() > 1)
      step_time_ = absl::Seconds(member.report->progress().step_seconds());
  }
  replay_judge_.NoteEndOfGeneration();
  drill_.OnEndOfGeneration(faults_.First());
  const RestartPolicy::Decision decision = DecideOnRestart();
  watch_.Reset();
  if (!job_.run.stop()) {
    ending_.SetRemarks("");
  } else if (const v1::Incident* fault = faults_.First(); fault != nullptr && !job_.kind.resident) {
    ending_.SetRemarks(" " + fault->summary());
  }
  warnings_.Write();
  fence_.Close();
  regroup_not_before_ = job_.now + decision.delay;
  if (!decision.give_up.empty()) {
    ending_.Conclude(Conclusion::Kind::kFailed, "The job failed: " + decision.give_up);
  } else if (formed_to_stop_) {
    ending_.Conclude(Conclusion::Kind::kStopped, "The ranks could not regroup, and were killed.");
  }
}

RestartPolicy::Decision Supervisor::DecideOnRestart() {
  const v1::Incident* fault = faults_.First();
  // A generation that is formed only to save the state uses no restart.
  if (fault == nullptr || job_.run.stop() || job_.run.conclusion()) return {};
  if (fault->planned() || restart_.TakeBlame(*fault, job_.Members())) return {};
  RestartPolicy::Decision decision = restart_policy_.Decide(*fault, *recovery_);
  if (decision.give_up.empty() && decision.uses_restart)
    job_.run.CountRestarts(std::min(job_.run.restarts() + 1, job_.MaxRestarts()));
  return decision;
}

}  // namespace rollcall::coordinator
