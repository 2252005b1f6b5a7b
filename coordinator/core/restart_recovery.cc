#include <absl/algorithm/container.h>

#include <csignal>

#include "common/heartbeats.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/core/recovery.h"
#include "coordinator/diagnosis/exception_verdicts.h"
#include "coordinator/diagnosis/exit_verdicts.h"

namespace rollcall::coordinator {
namespace {

// How long an error that another rank caused waits for that rank to exit.
constexpr absl::Duration kWaitForCause = absl::Seconds(5);
// A command that shows no steps is taken to have made progress if it ran this long.
constexpr absl::Duration kLongRun = absl::Minutes(1);

class RestartRecovery : public Recovery {
 public:
  RestartRecovery(const Job& job, const Watch& watch) : job_(job), watch_(watch) {}

  RankKind kind() const override { return {}; }

  // A command brings its own libraries, and chooses its own devices.
  bool NeedsMatchingMachines() const override { return false; }

  std::optional<std::vector<Member>> SelectCrashes(std::vector<Member> crashes) override {
    if (crashes.empty()) return crashes;
    const bool any_suspect = absl::c_any_of(
        job_.tasks, [&](const Task& task) { return task.member && job_.Suspect(task); });
    if (any_suspect) {
      // A command exits when its peer vanishes, so its exit waits for the verdict on that peer.
      std::erase_if(crashes, [&](const Member& member) { return !FailedByItself(member); });
    } else if (job_.run.stage() == Stage::kRunning && WaitsForCause()) {
      return std::nullopt;
    }
    absl::c_stable_partition(crashes, [&](const Member& member) { return !IsSymptom(member); });
    return crashes;
  }

  // A peer's death makes a command exit or abort, but does not send it SIGKILL.
  bool FailedByItself(const Member& crashed) const override {
    return crashed.report->exit().signal() == SIGKILL;
  }

  Verdict JudgeCrash(const Member& crashed) override {
    const bool symptom = IsSymptom(crashed);
    // Libraries raise or abort in more ways at a peer's failure than are known to be symptoms.
    if (symptom || HasRaised(crashed) || crashed.report->exit().signal() == SIGABRT) {
      const std::optional<Member> first = FirstToRaise(job_.Members());
      if (first && first->generation() == crashed.generation()) return JudgeExit(*first);
    }
    return symptom ? JudgeSymptom(job_, crashed, watch_.RecentStall()) : JudgeExit(crashed);
  }

  // Commands that are being stopped are expected to end in any way.
  bool RegroupsAfterFault() const override { return !job_.run.stop() && !MayTurnOutResident(); }

  // A command cannot be fenced, only ended.
  bool StoppedCommitting(const Member& /*member*/) const override { return false; }
  absl::Duration TimeToEnd() const override { return kTerminationGrace; }

  // A command may count its steps from its own start, so any step may be a new one. Only a fault of
  // its own making after as many steps as last time suggests that it went over the same ground.
  Progress Assess(const v1::Incident& fault) override {
    const bool same_step = std::exchange(steps_, job_.steps.latest) == job_.steps.latest;
    if (steps_ == 0) {
      const bool ran_long = job_.now - job_.run.generation_since() > kLongRun;
      return ran_long ? Progress::kMade : Progress::kUnknown;
    }
    const bool from_outside =
        fault.kind() == v1::Incident::RANK_KILLED || fault.kind() == v1::Incident::TASK_LOST;
    return same_step && !from_outside ? Progress::kNone : Progress::kMade;
  }

  std::string WhyHopeless(const Member& /*member*/) const override { return ""; }

  std::string RestartAdvice() const override {
    return ", for a command that resumes from its own checkpoint.";
  }

  bool Ready(const Member& /*member*/) const override { return true; }

