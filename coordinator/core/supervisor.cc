#include "coordinator/core/supervisor.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_join.h>

#include <csignal>

#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/folders.h"
#include "coordinator/diagnosis/preflight.h"

namespace rollcall::coordinator {

Supervisor::Supervisor(Options options, std::optional<v1::SavedRun> saved, uint64_t seed,
                       Time start)
    : random_(seed),
      seeds_(SeededRandom(seed, 1)),
      job_(std::move(options), RunId{random_.Next() | 1}, start),
      launches_(job_, saved ? std::optional(saved->record()) : std::nullopt),
      adoption_(job_,
                {job_.run, job_.tasks, job_.steps, job_.replay, job_.hangs, job_.bad_steps,
                 job_.restart, fence_, faults_, journal_},
                std::move(saved)) {
  Choose(MakeRestartRecovery(job_, watch_));
  SetTime(start);
  job_.run.SetSeed(seeds_.First());
}

void Supervisor::Choose(std::unique_ptr<Recovery> recovery) {
  recovery_ = std::move(recovery);
  job_.kind = recovery_->kind();
}

void Supervisor::SetTime(Time now) {
  job_.now = now.monotonic;
  journal_.SetTime(now.unix_seconds);
}

std::variant<const Task*, v1::Refusal> Supervisor::Admit(ConnectionId from,
                                                         const v1::Hello& hello) {
  pacer_.NoteChange();
  if (auto refusal = admission_.CheckIdentity(hello)) return *refusal;
  const Task& task = admission_.TaskFor(hello);
  const Launches::Answer answer = launches_.Consider(hello, task);
  if (auto refusal = admission_.CheckRun(hello, answer, launches_.OutcomeOf(hello)))
    return *refusal;
  if (answer == Launches::Answer::kAdopt) adoption_.AdoptRun(hello.assignment());
  adoption_.ConsiderGeneration(hello);
  if (auto refusal = admission_.CheckClaim(hello, task, adoption_.MayBeInUnseenGeneration(task)))
    return *refusal;

  if (hello.assignment().run() != 0) NoteReturn(task);
  if (admission_.Seat(hello, task)) {
    fence_.OnSeated(task);
    faults_.OnSeated(task);
    adoption_.OnSeated(task);
  }
  job_.tasks.Connect(task, from);
  job_.tasks.NoteHeard(task, job_.now);
  directives_.OnConnected(task);
  OnReport(task, hello.report());
  return &task;
}

void Supervisor::NoteReturn(const Task& task) {
  // An agent whose connection keeps breaking must not put off the verdict on others for ever.
  const bool again = task.last_return && job_.now - *task.last_return < job_.options.join_timeout;
  if ((task.member || job_.run.adopted()) && !again) job_.tasks.NoteReturn(task, job_.now);
}

void Supervisor::OnMessage(const Task& task, const v1::AgentMessage& message) {
  job_.tasks.NoteHeard(task, job_.now);
  directives_.OnMessage(task, message);
  if (message.has_hello()) pacer_.NoteChange();
  if (message.has_report()) OnReport(task, message.report());
  if (message.has_stack() && task.member && task.Has(Rank{message.stack().rank()}))
    watch_.stacks().Add(message.stack());
}

void Supervisor::OnReport(const Task& task, const v1::Report& report) {
  if (report.sequence() < task.report->sequence()) return;
  if (report.revision() != task.report->revision()) pacer_.NoteChange();
  const uint64_t mark = task.report.progress_mark();
  job_.tasks.StoreReport(task, report);
  Steps& steps = job_.steps;
  if (task.member && task.report.progress_mark() != mark) steps.last_change = job_.now;

  if (report.resident() && !job_.kind.resident) Choose(MakeResidentRecovery(job_));
  if (report.snapshots().protects() && !job_.kind.keeps_progress())
    Choose(MakeProtectedRecovery(job_, watch_));
  safe_step_.OnReport(task);
  for (const v1::Snapshot& checkpoint : ListingOf(job_, task).checkpoints()) {
    if (!safe_step_.IsDamaged(checkpoint.id()))
      steps.saved = std::max(steps.saved, checkpoint.id().step());
  }
  if (report.has_stop()) ending_.BeginStop(report.stop());
  if (report.leaving() && !task.leaving) drains_.NoteRequestToLeave();
  for (const v1::RankReport& rank : report.ranks())
    steps.saved = std::max(steps.saved, rank.state().saved_step());
  if (!job_.InGeneration(task)) return;
  job_.run.CountBarriers(report.barriers_passed());
  if (report.has_inventory()) job_.snapshots.inventory = report.inventory();
  for (const v1::RankReport& rank : report.ranks()) {
    // The last generation's process may still be ending.
    if (recovery_->ForgetsSteps() && Generation{rank.generation()} != job_.run.generation())
      continue;
    if (rank.progress().step() > steps.furthest) RestartPolicy::RefillBudget(job_.kind, job_.run);
    steps.furthest = std::max(steps.furthest, rank.progress().step());
    steps.latest = std::max(steps.latest, rank.progress().step());
    const Member member{&task, &rank};
    // Only a generation's first fault is urgent. Thousands of ranks may report the same one.
    if (member.generation() == job_.run.generation() && member.Faulted() &&
        std::exchange(faulted_generation_, job_.run.group().id) != job_.run.group().id) {
      pacer_.NoteUrgentChange();
    }
  }
}

void Supervisor::OnDisconnected(const Task& task) {
  job_.tasks.Disconnect(task);
  pacer_.NoteChange();
  if (!job_.run.outcome())
    journal_.NoteOfTask(v1::Event::INFO, "left", task.name + " disconnected", "disconnected");
}

std::optional<RunId> Supervisor::YieldToLaterLaunch() {
  const std::optional<RunId> successor = launches_.Successor(adoption_.Whole());
  if (successor) {
    v1::Outcome outcome;
    outcome.set_state(v1::STOPPED);
    outcome.set_exit_status(kExitFailed);
    outcome.set_summary("A later launch of the job has replaced this run.");
    job_.run.End(outcome);
    journal_.Note(v1::Event::WARNING, "replaced",
                  "the run that was taken up is left over from an earlier launch; its agents are "
                  "told to exit, and the later launch takes its place");
  }
  return successor;
}

void Supervisor::Scan(Messages& messages) {
  const Run& run = job_.run;
  if (!run.outcome()) {
    if (run.Begun()) {
      lost_time_.Pass(job_.now,
                      !faults_.empty() || watch_.losing_time() || run.stage() != Stage::kRunning);
    }
    if (const auto leaving = drains_.AnswerRequestsToLeave(); !leaving.empty())
      ending_.BeginStop(MakeStop(SIGTERM, kExitRequeue, ListNames(leaving) + " got SIGTERM"));
    host_health_.Read();
    spares_.Review(*recovery_);
  }
  // One stage may lead straight to the next.
  for (std::optional<Stage> before; before != run.stage() && !run.outcome();) {
    before = run.stage();
    ending_.EnforceDeadlines(run.stage() != Stage::kRunning || !faults_.empty() ||
                             watch_.stalled() || watch_.any_silent());
    switch (run.stage()) {
      case Stage::kGathering:
        Gather();
        break;
      case Stage::kRunning:
        Supervise();
        break;
      case Stage::kFencing:
        AwaitFence();
        break;
      case Stage::kSaving:
        Save();
        break;
      case Stage::kEnded:
        break;
    }
  }
  host_health_.Annotate();
  directives_.Collect(messages);
}

std::optional<int> Supervisor::ExitStatus() {
  // A request to leave may yet turn into a stop.
  if (!job_.run.outcome() && drains_.has_request_to_leave()) return std::nullopt;
  return ending_.ExitStatus();
}

bool Supervisor::KnowsTheGroup() const {
  return adoption_.Whole() ||
         (adoption_.MayRegroup() && !launches_.NewLaunchMayCome() && !launches_.OldRunMayCome());
}

void Supervisor::Gather() {
  if (launches_.OnlyOutcomeWasOwed()) return adoption_.AdoptOutcome();
  faults_.AddCrashes(*recovery_);
  if (restart_.is_waiting() && !job_.run.stop()) {
    if (const std::string why = restart_.WhyGiveUp(); !why.empty())
      ending_.Conclude(Conclusion::Kind::kFailed, "The job failed: " + why);
  } else if (!job_.run.conclusion()) {
    Regroup();
  }
  if (job_.run.conclusion() && !job_.run.outcome()) job_.run.BeginLastSave();
}

void Supervisor::Regroup() {
  exclusion_.ExcludeFailedHardware();
  exclusion_.ReadmitIfShort();
  membership_.ArrangeHandOvers();
  safe_step_.RequireGroupSize();
  const std::vector<const Task*> group = membership_.ChooseGroup();
  const Task* awaited = group.empty() ? nullptr : safe_step_.Awaited(group);
  if (KnowsTheGroup()) {
    // After a stop, a generation is formed only to compare the replicas and save them.
    if (job_.run.stop() && absl::c_none_of(group, [&](const Task* task) {
          return fence_.ReplicaStep(*task).has_value();
        }))
      return ending_.Conclude(Conclusion::Kind::kStopped);
    if (!group.empty() && awaited == nullptr) {
      if (const absl::Status refusal = safe_step_.CheckResume(group); !refusal.ok())
        return ending_.Refuse(Message(refusal));
      if ((!job_.run.Begun() && !PassPreflight(group)) || job_.now < regroup_not_before_) return;
      return FormGeneration(group);
    }
  }
  if (job_.run.TimeInStage() > job_.options.join_timeout) return GiveUpGathering(awaited);
  wait_log_.Tick();
}

void Supervisor::FormGeneration(const std::vector<const Task*>& group) {
  // A generation that took no step leaves the count of the one before it.
  if (job_.steps.latest > 0 || !recovery_->ForgetsSteps())
    job_.steps.before_regroup = job_.steps.latest;
  if (recovery_->ForgetsSteps()) job_.steps.latest = 0;
  formed_to_stop_ = job_.run.stop().has_value();
  snapshot_saves_.Withdraw();
  std::vector<v1::SnapshotPlan> plans = safe_step_.Plan(group);
  restart_.BeginVersionIfAsked();
  bad_steps_.Plan(group, plans);
  restart_.Plan(plans);
  const bool repeats_start = bad_steps_.replays() && !plans.empty() && !plans.front().has_restore();
  if (!repeats_start) job_.run.SetSeed(seeds_.Next(job_.run.seed(), plans));
  membership_.FormGeneration(group, GenerationId{random_.Next() | 1}, std::move(plans));
  faults_.NoteRegrouped();
  replay_judge_.OnGeneration(faults_.Ids());
}

void Supervisor::Save() {
  faults_.AddCrashes(*recovery_);
  if (last_save_.Advance(watch_.HangTimeout())) ending_.End();
}

bool Supervisor::PassPreflight(const std::vector<const Task*>& group) {
  Preflight found = CompareMachines(group);
  if (!recovery_->NeedsMatchingMachines())
    absl::c_move(std::exchange(found.errors, {}), std::back_inserter(found.warnings));
  for (const std::string& warning : found.warnings)
    journal_.Note(v1::Event::WARNING, "preflight", warning);
  if (found.errors.empty()) return true;
  ending_.Conclude(Conclusion::Kind::kFailed,
                   "The job failed its preflight. " + absl::StrJoin(found.errors, " "));
  return false;
}

void Supervisor::GiveUpGathering(const Task* awaited) {
  const std::vector<const Task*> missing = MissingTasks(job_);
  const std::string why = fmt::format("{} did not {} within {} (--join-timeout)",
                                      awaited != nullptr ? awaited->name
                                      : missing.empty()  ? "enough tasks"
                                                         : ListNames(missing),
                                      awaited != nullptr ? "get an answer from its --checkpoint-dir"
                                      : job_.run.Begun() ? "come back"
                                                         : "join",
                                      Describe(job_.options.join_timeout));
  if (!job_.run.Begun())
    return ending_.Conclude(Conclusion::Kind::kFailed, "The job failed: " + why + ".");
  job_.run.StopWaitingForAdoptedAgents();
  ending_.BeginStop(MakeStop(SIGTERM, kExitRequeue, why));
}

}  // namespace rollcall::coordinator