  std::optional<Resumption> Resumed(const std::vector<Member>& members) const override {
    const uint64_t before = job_.steps.before_regroup;
    if (before == 0) {
      return Resumption{
          .action = "Every rank was started again. No step had been seen, so the cost is unknown",
          .seen = false};
    }
    const auto stepped = absl::c_find_if(
        members, [](const Member& member) { return member.report->progress().step() > 0; });
    if (stepped == members.end()) return std::nullopt;
    Resumption resumption{.step = job_.steps.latest,
                          .action = "Every rank was started again",
                          .start_up = stepped->Observed().start_up()};
    if (!stepped->Observed().global_steps()) {
      resumption.action +=
          ". The program does not say where it went on from, so the steps lost are unknown";
      return resumption;
    }
    const uint64_t first = stepped->Observed().first_step();
    resumption.steps_lost = before - std::min(before, first);
    resumption.action += fmt::format(", and training {} step {}, with {} lost",
                                     first == 0 ? "began again from" : "went on from", first,
                                     Count(*resumption.steps_lost, "step"));
    return resumption;
  }

  std::string WarnOfFreshStart(const std::vector<Member>& members) const override {
    const bool fresh = absl::c_any_of(members, [](const Member& member) {
      return member.Observed().global_steps() && member.Observed().first_step() == 0;
    });
    if (!fresh || job_.steps.before_regroup == 0) return "";
    return fmt::format(
        "the restart began from nothing: training is at step 0 again, and had reached step {}. If "
        "there is a checkpoint, stop the job before a new save replaces it, and have the program "
        "resume from it (Trainer: resume_from_checkpoint; Lightning: ckpt_path)",
        job_.steps.before_regroup);
  }

  bool ForgetsSteps() const override { return true; }

  bool Finished(const Member& member) const override {
    return member.Done() || (job_.run.stop() && member.report->has_exit());
  }
  bool FinishedEarly(const Member& /*member*/) const override {
    return job_.run.stop().has_value();
  }

 private:
  // What has been learned about the exits of one generation.
  struct Exits {
    Generation generation{};
    // Reading a rank's output again at every scan would be slow.
    std::map<Rank, bool> is_symptom;
    std::optional<Instant> waiting_since;
  };

  Exits& ExitsOf(Generation generation) {
    if (exits_.generation != generation) exits_ = {generation};
    return exits_;
  }

  bool IsSymptom(const Member& crashed) {
    if (crashed.generation() != job_.run.generation()) return FailedOfAPeer(crashed);
    const auto [entry, fresh] =
        ExitsOf(crashed.generation()).is_symptom.try_emplace(crashed.rank());
    if (fresh) entry->second = FailedOfAPeer(crashed);
    return entry->second;
  }

  // One host's rank can fail before the others have said that they are resident. A job that could
  // go on without that host would then end for want of restarts, so they get a moment to say it.
  bool MayTurnOutResident() const {
    return !job_.options.max_restarts && job_.MinTasks() < job_.tasks.size() &&
           job_.run.TimeInStage() < kWaitForCause &&
           absl::c_any_of(job_.tasks, [&](const Task& task) {
             const auto& ranks = task.report->ranks();
             return task.member && (!job_.InGeneration(task) ||
                                    absl::c_none_of(ranks, std::mem_fn(&v1::RankReport::has_exit)));
           });
  }

  // The command that failed first may still be shutting down when its peers have died of it.
  bool WaitsForCause() {
    if (watch_.RecentStall() != nullptr) return false;
    bool symptom = false;
    const std::vector<Member> members = job_.Members();
    // A rank may be running before its agent has reported it.
    bool alive = members.size() < job_.run.world_size();
    for (const Member& member : members) {
      if (member.Crashed() && !IsSymptom(member)) return false;
      symptom = symptom || member.Crashed();
      alive = alive || !member.report->has_exit();
    }
    if (!symptom || !alive) return false;
    std::optional<Instant>& since = ExitsOf(job_.run.generation()).waiting_since;
    if (!since) since = job_.now;
    return job_.now - *since < kWaitForCause;
  }

  const Job& job_;
  const Watch& watch_;
  Exits exits_;
  // How many steps the command had taken at the last fault.
  uint64_t steps_ = 0;
};

}  // namespace

std::unique_ptr<Recovery> MakeRestartRecovery(const Job& job, const Watch& watch) {
  return std::make_unique<RestartRecovery>(job, watch);
}

}  // namespace rollcall::coordinator
